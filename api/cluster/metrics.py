"""Every replica's metrics on one page, told apart by `engine` as in vLLM."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from vlm_server.api.cluster.replica_pool import ReplicaPool


class PoolMetrics:
    def __init__(self, fleet: ReplicaPool, model_name: str) -> None:
        self._fleet, self._model_name = fleet, model_name
        self._failures = Counter[int]()

    def count_failure(self, status: int) -> None:
        self._failures[status] += 1

    async def text(self) -> bytes:
        replicas = {str(n): one for n, one in enumerate(self._fleet.replicas) if one.is_up}
        pages = await asyncio.gather(
            *(self._fleet.probe(replica.url, "/metrics") for replica in replicas.values())
        )
        families = {family.name: family for family in self._own()}
        for engine, page in zip(replicas, pages, strict=True):
            for family in text_string_to_metric_families(page or ""):
                for sample in family.samples:
                    sample.labels["engine"] = engine
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        collector: Any = SimpleNamespace(collect=families.values)
        return generate_latest(collector)

    def _own(self) -> list[Metric]:
        labels = ["model_name", "engine"]
        up = GaugeMetricFamily("vlm_server:replica_up", "Whether it serves.", labels=labels)
        for index, replica in enumerate(self._fleet.replicas):
            up.add_metric([self._model_name, str(index)], replica.is_up)
        failures = CounterMetricFamily(
            "vlm_server:error_responses", "By status.", labels=[*labels, "status"]
        )
        for status, count in self._failures.items():
            failures.add_metric([self._model_name, "front", str(status)], count)
        return [up, failures]
