"""Sizes the KV cache to the device's memory, and refuses a set-up that does not fit."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from vlm_server.planning.memory import rank_memory
from vlm_server.planning.sizing import cache_groups
from vlm_server.settings import container, hardware
from vlm_server.types.errors import StartError

if TYPE_CHECKING:
    from vlm_server.planning.deployment import Deployment
    from vlm_server.settings.settings import Settings

RANK_BYTES = 128 << 20  # a lower bound on what Python and torch take in each rank
# On a CPU, the KV cache takes by default at most this fraction of the memory that is left after
# loading the model. Activations and requests need the rest.
CPU_KV_FRACTION = 0.5
NEURON_CORE_BYTES = 12 * 10**9  # for each physical core of a Trainium2 chip
RUNTIME_BYTES = 2 << 30  # an accelerator's context, collective buffers and compiled graphs
# The default of `gpu_memory_utilization`. It is lower on Trainium, whose compiled graphs allocate
# scratch memory that cannot be counted beforehand.
DEFAULT_UTILIZATION = {"cuda": 0.9, "neuron": 0.7}

log = logging.getLogger(__name__)


class InsufficientMemory(StartError):
    """The model and its KV cache do not fit in memory.

    `deployment` has the smallest KV cache that the settings allow, for the `plan` command to show.
    """

    def __init__(self, message: str, deployment: "Deployment") -> None:
        super().__init__(message)
        self.deployment = deployment

    def __reduce__(self) -> tuple[type[StartError], tuple[str]]:
        """Pickles this error as a plain StartError with the same message, without `deployment`."""
        return StartError, (str(self),)


def fit_to_memory(deployment: "Deployment", settings: "Settings") -> "Deployment":
    """Returns the deployment with a KV cache that fits. An explicit cache size is never changed."""
    if deployment.target.device == "cpu":
        return _fit_to_host(deployment, is_explicit=settings.kv_cache_memory_bytes is not None)
    if settings.kv_cache_memory_bytes is None:
        return _fit_to_accelerator(deployment, settings.gpu_memory_utilization)
    return deployment


def _fit_to_host(deployment: "Deployment", is_explicit: bool) -> "Deployment":
    """Shrinks a default-sized KV cache to fit the host's memory, or raises InsufficientMemory.

    Linux backs a KV page with memory only when it is first written. Without this check, too large
    a cache would start normally and run out of memory days later.
    """
    limits, world_size = deployment.limits, deployment.mesh.world_size
    ranks = [rank_memory(deployment, rank) for rank in range(world_size)]
    pages = unfitted_pages = _num_pages(deployment)
    page_bytes = sum(rank.kv_cache for rank in ranks) // pages
    memory, weights = container.memory_bytes(), sum(rank.weights for rank in ranks)
    spare = memory - weights - world_size * RANK_BYTES
    if not is_explicit:
        pages = min(pages, int(spare * CPU_KV_FRACTION / page_bytes))
        pages = max(pages, 1 + limits.pages_per_context)
    if (kv_bytes := pages * page_bytes) > spare:
        setting = "kv_cache_memory_bytes" if is_explicit else "max_model_len"
        raise InsufficientMemory(
            f"too little memory: there are {_gib(memory)}, and at least "
            f"{_gib(memory - spare + kv_bytes)} are needed, with {_gib(weights)} of "
            f"weights and {_gib(kv_bytes)} of KV cache (see {setting})",
            _with_pages(deployment, pages),
        )
    if pages < unfitted_pages:
        log.info("The KV cache is cut down to suit %s of memory", _gib(memory))
    return _with_pages(deployment, pages)


def _fit_to_accelerator(deployment: "Deployment", utilization: float | None) -> "Deployment":
    """Sizes the KV cache to the memory that the model leaves within `gpu_memory_utilization`.

    The cache gets no more than `max_num_seqs` sequences of `max_model_len` tokens can fill.
    """
    limits, target = deployment.limits, deployment.target
    if target.device == "neuron":
        sizes = [NEURON_CORE_BYTES * target.neuron_cores]
    else:
        sizes = [gpu.memory for gpu in hardware.gpus()[: deployment.mesh.world_size]]
    if not sizes:  # `plan --device cuda` on a machine without a GPU
        return deployment
    allowed = int(min(sizes) * (utilization or DEFAULT_UTILIZATION[target.device]))
    memory, context_pages = rank_memory(deployment, 0), limits.pages_per_context
    page_bytes = memory.kv_cache // _num_pages(deployment)
    fixed = memory.weights + memory.activations + RUNTIME_BYTES
    if (pages := (allowed - fixed) // page_bytes) <= context_pages:
        raise InsufficientMemory(
            f"a rank needs {fixed / 2**30:.1f} GiB, and {context_pages * page_bytes / 2**30:.1f} "
            f"more for a max_model_len of {limits.max_model_len}, but gpu_memory_utilization "
            f"allows {allowed / 2**30:.1f}; raise that or tensor_parallel_size, or lower "
            "max_model_len",
            _with_pages(deployment, 1 + context_pages),
        )
    return _with_pages(deployment, min(pages, 1 + limits.max_num_seqs * context_pages))


def _num_pages(deployment: "Deployment") -> int:
    """Returns the pages that the KV cache's tokens fill, plus the padding page."""
    return 1 + deployment.limits.kv_cache_tokens // deployment.limits.page_size


def _with_pages(deployment: "Deployment", num_pages: int) -> "Deployment":
    spec = deployment.architecture.decoder.spec(deployment.mesh.text_tp_size)
    limits = replace(deployment.limits, cache_groups=cache_groups(spec, num_pages))
    return replace(deployment, limits=limits)


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
