"""The metrics that are read when Prometheus scrapes: the engine's and the request queue's."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vlm_server.llm.pipeline import Pipeline
from vlm_server.prompt.budget import ServerBudget

POOL_GAUGES = {
    "kv_pages_free": "Number of KV cache pages that are empty.",
    "kv_pages_cached": "Number of KV cache pages that the prefix cache keeps and no request holds.",
    "state_slots_free": "Number of slots for recurrent states that are empty.",
    "state_slots_cached": "Number of snapshots of recurrent states that no request holds.",
}
# Each counter's key in the engine's totals, and its description.
ENGINE_TOTALS = {
    "vllm:num_preemptions": (
        "preemptions",
        "Number of times that a request was preempted to free its KV cache pages.",
    ),
    "vllm:prefix_cache_queries": (
        "prefix_cache_queries",
        "Number of tokens looked up in the prefix cache.",
    ),
    "vllm:prefix_cache_hits": ("prefix_cache_hits", "Number of tokens found in the prefix cache."),
    "vllm:gpu_prefix_cache_queries": (
        "prefix_cache_queries",
        "Number of tokens looked up in the prefix cache, under vLLM's older name.",
    ),
    "vllm:gpu_prefix_cache_hits": (
        "prefix_cache_hits",
        "Number of tokens found in the prefix cache, under vLLM's older name.",
    ),
    "vllm:mm_cache_queries": (
        "mm_cache_queries",
        "Number of images, image tiles and video frame groups in prompts.",
    ),
    "vllm:mm_cache_hits": (
        "mm_cache_hits",
        "Number of images, image tiles and video frame groups that a cache saved from encoding.",
    ),
    "vllm:spec_decode_num_drafts": (
        "drafts",
        "Number of drafts verified. A draft is one request's draft tokens in one step.",
    ),
    "vllm:spec_decode_num_draft_tokens": (
        "draft_tokens",
        "Number of draft tokens proposed by speculative decoding.",
    ),
    "vllm:spec_decode_num_accepted_tokens": (
        "accepted_tokens",
        "Number of draft tokens accepted in speculative decoding.",
    ),
    "vlm_server:encoder_seconds": (
        "encoder_seconds",
        "Total time spent in the vision encoder, in seconds.",
    ),
}


class EngineCollector:
    def __init__(
        self, pipeline: Pipeline, server_budget: ServerBudget, labels: dict[str, str]
    ) -> None:
        self._pipeline, self._server_budget, self._labels = pipeline, server_budget, labels

    def collect(self) -> Iterator[Metric]:
        stats, limits = self._pipeline.engine.stats, self._pipeline.deployment.limits
        usage = max(pool.held / sum(pool) for pool in stats.pools)
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield self._family(
            gauge,
            "vllm:num_requests_running",
            "Number of requests in the running batch.",
            stats.running,
        )
        yield self._family(
            gauge,
            "vllm:num_requests_waiting",
            "Number of requests that wait to be scheduled, or are paused for a slow client.",
            stats.waiting,
        )
        for name in "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc":
            yield self._family(
                gauge,
                name,
                "Fraction of the KV cache that requests hold, from 0 to 1, in its fullest pool.",
                usage,
            )
        sizes = {"block_size": str(limits.page_size), "num_gpu_blocks": str(limits.usable_pages)}
        yield self._family(
            gauge,
            "vllm:cache_config_info",
            "The KV cache's page size and page count, as labels. The value is always 1.",
            1,
            **sizes,
        )
        paged = len(limits.paged_groups)
        pages, slots = stats.pools[:paged], stats.pools[paged:]
        counts = {
            "kv_pages_free": sum(pool.free for pool in pages),
            "kv_pages_cached": sum(pool.cached for pool in pages),
        }
        if slots:
            counts["state_slots_free"] = sum(pool.free for pool in slots)
            counts["state_slots_cached"] = sum(pool.cached for pool in slots)
        for name, count in counts.items():
            yield self._family(gauge, f"vlm_server:{name}", POOL_GAUGES[name], count)
        server_budget = self._server_budget
        yield self._family(
            gauge,
            "vlm_server:queued_requests",
            "Number of queue slots that open requests hold, out of --max-num-queued-reqs.",
            server_budget.slots,
        )
        yield self._family(
            gauge,
            "vlm_server:queued_bytes",
            "Bytes of memory that open requests have reserved, out of --max-queued-bytes.",
            server_budget.bytes,
        )
        for name, (key, description) in ENGINE_TOTALS.items():
            yield self._family(counter, name, description, stats.totals.get(key, 0))

        labels = [*self._labels, "graph", "bucket"]
        families = [
            counter(
                "vlm_server:bucket_runs",
                "Number of runs of a compiled graph, by graph and bucket size.",
                labels=labels,
            ),
            counter(
                "vlm_server:bucket_rows",
                "Number of real rows (tokens or patches) that a graph's bucket has processed.",
                labels=labels,
            ),
            counter(
                "vlm_server:bucket_padding_rows",
                "Number of padding rows that a graph's bucket has processed.",
                labels=labels,
            ),
        ]
        for (graph, size), (runs, rows) in stats.buckets.items():
            for family, value in zip(families, (runs, rows, runs * size - rows), strict=True):
                family.add_metric([*self._labels.values(), graph, str(size)], value)
        yield from families

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        description: str,
        value: float,
        **more: str,
    ) -> Metric:
        labels = self._labels | more
        family = kind(name, description, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family
