"""Finds the longest context that fits in memory, where `max_model_len` leaves it open."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING

from vlm_server.planning.memory import rank_memory
from vlm_server.planning.memory_fit import CPU_KV_FRACTION, RANK_BYTES, InsufficientMemory
from vlm_server.settings import container
from vlm_server.types.errors import StartError

if TYPE_CHECKING:
    from vlm_server.planning.deployment import Deployment
    from vlm_server.settings.settings import Settings

STEP_TOKENS = 1024

log = logging.getLogger(__name__)


def with_fitting_context(
    settings: "Settings", max_positions: int, deploy: Callable[[int | None], "Deployment"]
) -> "Deployment":
    """Calls `deploy` with the settings' context. On a GPU the default one shrinks to fit."""
    if settings.max_model_len == "auto":
        length = _longest_context(max_positions, deploy)
        log.info("max_model_len is %d; the model allows %d", length, max_positions)
        return deploy(length)
    try:
        return deploy(settings.max_model_len)
    except InsufficientMemory as refusal:
        is_given = settings.max_model_len or settings.kv_cache_memory_bytes
        if is_given or refusal.deployment.target.device != "cuda":
            raise
        default = refusal.deployment.limits.max_model_len
        try:
            deployment = deploy(_longest_context(default, deploy))
        except StartError:
            raise refusal from None
    log.warning(
        "max_model_len is lowered from %d to %d, to fit the GPU's memory. For a longer context, "
        "use --kv-cache-dtype fp8, quantized weights or more GPUs",
        default,
        deployment.limits.max_model_len,
    )
    return deployment


def _longest_context(limit: int, deploy: Callable[[int], "Deployment"]) -> int:
    """Returns `limit`, or else the largest multiple of STEP_TOKENS that `deploy` can size.

    If none fits, it returns the smallest, whose refusal then says why.
    """

    def is_too_long(length: int) -> bool:
        try:
            return not _fits_host_memory(deploy(length))
        except StartError:
            return True

    lengths = [*range(STEP_TOKENS, limit, STEP_TOKENS), limit]
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # each trial would log the same warnings
    try:
        # Settings such as large buckets rule out short contexts, so the search starts at the top.
        fitting = len(lengths)
        while fitting and is_too_long(lengths[fitting - 1]):
            fitting //= 2
        end = min(2 * fitting + 1, len(lengths))
        return lengths[max(0, bisect_left(lengths, True, fitting, end, key=is_too_long) - 1)]
    finally:
        logging.disable(disabled)


def _fits_host_memory(deployment: "Deployment") -> bool:
    """Says whether one full context fits the KV cache's part of a CPU's memory."""
    if deployment.target.device != "cpu":
        return True
    ranks = [rank_memory(deployment, rank) for rank in range(deployment.mesh.world_size)]
    spare = container.memory_bytes() - sum(RANK_BYTES + rank.weights for rank in ranks)
    activations = sum(rank.activations for rank in ranks)
    pools = deployment.pools
    context_bytes = deployment.mesh.text_tp_size * pools.total_bytes(pools.within(0))
    return context_bytes <= min(spare * CPU_KV_FRACTION, spare - activations)
