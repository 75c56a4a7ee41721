"""Divides the machine's physical cores and NUMA nodes between ranks, or between replicas."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple, TypeVar

from vlm_server.settings import container, topology
from vlm_server.settings.topology import Node

# Every rank waits for the slowest one. So cores are divided along NUMA nodes only if each rank then
# gets at least this fraction of the cores that an equal division would give it.
MIN_SHARE = 0.75

Item = TypeVar("Item")


class Placement(NamedTuple):
    threads: int
    nodes: list[Node]  # the threads may run on any usable CPU of these

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset[int]().union(*(node.cpus for node in self.nodes))

    @property
    def spans_nodes(self) -> bool:
        """Whether the threads are too many for the cores of any one of several nodes."""
        return len(self.nodes) > 1 and all(len(node.cores) < self.threads for node in self.nodes)


def place(count: int, total_threads: int | None = None) -> list[Placement]:
    """Divides this process's cores between `count` processes.

    Each has a thread for every physical core of its share within the CPU quota, or its part of
    `total_threads`.
    """
    nodes, placements = topology.usable_nodes(), []
    total = min(total_threads, _count_cpus(nodes)) if total_threads else container.cores()
    # A share lists the node of each of its cores.
    for share in _divide([[node] * len(node.cores) for node in nodes], count):
        own = [node for node in nodes if node in share]
        most = _count_cpus(own) if total_threads else len(share)
        placements.append(Placement(max(1, min(most, total // count)), own))
    return placements


def requested_threads() -> int | None:
    """Returns OMP_NUM_THREADS. Of a list for nested parallel regions, the first number counts."""
    given = re.fullmatch(r"\s*([0-9]+)\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    return int(given[1]) if given else None


def bind(placement: Placement) -> None:
    """Keeps this process on its nodes. Linux then takes the memory that it writes from there.

    Each thread has a mask of its own, which the threads and processes that it starts inherit.
    """
    if (cpus := placement.cpus) != os.sched_getaffinity(0):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):  # the thread has just ended
                os.sched_setaffinity(int(thread.name), cpus)


def _count_cpus(nodes: list[Node]) -> int:
    return sum(len(node.cpus) for node in nodes)


def _divide(cores_by_node: list[list[Item]], count: int) -> list[list[Item]]:
    """Gives each share whole nodes or a part of one, and failing that an equal number of cores."""
    cores = [core for node in cores_by_node for core in node]
    nodes, shares = len(cores_by_node), []
    if count < nodes:
        groups = _split(cores_by_node, count)
        shares = [[core for node in group for core in node] for group in groups]
    elif count % nodes == 0:
        shares = [part for node in cores_by_node for part in _split(node, count // nodes)]
    if shares and min(map(len, shares)) >= MIN_SHARE * (len(cores) // count):
        return shares
    return _split(cores, count)


def _split(items: list[Item], count: int) -> list[list[Item]]:
    """Cuts a list into `count` runs of nearly equal length. If it is too short, items repeat."""
    starts = [len(items) * index // count for index in range(count + 1)]
    return [items[starts[n] : max(starts[n + 1], starts[n] + 1)] for n in range(count)]
