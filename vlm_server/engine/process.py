"""A rank's own process. Rank 0 also schedules, and sends each step's plan to the others."""

import contextlib
import gc
import logging
import os
import select
import socket
import sys
import threading
import time
from functools import partial

import torch

from vlm_server.engine import wire
from vlm_server.engine.arrivals import Arrivals
from vlm_server.engine.core import Engine
from vlm_server.engine.guide import Grammars
from vlm_server.families.deployment import Deployment
from vlm_server.kernels.choice import choose_backend
from vlm_server.runner.rank import Rank
from vlm_server.runner.runner import Runner
from vlm_server.runner.tally import Tally
from vlm_server.settings.logs import log_to_stderr
from vlm_server.types.errors import StartError
from vlm_server.types.request import Progress, Sampled
from vlm_server.types.stats import Report, Stats
from vlm_server.types.step import StepPlan

# Waking the front end costs a quick step a tenth of its time, and no screen shows tokens faster.
REPORT_SECONDS = 0.02

log = logging.getLogger("vlm_server.engine")


def main(link: socket.socket, index: int, meeting_file: str, peers: list[socket.socket]) -> None:
    """`link` leads to the front end. `peers` lead from rank 0 to each other rank, and back."""
    threading.Thread(target=exit_with_front_end, args=[link], daemon=True).start()
    deployment: Deployment = wire.receive(link)
    try:
        runner = load(deployment, index, meeting_file)
    except Exception as error:  # whatever it is, the front end reports it
        who = f"rank {index}" if peers else "the model"
        link.sendall(wire.frame(StartError(f"{who} did not load: {error}")))
        threading.Event().wait()  # leaving now would fail the other ranks, and hide the cause
    if not index:
        describe(deployment, runner)
        definition, end_ids = wire.receive(link)
        grammars = Grammars(definition, deployment.architecture.decoder.vocab_size, end_ids)
        del definition
    gc.freeze()  # or a collection would walk all of torch in the middle of a step
    link.sendall(wire.frame(None))
    while index:
        runner.run(wire.receive(peers[0]))

    def run_everywhere(plan: StepPlan) -> list[list[Sampled]]:
        if involved := peers if plan.encode_until else peers[: deployment.mesh.text - 1]:
            message = wire.frame(plan)
            for peer in involved:
                peer.sendall(message)
        return runner.run(plan)

    serve(
        link, Engine(deployment.limits, run_everywhere, time.perf_counter), runner.tally, grammars
    )


def load(deployment: Deployment, index: int, meeting_file: str) -> Runner:
    torch.set_num_threads(max(1, torch.get_num_threads() // deployment.mesh.world))
    rank = Rank(deployment.mesh, index, meeting_file)
    runner = Runner(deployment, rank, partial(choose_backend, cpu_kernels=deployment.cpu_kernels))
    if all(backend.has_own_threads for backend in runner.backends):
        torch.set_num_threads(1)  # torch's idle threads would spin on the kernels' cores
    return runner


def describe(deployment: Deployment, runner: Runner) -> None:
    mesh, limits, (text, vision) = deployment.mesh, deployment.limits, runner.backends
    log.info("Decoder: degree %d, %s, on %s", mesh.text, deployment.text.dtype, text.name)
    if deployment.architecture.vision:
        facts = mesh.encoders, mesh.vision, deployment.vision.dtype, vision.name
        log.info("Vision encoders: %d of degree %d, %s, on %s", *facts)
    for kind, shapes in deployment.buckets.graphs(text.pads_context).items():
        if shapes:
            log.info("%s: %s", kind, " ".join(shapes))
    log.info("KV cache: %d pages of %d tokens", limits.pages - 1, limits.page_size)


def serve(link: socket.socket, engine: Engine, tally: Tally, grammars: Grammars) -> None:
    scheduler = engine.scheduler
    arrivals = Arrivals(link, scheduler, grammars)
    news: list[Progress] = []
    reported_at = 0.0
    while True:
        arrivals.apply(wait=not scheduler.has_work)
        if scheduler.has_work and (scheduler.only_answers or not news):  # none waits on a prompt
            news += engine.step()
        can_wait = scheduler.only_answers and not any(n.is_first or n.finish_reason for n in news)
        if can_wait and time.monotonic() < reported_at + REPORT_SECONDS:
            continue
        running = len(scheduler.running)
        waiting = len(scheduler.waiting) + len(scheduler.lacking_pixels)
        totals = {**scheduler.totals, **tally.seconds}
        stats = Stats(running, waiting, len(scheduler.pool.holders), totals, tally.buckets)
        link.sendall(wire.frame(Report(news, stats, list(scheduler.lacking_pixels))))
        news, reported_at = [], time.monotonic()


def exit_with_front_end(link: socket.socket) -> None:
    """Also in the middle of loading, or of waiting for another rank."""
    hang_up = select.poll()
    hang_up.register(link, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    log_to_stderr()
    rank_index, meeting, *sockets = map(int, sys.argv[1:])
    front_end, *others = (socket.socket(fileno=number) for number in sockets)
    with contextlib.suppress(EOFError, ConnectionError), torch.inference_mode():
        main(front_end, rank_index, f"/dev/fd/{meeting}", others)
