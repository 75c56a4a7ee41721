"""Finds the memory and the cores that this process may use, within its cgroup limits."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def memory_bytes(root: Path = ROOT) -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [*_numbers(root, "", "memory.max"), *_numbers(root, "memory", "memory.limit_in_bytes")]
    return min([machine, *(limit for (limit,) in limits)])


def cores(root: Path = ROOT) -> int:
    """Returns the number of cores that the CPU affinity and the cgroups' CPU quotas allow.

    Running more threads than a quota allows would get all of them throttled.
    """
    quotas = [
        *_numbers(root, "", "cpu.max"),
        *_numbers(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    allowed = (math.ceil(quota / period) for quota, period in quotas if quota > 0)
    return min([len(os.sched_getaffinity(0)), *allowed])


def _numbers(root: Path, controller: str, *names: str) -> Iterator[list[int]]:
    """Yields the numbers in these files of our cgroup and each ancestor.

    The controller is the empty string for cgroup v2.
    """
    for group in _groups(root, controller):
        folder = root / "sys/fs/cgroup" / controller / group.relative_to("/")
        with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
            yield [int(word) for name in names for word in (folder / name).read_text().split()]


def _groups(root: Path, controller: str) -> Iterator[PurePosixPath]:
    with contextlib.suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                yield from (PurePosixPath(path), *PurePosixPath(path).parents)
