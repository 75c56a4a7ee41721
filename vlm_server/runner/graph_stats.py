"""Counts each graph's runs and rows, for the metrics."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any


class GraphStats:
    def __init__(self) -> None:
        # Maps a kind of graph and a bucket size to the number of runs and of real rows.
        self.buckets: dict[tuple[str, int], tuple[int, int]] = {}
        self.seconds: dict[str, float] = {}
        # A context manager around each graph's run, given its name. The profiler replaces it.
        self.span: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def count(self, graph: str, size: int, rows: int) -> None:
        runs, earlier = self.buckets.get((graph, size), (0, 0))
        self.buckets[graph, size] = runs + 1, earlier + rows

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[name] = self.seconds.get(name, 0) + time.monotonic() - began
