"""Reads the physical cores and the NUMA nodes from sysfs."""

import os
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
CPUS, NODES = "sys/devices/system/cpu", "sys/devices/system/node"


class Node(NamedTuple):
    """The part of a NUMA node that this process may run on."""

    number: int
    cores: list[frozenset[int]]  # each physical core's logical CPUs

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset[int]().union(*self.cores)


def usable_nodes(root: Path = ROOT) -> list[Node]:
    """Returns the nodes that have CPUs in the affinity mask, sorted by socket.

    Some sandboxes hide the topology. There, each CPU counts as a core, and all as one node.
    """
    allowed = frozenset(os.sched_getaffinity(0))
    found = {n: cpus & allowed for n, cpus in _cpus_by_node(root).items() if cpus & allowed}
    nodes = [Node(n, _cores(root, cpus)) for n, cpus in (found or {0: allowed}).items()]

    def socket(node: Node) -> int:
        return int(_topology_of(root, min(node.cpus), "physical_package_id") or 0)

    return sorted(nodes, key=lambda node: (socket(node), node.number))


def has_several_nodes(root: Path = ROOT) -> bool:
    """Returns whether the machine has CPUs on several nodes, whatever the affinity mask allows."""
    return sum(map(bool, _cpus_by_node(root).values())) > 1


def _cpus_by_node(root: Path) -> dict[int, frozenset[int]]:
    return {
        int(file.parent.name.removeprefix("node")): _parse_cpu_list(file.read_text())
        for file in (root / NODES).glob("node[0-9]*/cpulist")
    }


def _cores(root: Path, cpus: frozenset[int]) -> list[frozenset[int]]:
    def core_of(cpu: int) -> frozenset[int]:
        return (_parse_cpu_list(_topology_of(root, cpu, "thread_siblings_list")) | {cpu}) & cpus

    return sorted(set(map(core_of, cpus)), key=min)


def _topology_of(root: Path, cpu: int, name: str) -> str:
    file = root / CPUS / f"cpu{cpu}/topology" / name
    return file.read_text() if file.exists() else ""


def _parse_cpu_list(text: str) -> frozenset[int]:
    """Parses a list such as `0-3,8`. A node that has only memory has an empty list."""
    spans = (word.partition("-") for word in text.replace(",", " ").split())
    return frozenset(
        cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)
    )
