"""Counts how the graphs are used."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any


class GraphStats:
    def __init__(self) -> None:
        self.buckets: dict[tuple[str, int], tuple[int, int]] = {}  # runs, and real rows
        self.seconds: dict[str, float] = {}
        # Surrounds each graph's run, and takes its name. A profiler puts its own here.
        self.span: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def count(self, graph: str, size: int, rows: int) -> None:
        runs, earlier = self.buckets.get((graph, size), (0, 0))
        self.buckets[graph, size] = runs + 1, earlier + rows

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[name] = self.seconds.get(name, 0) + time.monotonic() - began
