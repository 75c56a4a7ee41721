"""Tells a hang from a long step.

Each rank sends beats from a thread of its own, so one that falls silent is frozen. One that is
stuck in a wait or a loop beats on, and so the beats also say by how much rank 0's step is overdue.
A step is due when a very slow device would have done its arithmetic.

Time is counted in beats. While a whole machine or container is paused, none passes.
"""

import socket
import threading
import time
from typing import NamedTuple

from vlm_server.engine import ipc
from vlm_server.planning.deployment import Deployment
from vlm_server.types.step import StepPlan

BEAT_SECONDS = 0.5
# Multiply-adds a second: a few hundredths of one core, and a thousandth of an accelerator.
SLOWEST_CPU, SLOWEST_ACCELERATOR = 5e8, 5e10


class Beat(NamedTuple):
    overdue_seconds: float


class Heartbeat:
    """Once it has begun, all that a rank says to the front end goes through it."""

    def __init__(self, link: socket.socket, deployment: Deployment) -> None:
        self._link, self._sending = link, threading.Lock()
        self._costs, decoder = deployment.limits.costs, deployment.architecture.decoder
        self._draw = decoder.vocab_size * decoder.hidden_size
        self._speed = SLOWEST_CPU if deployment.target.device == "cpu" else SLOWEST_ACCELERATOR
        self._round = self._round_done = 0.0
        self._allowed = self._last_allowed = 0.0
        self._beats = 0
        self._began: int | None = None
        threading.Thread(target=self._beat, name="pulse", daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending:  # a front end that does not read stops the beats' count too
            ipc.send(self._link, message)

    def begin(self) -> None:
        """The last step that was launched may still be running."""
        self._allowed, self._began = self._last_allowed, self._beats

    def allow(self, plan: StepPlan) -> None:
        costs = self._costs
        if plan.encode:
            self._round = sum(costs.of_view(view.grid.patches) for view in plan.encode)
            self._round_done = 0
        work = sum(
            costs.of_tokens(c.start, c.end) + len(c.sampling_rows) * self._draw for c in plan.chunks
        )
        if plan.encode_until:
            work += self._round * (plan.encode_until - self._round_done)
            self._round_done = plan.encode_until
        self._last_allowed = work / self._speed
        self._allowed += self._last_allowed

    def rest(self) -> None:
        self._began = None

    def _beat(self) -> None:
        while True:
            began = self._began
            spent = 0 if began is None else (self._beats - began) * BEAT_SECONDS
            try:
                self.send(Beat(spent - self._allowed))
            except ConnectionError:
                return
            time.sleep(BEAT_SECONDS)
            self._beats += 1
