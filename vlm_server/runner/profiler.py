"""Records the steps of one phase, or all steps, between a start and a stop."""

import itertools
import json
import logging
import time
from contextlib import nullcontext
from dataclasses import replace

from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.planning.deployment import Deployment
from vlm_server.runner.recorders import Event, NativeRecorder, Recorder, TorchRecorder
from vlm_server.runner.runner import Runner, assign_views
from vlm_server.types.request import SampledToken
from vlm_server.types.stats import ProfileResult
from vlm_server.types.step import Collect, StepPlan

log = logging.getLogger("vlm_server.engine")


class Profiler:
    """Wraps the runner, and records the steps that are launched through it."""

    def __init__(self, runner: Runner, deployment: Deployment) -> None:
        self._runner, self._profiling = runner, deployment.profiling
        self._device, self._encoders = deployment.target.device, deployment.mesh.num_encoders
        self._recorder: Recorder | None = None
        self._is_recording, self._paused_at = False, 0
        self._capture = ProfileResult()

    def switch(self, on: bool) -> ProfileResult:
        """Starts or stops a capture, and returns the result of the latest capture.

        Starting while a capture is running has no effect.
        """
        if not on:
            self._finish()
        elif not self._recorder:
            backend = self._runner.backends[self._profiling.phase == "vision"]
            self._recorder = (
                NativeRecorder(backend, self._profiling.balance_threads)
                if isinstance(backend, CpuBackend)
                else TorchRecorder(self._device, self._profiling)
            )
            if self._profiling.balance_threads and isinstance(backend, CpuBackend):
                log.warning("Recording tasks: the kernels run on one thread until the capture ends")
            self._steps, self._seen, self._last_end = list[Event](), 0, 0
            self._capture = ProfileResult()
        return self._capture

    def launch(self, plan: StepPlan) -> Collect:
        if self._recorder and self._profiling.phase == "vision" and plan.encode_until:
            self._launch(replace(plan, chunks=[], evict=[]))()
            if not plan.chunks:
                return self._runner.launch(StepPlan(plan.evict))
            plan = replace(plan, encode=[], encode_until=0)
        return self._launch(plan)

    def _launch(self, plan: StepPlan) -> Collect:
        recorder, profiling = self._recorder, self._profiling
        if not recorder:
            return self._runner.launch(plan)
        self._seen += (in_phase := self._is_in_phase(plan))
        number = self._seen - profiling.delay_steps
        if not (in_phase and 0 < number <= profiling.max_steps):
            self._pause()
            return self._runner.launch(plan)
        follows = self._is_recording and self._last_end and _only_decodes(plan)
        if not self._is_recording:
            self._runner.backends[0].synchronize()  # wait for an earlier step still in flight
            recorder.resume()
            self._runner.graph_stats.span, self._is_recording = recorder.span, True
        began, collect = time.time_ns(), self._runner.launch(plan)

        def timed() -> list[list[SampledToken]]:
            """Collects the step and records its time span.

            A decode step starts where the previous one ended, so that scheduling time is included.
            """
            results = collect()
            # With async scheduling, launching the next step may already have paused the recorder.
            # Pausing is slow, so this step is then taken to end when the pause began.
            ended = self._paused_at if self._paused_at > began else time.time_ns()
            if recorder is self._recorder:
                start = self._last_end if follows else max(began, self._last_end)
                args = _step_args(plan, self._encoders)
                self._steps.append(recorder.event("step", "step", start, ended, **args))
                self._last_end = ended
                if number == profiling.max_steps:
                    self._finish()
            return results

        return timed

    def _is_in_phase(self, plan: StepPlan) -> bool:
        """Tells whether a step belongs to the phase that is being captured."""
        match self._profiling.phase:
            case "vision":
                return bool(plan.encode_until)
            case "prefill":
                others = plan.encode_until or any(chunk.is_decode for chunk in plan.chunks)
                return bool(plan.chunks) and not others
            case "decode":
                wanted = self._profiling.batch_size
                return _only_decodes(plan) and wanted in (None, len(plan.chunks))
        return True

    def _pause(self) -> None:
        if self._recorder and self._is_recording:
            self._runner.backends[0].synchronize()
            self._runner.graph_stats.span, self._is_recording = nullcontext, False
            self._paused_at = time.time_ns()
            self._recorder.pause()

    def _finish(self) -> None:
        if not (recorder := self._recorder):
            return
        self._pause()
        self._recorder, folder = None, self._profiling.folder
        names = (folder / f"trace-{number}.json" for number in itertools.count(1))
        title = {"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "vlm-server rank 0"}}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = next(name for name in names if not name.exists())
            file.write_text(json.dumps({"traceEvents": [title, *self._steps, *recorder.events()]}))
        except OSError as error:
            self._capture = ProfileResult(failure=f"the trace could not be written: {error}")
            log.error("%s", self._capture.failure)
        else:
            self._capture = ProfileResult(str(file), len(self._steps))
            log.info("A trace of %d steps is in %s", len(self._steps), file)


def _only_decodes(plan: StepPlan) -> bool:
    return bool(plan.chunks) and not plan.encode_until and all(c.is_decode for c in plan.chunks)


def _step_args(plan: StepPlan, encoders: int) -> Event:
    """Describes a step's work for the trace. Only the views that rank 0 encodes are listed."""
    return {
        "chunks": [(chunk.start, chunk.end) for chunk in plan.chunks],
        "sampling_rows": sum(len(chunk.sampling_rows) for chunk in plan.chunks),
        "views": [view.grid.patches for view in assign_views(plan.encode, encoders)[0]],
    }
