"""Fits a model on the CPU into the memory that there is, or says why it cannot."""

import logging
from dataclasses import replace

from vlm_server.planning.deployment import Deployment
from vlm_server.planning.memory import rank_memory
from vlm_server.settings import container
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

RANK_BYTES = 128 << 20  # less than Python and torch take by themselves
KV_SHARE = 0.5  # of what the weights leave; activations and requests need the rest

log = logging.getLogger(__name__)


def fitted_to_memory(deployment: Deployment, settings: Settings) -> Deployment:
    """KV pages are committed as they fill, so a pool that is too large would fail days later."""
    if deployment.target.device != "cpu":
        return deployment
    limits, mesh, memory = deployment.limits, deployment.mesh, container.memory_bytes()
    ranks = [rank_memory(deployment, rank) for rank in range(mesh.world_size)]
    page_bytes = sum(rank.kv_cache for rank in ranks) // limits.num_pages
    weights = sum(rank.weights for rank in ranks)
    spare, pages = memory - weights - mesh.world_size * RANK_BYTES, limits.num_pages
    if settings.kv_cache_memory_bytes is None:
        pages = max(1 + limits.pages_per_context, min(pages, int(spare * KV_SHARE / page_bytes)))
    if pages * page_bytes > spare:
        setting = "kv_cache_memory_bytes" if settings.kv_cache_memory_bytes else "max_model_len"
        raise StartError(
            f"too little memory: there are {_gib(memory)}, and at least "
            f"{_gib(memory - spare + pages * page_bytes)} are needed, with {_gib(weights)} of "
            f"weights and {_gib(pages * page_bytes)} of KV cache (see {setting})"
        )
    if pages < limits.num_pages:
        log.info("The KV cache is cut down to suit %s of memory", _gib(memory))
    return replace(deployment, limits=replace(limits, num_pages=pages))


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
