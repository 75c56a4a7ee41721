"""Prometheus metrics under vLLM's names, and each request's line in the log."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vlm_server.llm.pipeline import GenerationJob, Pipeline
from vlm_server.output.processor import TokenOutput, total_usage
from vlm_server.prompt.budget import ServerBudget

SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
COUNTERS = {
    "prompt_tokens": "Tokens in prompts.",
    "generation_tokens": "Tokens generated.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two tokens.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "Waiting for a place in the batch.",
    "request_prefill_time_seconds": "From getting a place to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's generated tokens.",
}
ENGINE_TOTALS = {
    "vllm:num_preemptions": ("preemptions", "Times that a request gave up its pages."),
    "vllm:prefix_cache_queries": ("prefix_cache_queries", "Tokens looked up."),
    "vllm:prefix_cache_hits": ("prefix_cache_hits", "Tokens found."),
    "vllm:gpu_prefix_cache_queries": ("prefix_cache_queries", "An older name."),
    "vllm:gpu_prefix_cache_hits": ("prefix_cache_hits", "An older name."),
    "vllm:mm_cache_queries": ("mm_cache_queries", "Views in prompts."),
    "vllm:mm_cache_hits": ("mm_cache_hits", "Views that needed no encoding."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens guessed."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Guesses that were right."),
    "vlm_server:encoder_seconds": ("encoder_seconds", "Time spent in the vision encoder."),
}

log = logging.getLogger(__name__)


class Metrics:
    def __init__(self, pipeline: Pipeline, server_budget: ServerBudget, model_name: str) -> None:
        self._pipeline, self._server_budget = pipeline, server_budget
        self._labels = labels = {"model_name": model_name, "engine": "0"}
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._counters = {
            name: Counter(f"vllm:{name}", about, labels, registry=registry).labels(**labels)
            for name, about in COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                about,
                labels,
                registry=registry,
                buckets=SECONDS if name.endswith("seconds") else TOKENS,
            ).labels(**labels)
            for name, about in HISTOGRAMS.items()
        }
        names = [*labels, "finished_reason"]
        endings = Counter("vllm:request_success", "Answers that ended.", names, registry=registry)
        self._endings = {
            reason: endings.labels(**labels, finished_reason=reason)
            for reason in ("stop", "length", "abort")
        }
        self._failures = Counter(
            "vlm_server:error_responses", "By status.", [*labels, "status"], registry=registry
        )

    def count_failure(self, status: int) -> None:
        self._failures.labels(**self._labels, status=status).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    @contextlib.contextmanager
    def watching(
        self, request_id: str, job: GenerationJob, arrived: float
    ) -> Iterator[Callable[[TokenOutput], None]]:
        submitted, choices = time.monotonic(), job.sampling.n
        latest: dict[int, TokenOutput] = {}
        firsts: dict[int, float] = {}
        lasts: dict[int, float] = {}

        def watch(piece: TokenOutput) -> None:
            now, choice = time.monotonic(), piece.choice
            self._counters["generation_tokens"].inc()
            if piece.is_first:
                self._counters["prompt_tokens"].inc(
                    piece.usage.prompt_tokens * (choice % choices == 0)
                )
                self._observe(time_to_first_token_seconds=now - arrived)
            else:
                self._observe(inter_token_latency_seconds=now - lasts[choice])
            latest[choice], lasts[choice], first = piece, now, firsts.setdefault(choice, now)
            if piece.finish_reason:
                self._endings["length" if piece.finish_reason == "length" else "stop"].inc()
                tokens = piece.usage.completion_tokens
                self._observe(
                    e2e_request_latency_seconds=now - arrived,
                    request_queue_time_seconds=piece.admitted_at - submitted,
                    request_prefill_time_seconds=first - piece.admitted_at,
                    request_decode_time_seconds=now - first,
                    request_time_per_output_token_seconds=(now - first) / max(1, tokens - 1),
                    request_prompt_tokens=piece.usage.prompt_tokens,
                    request_generation_tokens=tokens,
                )

        try:
            yield watch
        finally:
            endings = [piece.finish_reason or "abort" for piece in latest.values()]
            endings += ["abort"] * (len(job.prompts) * choices - len(latest))  # without a token
            self._endings["abort"].inc(endings.count("abort"))
            counts = total_usage(latest, choices)._asdict().items()
            log.info(
                "%s %s %s first_token=%s total=%.3fs",
                request_id,
                ",".join(sorted(set(endings))),
                " ".join(f"{name}={count}" for name, count in counts),
                f"{min(firsts.values()) - arrived:.3f}s" if firsts else "none",
                time.monotonic() - arrived,
            )

    def collect(self) -> Iterator[Metric]:
        """What the engine last reported."""
        stats, limits = self._pipeline.engine.stats, self._pipeline.deployment.limits
        pages = limits.num_pages - 1  # the first takes the padding's writes
        usage = stats.pages_in_use / pages
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield self._family(gauge, "vllm:num_requests_running", "In the batch.", stats.running)
        yield self._family(gauge, "vllm:num_requests_waiting", "Not yet in it.", stats.waiting)
        for name in "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc":
            yield self._family(gauge, name, "The share of KV pages in use, from 0 to 1.", usage)
        sizes = {"block_size": str(limits.page_size), "num_gpu_blocks": str(pages)}
        yield self._family(gauge, "vllm:cache_config_info", "The KV cache's size.", 1, **sizes)
        yield self._family(gauge, "vlm_server:kv_pages_free", "Empty pages.", stats.pages_free)
        yield self._family(gauge, "vlm_server:kv_pages_cached", "Held by none.", stats.pages_cached)
        server_budget = self._server_budget
        yield self._family(
            gauge, "vlm_server:queued_requests", "Places taken.", server_budget.slots
        )
        yield self._family(
            gauge, "vlm_server:queued_bytes", "What requests hold.", server_budget.bytes
        )
        for name, (key, about) in ENGINE_TOTALS.items():
            yield self._family(counter, name, about, stats.totals.get(key, 0))

        labels = [*self._labels, "graph", "bucket"]
        families = [
            counter("vlm_server:bucket_runs", "Runs of a graph.", labels=labels),
            counter("vlm_server:bucket_rows", "Real rows in those runs.", labels=labels),
            counter("vlm_server:bucket_padding_rows", "Padding rows in those runs.", labels=labels),
        ]
        for (graph, size), (runs, rows) in stats.buckets.items():
            for family, value in zip(families, (runs, rows, runs * size - rows), strict=True):
                family.add_metric([*self._labels.values(), graph, str(size)], value)
        yield from families

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        about: str,
        value: float,
        **more: str,
    ) -> Metric:
        labels = self._labels | more
        family = kind(name, about, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)
