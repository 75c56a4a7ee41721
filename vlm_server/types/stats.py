"""The engine's messages to the front end: outputs with statistics, and a profile's result."""

from collections.abc import Mapping
from typing import NamedTuple

from vlm_server.types.request import EngineOutput


class PoolStats(NamedTuple):
    """The numbers of one cache group's KV pages, or of its state slots."""

    held: int
    free: int
    cached: int  # in the prefix cache, and held by no request


class EngineStats(NamedTuple):
    """The figures behind the metrics."""

    running: int
    waiting: int
    pools: list[PoolStats]  # in the order of `Limits.cache_groups`
    totals: Mapping[str, float]  # counters since the start
    # Maps (kind of graph, bucket size) to (number of runs, total rows without padding).
    buckets: Mapping[tuple[str, int], tuple[int, int]]


class EngineOutputs(NamedTuple):
    """The new tokens of one step, or of several short ones."""

    outputs: list[EngineOutput]
    stats: EngineStats
    awaiting_patches: list[int]  # the ids of requests whose images the engine needs


class ProfileResult(NamedTuple):
    """The engine's reply to a `Profile` message."""

    trace: str | None = None  # the path of the trace file
    steps: int = 0
    failure: str | None = None
