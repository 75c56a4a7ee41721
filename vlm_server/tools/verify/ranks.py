"""Runs `verify`'s probe in one process for each rank, launched as for serving."""

import contextlib

from vlm_server.engine import ipc
from vlm_server.engine.launcher import RankContext, RankLauncher, run_rank
from vlm_server.planning.deployment import Deployment
from vlm_server.tools.verify.trace import ForcedAnswer, ProbeResult
from vlm_server.types.errors import EngineError


def probe_on_ranks(deployment: Deployment, forced_answers: list[ForcedAnswer]) -> ProbeResult:
    """Returns rank 0's result. Raises EngineError if any rank fails first."""
    with contextlib.closing(RankLauncher(deployment, __name__)) as ranks:
        with contextlib.suppress(ConnectionError):  # `messages` then says how the rank ended
            for link in ranks.links:
                ipc.send(link, forced_answers)
        result: ProbeResult = next(ranks.messages())[1]
    return result


def main(context: RankContext) -> None:
    forced_answers = ipc.receive(context.link)
    try:
        from vlm_server.tools.verify.probe import probe  # imports torch

        result = probe(context.deployment, context.rank, context.rendezvous_file, forced_answers)
    except Exception as error:  # any failure goes into the report
        raise EngineError(f"rank {context.rank} failed: {type(error).__name__}: {error}") from None
    if context.rank == 0:
        context.send(result)


if __name__ == "__main__":
    run_rank(main)
