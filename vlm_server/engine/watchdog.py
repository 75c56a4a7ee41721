"""The watchdog: detects a hung rank, without mistaking a long step for a hang.

Each rank sends heartbeats from a thread of its own, so a silent rank is frozen. A rank that is
stuck in a wait or a loop still sends them, so rank 0's also say how long its step is overdue. A
step's deadline is the time that a very slow device would need for the step's multiply-adds.

Both sides count time in beats, not by the clock. So pausing the whole machine or container does
not look like a hang.
"""

import threading
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from vlm_server.engine.launcher import RankLauncher
from vlm_server.planning.deployment import Deployment
from vlm_server.types.step import StepPlan

BEAT_SECONDS = 0.5
# The speeds that set a step's deadline, in multiply-adds per second. They are a few percent of one
# CPU core's speed, and a thousandth of an accelerator's.
SLOWEST_CPU, SLOWEST_ACCELERATOR = 5e8, 5e10


class Beat(NamedTuple):
    overdue_seconds: float


class Watchdog:
    """Reads the ranks' messages in the front end, and disconnects all ranks if one has hung."""

    def __init__(self, ranks: RankLauncher) -> None:
        self._ranks = ranks
        self._silent_seconds = [0.0 for _ in ranks.links]
        self._overdue_seconds = 0.0

    def start(self, timeout: float) -> None:
        """From now on, `messages` raises when a rank has hung for `timeout` seconds."""
        threading.Thread(target=self._watch, args=[timeout], name="watchdog", daemon=True).start()

    def messages(self) -> Generator[Any]:
        """Yields the ranks' messages, without heartbeats. Raises as `RankLauncher.messages`."""
        for rank, message in self._ranks.messages():
            self._silent_seconds[rank] = 0
            if not isinstance(message, Beat):
                yield message
            elif rank == 0:
                self._overdue_seconds = message.overdue_seconds

    def _watch(self, timeout: float) -> None:
        hang = None
        while not hang:
            if self._ranks.killed.wait(BEAT_SECONDS):
                return
            for rank in range(len(self._silent_seconds)):
                self._silent_seconds[rank] += BEAT_SECONDS
            if (longest := max(silences := self._silent_seconds[:])) > timeout:
                hang = f"rank {silences.index(longest)} hung, and was silent for {timeout:g} s"
            elif self._overdue_seconds > timeout:
                hang = f"a step hung, and was {timeout:g} s overdue"
        self._ranks.disconnect(hang)


class Heartbeat:
    """Sends a rank's heartbeats to the front end, from a thread of its own."""

    def __init__(self, send: Callable[[Beat], None], deployment: Deployment) -> None:
        self._send = send
        self._costs, decoder = deployment.limits.costs, deployment.architecture.decoder
        self._logits_work = decoder.vocab_size * decoder.hidden_size  # for one sampled token
        self._speed = SLOWEST_CPU if deployment.target.device == "cpu" else SLOWEST_ACCELERATOR
        self._encoder_work = self._encoder_progress = 0.0  # of the current encoder batch
        self._allowed_seconds = self._last_plan_seconds = 0.0
        self._beats = 0
        self._step_began: int | None = None  # in beats; None between steps
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def begin_step(self) -> None:
        """Starts timing a step.

        The deadline includes the previous plan's time, because that plan may still be running.
        """
        self._allowed_seconds, self._step_began = self._last_plan_seconds, self._beats

    def extend_deadline(self, plan: StepPlan) -> None:
        """Adds the time that the slowest device would need for a plan."""
        costs = self._costs
        if plan.encode:
            self._encoder_work = sum(costs.of_view(view.grid.patches) for view in plan.encode)
            self._encoder_progress = 0
        work = sum(
            costs.of_tokens(chunk.start, chunk.end) + len(chunk.sampling_rows) * self._logits_work
            for chunk in plan.chunks
        )
        if plan.encode_until:
            work += self._encoder_work * (plan.encode_until - self._encoder_progress)
            self._encoder_progress = plan.encode_until
        self._last_plan_seconds = work / self._speed
        self._allowed_seconds += self._last_plan_seconds

    def end_step(self) -> None:
        self._step_began = None

    def _beat(self) -> None:
        while True:
            began = self._step_began
            spent = 0 if began is None else (self._beats - began) * BEAT_SECONDS
            try:
                # This blocks if the front end stops reading. Beats are then not counted, so the
                # wait does not make a step overdue.
                self._send(Beat(spent - self._allowed_seconds))
            except ConnectionError:
                return
            time.sleep(BEAT_SECONDS)
            self._beats += 1
