"""Works out how evenly any number of threads would share the kernels' tasks.

Each op is split as it would be for that many threads, and one thread runs and times its tasks
(native/task_log.h). The pool's stealing is then simulated on those times.
"""

import heapq
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_SAMPLES = 32  # the latest logs are kept for each op, number of threads and task layout


class Op(NamedTuple):
    """Identifies the kernel calls that do the same work, such as every layer's MLP."""

    stage: str  # the compiled function's name
    name: str
    rows: int
    weight_bytes: int


class Cost(NamedTuple):
    work: float  # nanoseconds of all tasks and of the code between them
    path: float  # nanoseconds from the first task's start to the last one's end
    hand_overs: float  # the number of times that tasks are given to the threads


class OpBalance(NamedTuple):
    op: Op
    threads: int
    calls: int
    cost: Cost  # of all those calls


@dataclass
class _Samples:
    """The logs of calls with the same numbers of tasks. Each ends with the time outside tasks."""

    count: int = 0
    logs: deque[NDArray[np.float32]] = field(default_factory=lambda: deque(maxlen=MAX_SAMPLES))


class TaskRecorder:
    """Collects task logs. The calls of each op are divided among the numbers of threads."""

    def __init__(self, thread_counts: Sequence[int]) -> None:
        self._thread_counts, self._random = thread_counts, random.Random(0)
        self._upcoming: dict[Op, list[int]] = {}
        self._calls: dict[Op, Counter[int]] = defaultdict(Counter)
        self._samples: dict[tuple[Op, int], dict[tuple[int, ...], _Samples]] = defaultdict(dict)

    def threads_for(self, op: Op) -> int:
        """Returns the number of threads for the op's current call.

        Each round is shuffled, since a fixed order could follow a model's pattern of layers.
        """
        if not self._upcoming.get(op):
            self._upcoming[op] = self._random.sample(self._thread_counts, len(self._thread_counts))
        return self._upcoming[op][-1]

    def add(self, op: Op, part: tuple[int, int], log: NDArray[np.int64], nanoseconds: int) -> None:
        """Adds the log of one part of the op's current call, which took this long."""
        threads, runs = self.threads_for(op), list(_runs(log))
        in_tasks = sum(setup * min(threads, len(tasks)) + tasks.sum() for setup, tasks in runs)
        shape = *part, *(len(tasks) for _, tasks in runs)
        samples = self._samples[op, threads].setdefault(shape, _Samples())
        samples.count += 1
        samples.logs.append(np.append(log, max(0, nanoseconds - in_tasks)).astype(np.float32))
        if part[0] + 1 == part[1]:
            self._calls[op][self._upcoming[op].pop()] += 1

    def results(self) -> Iterator[OpBalance]:
        for op, calls in self._calls.items():
            for threads in sorted(calls):
                # One interrupt would lengthen a whole run's path, so each task's median is used.
                total = sum(
                    each.count * np.array(cost_of(np.median(each.logs, axis=0), threads))
                    for each in self._samples[op, threads].values()
                )
                scaled = np.multiply(total, calls.total() / calls[threads])
                yield OpBalance(op, threads, calls.total(), Cost(*scaled.tolist()))


def cost_of(log: NDArray[np.floating], threads: int) -> Cost:
    """Returns the cost of a log that ends with the time outside tasks.

    Every thread repeats a run's setup, so it is on the path, but counts as work only once.
    """
    runs = [(setup, tasks.tolist()) for setup, tasks in _runs(log[:-1])]
    serial = float(log[-1]) + sum(setup for setup, _ in runs)
    work = sum(sum(tasks) for _, tasks in runs)
    path = sum(time_with_stealing(tasks, threads) for _, tasks in runs)
    return Cost(serial + work, serial + path, len(runs))


def time_with_stealing(tasks: Sequence[float], threads: int) -> float:
    """Returns when the last task ends, if threads take them as in native/thread_pool.h."""
    active = min(threads, len(tasks))
    starts = [-(-len(tasks) * thread // active) for thread in range(active + 1)]
    queues = [deque(tasks[starts[thread] : starts[thread + 1]]) for thread in range(active)]
    powers = [1 << bit for bit in range((active - 1).bit_length())]
    free_at, now = [(0.0, thread) for thread in range(active)], 0.0
    while free_at:
        now, thread = heapq.heappop(free_at)
        victims = (
            queues[(thread + offset) % active] for offset in (powers if thread else range(active))
        )
        if queues[thread]:
            heapq.heappush(free_at, (now + queues[thread].popleft(), thread))
        elif victim := next(filter(None, victims), None):
            heapq.heappush(free_at, (now + victim.pop(), thread))
    return now


def _runs(log: NDArray[np.number]) -> Iterator[tuple[float, NDArray[np.number]]]:
    """Yields each run's setup time and its tasks' times."""
    while len(log):
        end = 2 + int(log[0])
        yield float(log[1]), log[2:end]
        log = log[end:]
