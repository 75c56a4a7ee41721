import socket
import threading

import numpy as np

from rig import deploy
from vlm_server.encoders.geometry import Grid
from vlm_server.engine import ipc, watchdog
from vlm_server.types.step import StepPlan, View


def test_a_step_is_due_later_the_more_arithmetic_it_holds(qwen, monkeypatch):
    monkeypatch.setattr(watchdog, "BEAT_SECONDS", 0.01)

    def overdue(plan, has_ended=False):
        ours, theirs = socket.socketpair()
        sending = threading.Lock()

        def send(message):
            with sending:
                ipc.send(theirs, message)

        with ours:
            heartbeat = watchdog.Heartbeat(send, deploy(qwen))
            heartbeat.begin_step()
            heartbeat.extend_deadline(plan)
            if has_ended:
                heartbeat.end_step()
            send("begun")
            while ipc.receive(ours) != "begun":
                pass
            return [ipc.receive(ours) for _ in range(5)][-1].overdue_seconds

    large = StepPlan(encode=[View(b"", Grid(128, 128, 2), np.empty(0))], encode_until=1)
    assert overdue(large) < -60
    assert overdue(StepPlan(), has_ended=True) == 0 < overdue(StepPlan())
