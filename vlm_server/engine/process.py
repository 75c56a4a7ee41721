"""A rank's own process. Rank 0 also schedules, and sends each step's plan to the others."""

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

# Waking the front end costs a quick step a tenth of its time, and no screen shows tokens faster.
REPORT_SECONDS = 0.02
MOST_STRETCH = 3  # of that time, in a crowd, where each report costs a write for every stream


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
    except Exception as error:  # whatever it is, the front end reports it
        who = f"rank {index}" if peers else "the model"
        cause = " ".join(str(error).split()) or type(error).__name__
        ipc.send(link, StartError(f"{who} did not load: {cause}"))
        threading.Event().wait()  # leaving now would fail the other ranks, and hide the cause
    if not index:
        definition, end_ids = ipc.receive(link)
        grammars = GrammarCompiler(definition, deployment.architecture.decoder.vocab_size, end_ids)
        del definition
    gc.freeze()  # or a collection would walk all of torch in the middle of a step
    ignore_sigterm()
    ipc.send(link, None)
    pulse = Heartbeat(link, deployment)
    while index:
        runner.launch(ipc.receive(peers[0]))

    profiler = Profiler(runner, deployment)

    def launch(plan: StepPlan) -> Collect:
        pulse.allow(plan)
        if involved := peers if plan.encode_until else peers[: deployment.mesh.text_tp_size - 1]:
            message = ipc.frame(plan)
            for peer in involved:
                peer.sendall(message)
        return profiler.launch(plan)

    engine = Engine(deployment.limits, launch, time.perf_counter)
    arrivals = InputQueue(
        link, engine.scheduler, grammars, lambda on: pulse.send(profiler.switch(on))
    )
    serve(arrivals, engine, runner.graph_stats, pulse)


def serve(arrivals: InputQueue, engine: Engine, graph_stats: GraphStats, pulse: Heartbeat) -> None:
    scheduler, pool = engine.scheduler, engine.scheduler.pool
    news: list[EngineOutput] = []
    reported_at = 0.0
    while True:
        arrivals.apply(wait=not scheduler.has_work)
        if scheduler.has_work and (scheduler.only_answers or not news):  # none waits on a prompt
            pulse.begin()
            news += engine.step()
            pulse.rest()
        can_wait = scheduler.only_answers and not any(n.is_first or n.finish_reason for n in news)
        running = len(scheduler.running)
        interval = REPORT_SECONDS * min(math.sqrt(running), MOST_STRETCH)
        if can_wait and time.monotonic() < reported_at + interval:
            continue
        waiting = len(scheduler.waiting) + len(scheduler.lacking_pixels) + len(scheduler.paused)
        totals = {**scheduler.totals, **graph_stats.seconds}
        pages = len(pool.holders), len(pool.free), len(pool.idle)
        stats = EngineStats(running, waiting, *pages, totals, graph_stats.buckets)
        pulse.send(EngineOutputs(news, stats, list(scheduler.lacking_pixels)))
        news, reported_at = [], time.monotonic()


if __name__ == "__main__":
    log_to_stderr()
    rank_index, own_end, meeting, *sockets = map(int, sys.argv[1:])
    front_end, *others = (socket.socket(fileno=number) for number in (own_end, *sockets))
    with contextlib.suppress(EOFError, ConnectionError):
        main(front_end, rank_index, f"/dev/fd/{meeting}", others)
