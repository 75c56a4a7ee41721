"""What the engine reports of itself."""

from collections.abc import Mapping
from typing import NamedTuple

from vlm_server.types.request import EngineOutput


class EngineStats(NamedTuple):
    running: int
    waiting: int
    pages_in_use: int
    pages_free: int
    pages_cached: int  # held by no request
    totals: Mapping[str, float]  # since the start
    buckets: Mapping[tuple[str, int], tuple[int, int]]  # by graph and size: runs, and real rows


class EngineOutputs(NamedTuple):
    """After a step, or after several quick ones."""

    progress: list[EngineOutput]
    stats: EngineStats
    lacking_pixels: list[int]  # requests


class ProfileResult(NamedTuple):
    """The answer to a `Profile`."""

    trace: str | None = None  # its file
    steps: int = 0
    failure: str | None = None
