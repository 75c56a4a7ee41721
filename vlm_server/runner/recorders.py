"""Records the timings of ops as events in Chrome's trace format.

Each op's event has the category "op", and names the graph that ran the op.
"""

import bisect
import contextlib
import json
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.balance import TaskRecorder
from vlm_server.kernels.cpu.replay import OpTimings
from vlm_server.settings.profiling import ProfilerConfig

Event = dict[str, Any]
GRAPHS = "vision", "prefill", "decode", "tail", "penalty", "head", "draft"
NEURON_MODES = {
    "device_profile": "DEVICE",
    "system_profile": "RUNTIME",
    "cpu_util": "CPU_UTIL",
    "host_memory": "HOST_MEMORY",
}


class Recorder(ABC):
    """Collects op timings. It can be resumed and paused many times during one capture."""

    def __init__(self) -> None:
        self._origin = time.time_ns()

    def event(self, kind: str, name: str, began: int, ended: int, **args: Any) -> Event:
        """Builds a trace event from two times in nanoseconds since the Unix epoch."""
        times = {"ts": (began - self._origin) / 1000, "dur": (ended - began) / 1000}
        return {"ph": "X", "cat": kind, "name": name, "pid": 0, "tid": 0, **times, "args": args}

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def span(self, graph: str) -> contextlib.AbstractContextManager[Any]: ...

    @abstractmethod
    def events(self) -> Iterator[Event]: ...


class NativeRecorder(Recorder):
    """Records the CPU kernels, from timestamps that the back end takes between a graph's ops."""

    def __init__(self, backend: CpuBackend, balance_threads: tuple[int, ...] = ()) -> None:
        super().__init__()
        self._tasks = TaskRecorder(balance_threads) if balance_threads else None
        self._backend = backend
        self._spans: list[tuple[str, int, int, list[OpTimings]]] = []

    def resume(self) -> None:
        pass

    def pause(self) -> None:
        pass

    @contextlib.contextmanager
    def span(self, graph: str) -> Iterator[None]:
        with self._backend.timing(self._tasks) as timed:
            began = time.time_ns()
            yield
            self._spans.append((graph, began, time.time_ns(), timed))

    def events(self) -> Iterator[Event]:
        for graph, began, ended, replays in self._spans:
            yield self.event("graph", graph, began, ended)
            for calls, share, times in replays:
                for call, start, end in zip(calls, times, times[1:], strict=False):
                    name = call.kernel if isinstance(call.kernel, str) else call.kernel.__name__
                    args = {
                        "graph": graph,
                        "rows": call.rows * share,
                        "multiply_adds_per_row": call.multiply_adds,
                        "weight_bytes": call.weight_bytes,
                    }
                    yield self.event("op", name, start, end, **args)
        for op, threads, calls_made, cost in self._tasks.results() if self._tasks else ():
            facts = {"stage": op.stage, "rows": op.rows, "weight_bytes": op.weight_bytes}
            facts |= {"threads": threads, "calls": calls_made, **cost._asdict()}
            yield self.event("tasks", op.name, self._origin, self._origin, **facts)


class TorchRecorder(Recorder):
    """Records the reference ops, CUDA or Neuron through torch.profiler."""

    def __init__(self, device: str, profiling: ProfilerConfig) -> None:
        super().__init__()
        self._device, self._profiling = device, profiling
        self._events: list[Event] = []

    def resume(self) -> None:
        activities, options = [ProfilerActivity.CPU], dict[str, Any]()
        if self._device == "cuda":
            activities.append(ProfilerActivity.CUDA)
        elif self._device == "neuron":
            from torch_neuronx.profiling import NeuronConfig, ProfileMode

            wanted = {*self._profiling.neuron_activities}
            modes = [
                ProfileMode[mode] for name, mode in NEURON_MODES.items() if wanted & {name, "all"}
            ]
            config = NeuronConfig(
                modes=modes, profile_output_dir=str(self._profiling.folder / "neuron")
            )
            activities.append(ProfilerActivity.PrivateUse1)
            options["experimental_config"] = self._neuron = config
        self._profile = torch.profiler.profile(activities=activities, **options)
        self._profile.start()

    def pause(self) -> None:
        self._profile.stop()
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            self._profile.export_chrome_trace(file.name)
            if self._device == "neuron":  # where Neuron Explorer looks for it
                shutil.copy(file.name, Path(self._neuron.get_session_dir(), "trace.json"))
            trace = json.loads(Path(file.name).read_bytes())
        shift = (trace.get("baseTimeNanoseconds", 0) - self._origin) / 1000
        timed = [each | {"ts": each["ts"] + shift} for each in trace["traceEvents"] if "ts" in each]
        self._events += _with_ops_marked(timed, on_gpu=self._device == "cuda")

    def span(self, graph: str) -> contextlib.AbstractContextManager[Any]:
        return torch.profiler.record_function(graph)

    def events(self) -> Iterator[Event]:
        return iter(self._events)


def _with_ops_marked(events: list[Event], on_gpu: bool) -> list[Event]:
    """Gives the category "op" to GPU kernels, or else to the outermost torch ops in a graph."""
    events.sort(key=lambda each: (each["ts"], -each.get("dur", 0)))
    spans_are, ops_are = (
        ("gpu_user_annotation", "kernel") if on_gpu else ("user_annotation", "cpu_op")
    )
    spans = [each for each in events if each.get("cat") == spans_are and each["name"] in GRAPHS]
    starts, busy_until = [span["ts"] for span in spans], float("-inf")
    for op in (each for each in events if each.get("cat") == ops_are):
        span = spans[place - 1] if (place := bisect.bisect_right(starts, op["ts"])) else None
        graph = span["name"] if span and op["ts"] <= span["ts"] + span["dur"] else None
        if on_gpu or (graph and op["ts"] >= busy_until):
            op["cat"], op.setdefault("args", {})["graph"] = "op", graph or "between graphs"
            busy_until = op["ts"] + op["dur"]
    return events
