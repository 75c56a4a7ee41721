"""The main loop of a rank's process. Rank 0 also schedules, and sends the others each step plan."""

import gc
import math
import time
from collections.abc import Callable

from vlm_server.engine import ipc
from vlm_server.engine.child import ignore_sigterm
from vlm_server.engine.core import Engine
from vlm_server.engine.heap import paused_collection
from vlm_server.engine.input_queue import InputQueue
from vlm_server.engine.launcher import RankContext, run_rank
from vlm_server.engine.masks import GrammarCompiler
from vlm_server.engine.watchdog import Heartbeat
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.settings.logs import log_to_stderr
from vlm_server.types.errors import StartError
from vlm_server.types.request import EngineOutput
from vlm_server.types.stats import EngineOutputs, EngineStats
from vlm_server.types.step import Collect, StepPlan

# The minimum interval between reports to the front end while all sequences are decoding. A report
# after every short step would add a tenth to its time, and no screen shows tokens that fast.
REPORT_SECONDS = 0.02
# The interval is multiplied by the square root of the batch size, up to this factor, because each
# report makes the front end write to every stream.
MAX_REPORT_FACTOR = 3


def main(context: RankContext) -> None:
    with paused_collection():
        import torch

    with torch.inference_mode():
        load_and_serve(context)


def load_and_serve(context: RankContext) -> None:
    """Loads the model, sends the front end None to say so, and then runs steps for ever."""
    deployment, rank, link, send, peers, rendezvous_file = context
    try:
        from vlm_server.runner.loading import load
        from vlm_server.runner.profiler import Profiler

        runner = load(deployment, rank, rendezvous_file)
    except Exception as error:  # the front end reports any failure to load
        who = f"rank {rank}" if peers else "the model"
        cause = " ".join(str(error).split()) or type(error).__name__
        raise StartError(f"{who} did not load: {cause}") from None
    if rank == 0:
        definition, end_ids = ipc.receive(link)
        grammars = GrammarCompiler(definition, deployment.architecture.decoder.vocab_size, end_ids)
    gc.freeze()  # keeps garbage collections from walking all of torch's objects during a step
    ignore_sigterm()
    send(None)
    heartbeat = Heartbeat(send, deployment)
    while rank > 0:
        runner.launch(ipc.receive(peers[0]))

    profiler = Profiler(runner, deployment)

    def launch(plan: StepPlan) -> Collect:
        heartbeat.extend_deadline(plan)
        if involved := peers if plan.encode_until else peers[: deployment.mesh.text_tp_size - 1]:
            message = ipc.frame(plan)
            for peer in involved:
                peer.sendall(message)
        return profiler.launch(plan)

    engine = Engine(deployment.limits, launch, time.perf_counter)
    inputs = InputQueue(link, engine.scheduler, grammars, lambda on: send(profiler.switch(on)))
    serve(inputs, send, engine, runner.graph_stats, heartbeat)


def serve(
    inputs: InputQueue,
    send: Callable[[EngineOutputs], None],
    engine: Engine,
    graph_stats: GraphStats,
    heartbeat: Heartbeat,
) -> None:
    """Rank 0's loop: applies new messages, runs a step, and reports to the front end."""
    scheduler = engine.scheduler
    outputs: list[EngineOutput] = []
    reported_at = 0.0
    while True:
        inputs.apply(wait=not scheduler.has_work)
        # Unsent outputs are reported before a step with a prefill, which may be long.
        if scheduler.has_work and (scheduler.is_decode_only or not outputs):
            heartbeat.begin_step()
            outputs += engine.step()
            heartbeat.end_step()
        can_wait = scheduler.is_decode_only and not any(
            output.is_first or output.finish_reason for output in outputs
        )
        running = len(scheduler.running)
        interval = REPORT_SECONDS * min(math.sqrt(running), MAX_REPORT_FACTOR)
        if can_wait and time.monotonic() < reported_at + interval:
            continue
        waiting = len(scheduler.waiting) + len(scheduler.awaiting_patches) + len(scheduler.paused)
        totals = {**scheduler.totals, **graph_stats.seconds}
        pools = scheduler.kv_cache.pool_stats()
        stats = EngineStats(running, waiting, pools, totals, graph_stats.buckets)
        send(EngineOutputs(outputs, stats, list(scheduler.awaiting_patches)))
        outputs, reported_at = [], time.monotonic()


if __name__ == "__main__":
    log_to_stderr()
    run_rank(main)
