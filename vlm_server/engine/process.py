"""The main loop of a rank's process. Rank 0 also schedules, and sends the others each step plan."""

import contextlib
import gc
import math
import os
import socket
import sys
import threading
import time

from vlm_server.engine import ipc
from vlm_server.engine.child import ignore_sigterm
from vlm_server.engine.core import Engine
from vlm_server.engine.input_queue import InputQueue
from vlm_server.engine.masks import GrammarCompiler
from vlm_server.engine.watchdog import Heartbeat
from vlm_server.planning.deployment import Deployment
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.settings.logs import log_to_stderr
from vlm_server.types.errors import StartError
from vlm_server.types.request import EngineOutput
from vlm_server.types.stats import EngineOutputs, EngineStats
from vlm_server.types.step import Collect, StepPlan

# While only decoding, outputs are sent at most this often. Waking the front end costs a short step
# a tenth of its time, and no screen shows tokens faster.
REPORT_SECONDS = 0.02
# The interval grows with the root of the batch size, since each report costs a write per stream.
MAX_REPORT_FACTOR = 3


def main(link: socket.socket, index: int, rendezvous_file: str, peers: list[socket.socket]) -> None:
    """`link` leads to the front end. `peers` lead from rank 0 to each other rank, and back."""
    deployment: Deployment = ipc.receive(link)
    os.environ.update(deployment.target.environment(index, deployment.mesh.world_size))
    import torch  # a device's runtime reads its variables when it is imported

    with torch.inference_mode():
        run_rank(deployment, link, index, rendezvous_file, peers)


def run_rank(
    deployment: Deployment,
    link: socket.socket,
    index: int,
    rendezvous_file: str,
    peers: list[socket.socket],
) -> None:
    try:
        from vlm_server.runner.loading import load
        from vlm_server.runner.profiler import Profiler

        runner = load(deployment, index, rendezvous_file)
    except Exception as error:  # the front end reports any failure to load
        who = f"rank {index}" if peers else "the model"
        cause = " ".join(str(error).split()) or type(error).__name__
        ipc.send(link, StartError(f"{who} did not load: {cause}"))
        threading.Event().wait()  # exiting would make other ranks fail, and hide this cause
    if not index:
        definition, end_ids = ipc.receive(link)
        grammars = GrammarCompiler(definition, deployment.architecture.decoder.vocab_size, end_ids)
        del definition
    gc.freeze()  # keeps garbage collections from walking all of torch's objects during a step
    ignore_sigterm()
    ipc.send(link, None)
    heartbeat = Heartbeat(link, deployment)
    while index:
        runner.launch(ipc.receive(peers[0]))

    profiler = Profiler(runner, deployment)

    def launch(plan: StepPlan) -> Collect:
        heartbeat.allow(plan)
        if involved := peers if plan.encode_until else peers[: deployment.mesh.text_tp_size - 1]:
            message = ipc.frame(plan)
            for peer in involved:
                peer.sendall(message)
        return profiler.launch(plan)

    engine = Engine(deployment.limits, launch, time.perf_counter)
    inputs = InputQueue(
        link, engine.scheduler, grammars, lambda on: heartbeat.send(profiler.switch(on))
    )
    serve(inputs, engine, runner.graph_stats, heartbeat)


def serve(
    inputs: InputQueue, engine: Engine, graph_stats: GraphStats, heartbeat: Heartbeat
) -> None:
    scheduler = engine.scheduler
    outputs: list[EngineOutput] = []
    reported_at = 0.0
    while True:
        inputs.apply(wait=not scheduler.has_work)
        # Unsent outputs are reported before a step with a prefill, which may be long.
        if scheduler.has_work and (scheduler.is_decode_only or not outputs):
            heartbeat.begin()
            outputs += engine.step()
            heartbeat.rest()
        can_wait = scheduler.is_decode_only and not any(
            n.is_first or n.finish_reason for n in outputs
        )
        running = len(scheduler.running)
        interval = REPORT_SECONDS * min(math.sqrt(running), MAX_REPORT_FACTOR)
        if can_wait and time.monotonic() < reported_at + interval:
            continue
        waiting = len(scheduler.waiting) + len(scheduler.awaiting_patches) + len(scheduler.paused)
        totals = {**scheduler.totals, **graph_stats.seconds}
        pages = scheduler.kv_cache.page_counts()
        stats = EngineStats(running, waiting, *pages, totals, graph_stats.buckets)
        heartbeat.send(EngineOutputs(outputs, stats, list(scheduler.awaiting_patches)))
        outputs, reported_at = [], time.monotonic()


if __name__ == "__main__":
    log_to_stderr()
    rank_index, own_end, meeting, *sockets = map(int, sys.argv[1:])
    front_end, *others = (socket.socket(fileno=number) for number in (own_end, *sockets))
    with contextlib.suppress(EOFError, ConnectionError):
        main(front_end, rank_index, f"/dev/fd/{meeting}", others)
