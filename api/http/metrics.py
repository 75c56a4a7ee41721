"""Prometheus metrics under vLLM's names, and each request's line in the log."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from vlm_server.api.http.engine_metrics import EngineCollector
from vlm_server.llm.pipeline import GenerationJob, Pipeline
from vlm_server.llm.pooling import Pooled
from vlm_server.output.processor import TokenOutput, total_usage
from vlm_server.prompt.budget import ServerBudget

SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
COUNTERS = {
    "prompt_tokens": "Number of prompt tokens processed, including image and video tokens.",
    "generation_tokens": "Number of output tokens generated.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "Time from a request's arrival to its first output token.",
    "inter_token_latency_seconds": "Time between two consecutive output tokens of a request.",
    "request_time_per_output_token_seconds": "Mean time between a request's output tokens.",
    "e2e_request_latency_seconds": "Time from a request's arrival to its last output token.",
    "request_queue_time_seconds": "Time that a request waits before it is first scheduled.",
    "request_prefill_time_seconds": "Time from scheduling a request to its first output token.",
    "request_decode_time_seconds": "Time from a request's first output token to its last.",
    "request_prompt_tokens": "Number of prompt tokens in a finished request.",
    "request_generation_tokens": "Number of output tokens in a finished request.",
}

log = logging.getLogger(__name__)


class Metrics:
    def __init__(self, pipeline: Pipeline, server_budget: ServerBudget, model_name: str) -> None:
        self._labels = labels = {"model_name": model_name, "engine": "0"}
        self._registry = registry = CollectorRegistry()
        registry.register(EngineCollector(pipeline, server_budget, labels))
        self._counters = {
            name: Counter(f"vllm:{name}", description, labels, registry=registry).labels(**labels)
            for name, description in COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                description,
                labels,
                registry=registry,
                buckets=SECONDS if name.endswith("seconds") else TOKENS,
            ).labels(**labels)
            for name, description in HISTOGRAMS.items()
        }
        names = [*labels, "finished_reason"]
        finish_reasons = Counter(
            "vllm:request_success",
            "Number of finished requests, by finish reason.",
            names,
            registry=registry,
        )
        self._finished = {
            reason: finish_reasons.labels(**labels, finished_reason=reason)
            for reason in ("stop", "length", "abort")
        }
        self._failures = Counter(
            "vlm_server:error_responses",
            "Number of HTTP error responses, by status code.",
            [*labels, "status"],
            registry=registry,
        )

    def count_failure(self, status: int) -> None:
        self._failures.labels(**self._labels, status=status).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    @contextlib.contextmanager
    def watching(
        self, request_id: str, job: GenerationJob, arrived: float
    ) -> Iterator[Callable[[TokenOutput], None]]:
        """Yields a callback that records each token's metrics. Logs the request when it ends."""
        submitted, choices = time.monotonic(), job.sampling.n
        latest: dict[int, TokenOutput] = {}
        first_times: dict[int, float] = {}
        last_times: dict[int, float] = {}

        def watch(output: TokenOutput) -> None:
            now, choice = time.monotonic(), output.choice
            self._counters["generation_tokens"].inc()
            if output.is_first:
                if choice % choices == 0:  # a prompt's choices share its tokens
                    self._counters["prompt_tokens"].inc(output.usage.prompt_tokens)
                self._observe(time_to_first_token_seconds=now - arrived)
            else:
                self._observe(inter_token_latency_seconds=now - last_times[choice])
            latest[choice], last_times[choice] = output, now
            first = first_times.setdefault(choice, now)
            if output.finish_reason:
                self._finished["length" if output.finish_reason == "length" else "stop"].inc()
                tokens = output.usage.completion_tokens
                self._observe(
                    e2e_request_latency_seconds=now - arrived,
                    request_queue_time_seconds=output.admitted_at - submitted,
                    request_prefill_time_seconds=first - output.admitted_at,
                    request_decode_time_seconds=now - first,
                    request_time_per_output_token_seconds=(now - first) / max(1, tokens - 1),
                    request_prompt_tokens=output.usage.prompt_tokens,
                    request_generation_tokens=tokens,
                )

        try:
            yield watch
        finally:
            finish_reasons = [output.finish_reason or "abort" for output in latest.values()]
            # Choices that ended before their first token.
            finish_reasons += ["abort"] * (len(job.prompts) * choices - len(latest))
            self._finished["abort"].inc(finish_reasons.count("abort"))
            counts = total_usage(latest, choices)._asdict().items()
            log.info(
                "%s %s %s first_token=%s total=%.3fs",
                request_id,
                ",".join(sorted(set(finish_reasons))),
                " ".join(f"{name}={count}" for name, count in counts),
                f"{min(first_times.values()) - arrived:.3f}s" if first_times else "none",
                time.monotonic() - arrived,
            )

    @contextlib.contextmanager
    def watching_pooling(
        self, request_id: str, lengths: list[int], arrived: float
    ) -> Iterator[Callable[[Pooled], None]]:
        """Like `watching`, for a pooling model. Each prompt is counted as one request."""
        submitted, done = time.monotonic(), list[int]()

        def watch(result: Pooled) -> None:
            now, length = time.monotonic(), lengths[result.number]
            done.append(length)
            self._counters["prompt_tokens"].inc(length)
            self._finished["stop"].inc()
            self._observe(
                e2e_request_latency_seconds=now - arrived,
                request_queue_time_seconds=result.admitted_at - submitted,
                request_prefill_time_seconds=now - result.admitted_at,
                request_prompt_tokens=length,
            )

        try:
            yield watch
        finally:
            self._finished["abort"].inc(aborted := len(lengths) - len(done))
            facts = "abort" if aborted else "stop", len(lengths), sum(done)
            seconds = time.monotonic() - arrived
            log.info("%s %s inputs=%d prompt_tokens=%d total=%.3fs", request_id, *facts, seconds)

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)
