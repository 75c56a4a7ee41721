"""Merges the replicas' Prometheus metrics, with the label `engine` as in vLLM."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from vlm_server.api.cluster.replica_pool import ReplicaPool


class PoolMetrics:
    def __init__(self, pool: ReplicaPool, model_name: str) -> None:
        self._pool, self._model_name = pool, model_name
        self._failures = Counter[int]()

    def count_failure(self, status: int) -> None:
        self._failures[status] += 1

    async def text(self) -> bytes:
        replicas = {str(n): one for n, one in enumerate(self._pool.replicas) if one.is_up}
        pages = await asyncio.gather(
            *(self._pool.probe(replica.url, "/metrics") for replica in replicas.values())
        )
        families = {family.name: family for family in self._proxy_metrics()}
        for engine, page in zip(replicas, pages, strict=True):
            for family in text_string_to_metric_families(page or ""):
                for sample in family.samples:
                    sample.labels["engine"] = engine
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        collector: Any = SimpleNamespace(collect=families.values)
        return generate_latest(collector)

    def _proxy_metrics(self) -> list[Metric]:
        labels = ["model_name", "engine"]
        up = GaugeMetricFamily(
            "vlm_server:replica_up",
            "1 if the replica passes its health check, and 0 otherwise.",
            labels=labels,
        )
        for index, replica in enumerate(self._pool.replicas):
            up.add_metric([self._model_name, str(index)], replica.is_up)
        failures = CounterMetricFamily(
            "vlm_server:error_responses",
            "Number of HTTP error responses, by status code.",
            labels=[*labels, "status"],
        )
        for status, count in self._failures.items():
            failures.add_metric([self._model_name, "front", str(status)], count)
        return [up, failures]
