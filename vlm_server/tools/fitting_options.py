"""Finds changes to the settings with which a model that does not fit in memory would fit."""

import itertools
import logging
from operator import le
from typing import Any

from vlm_server.planning.deployment import Deployment
from vlm_server.planning.memory import rank_memory
from vlm_server.planning.memory_fit import RANK_BYTES
from vlm_server.settings import container
from vlm_server.settings.hardware import GpuInfo
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

Changes = dict[str, Any]  # new values of settings; None leaves a setting out
MAX_OPTIONS = 6
MAX_TP_SIZES = 3
CONTEXTS = 32_768, 16_384, 8192, 4096, 2048


def fitting_options(
    settings: Settings, deployment: Deployment, gpu: GpuInfo | None
) -> list[Changes]:
    """Returns sets of changes that fit, those with the fewest settings first.

    A set is left out if it makes all the changes of another one, and more or larger ones.
    """
    settings = settings.model_copy(update={"model": str(deployment.checkpoint.folder)})
    smaller = _smaller_values(settings, deployment)
    # For each setting, a choice has 0 to keep its value, or n to take its nth smaller one.
    choices = itertools.product(*(range(len(values) + 1) for values in smaller.values()))
    found: dict[tuple[int, ...], Changes] = {}
    for choice in sorted(choices, key=lambda choice: (sum(map(bool, choice)), choice))[1:]:
        if len(found) == MAX_OPTIONS or any(all(map(le, other, choice)) for other in found):
            continue
        changes = {name: smaller[name][n - 1] for name, n in zip(smaller, choice, strict=True) if n}
        if _fits(settings.model_copy(update=changes), gpu):
            found[choice] = changes
    return list(found.values())


def _smaller_values(settings: Settings, deployment: Deployment) -> dict[str, list[Any]]:
    """Lists each setting's values that take less memory than the present one, the largest first."""
    device, values = deployment.target.device, dict[str, list[Any]]()
    if device != "neuron":
        narrower = {None: ["int8", "int4"], "int8": ["int4"]}
        values["quantization"] = narrower.get(deployment.quantization, [])
    if device != "cpu":
        sizes = deployment.architecture.text_tp_sizes
        larger = [size for size in sizes if size > deployment.mesh.text_tp_size]
        values["tensor_parallel_size"] = larger[:MAX_TP_SIZES]
    if settings.kv_cache_memory_bytes:
        values["kv_cache_memory_bytes"] = [None]
    if device != "neuron" and settings.kv_cache_dtype == "auto":
        values["kv_cache_dtype"] = ["fp8"]
    values["max_model_len"] = [size for size in CONTEXTS if size < deployment.limits.max_model_len]
    return values


def _fits(settings: Settings, gpu: GpuInfo | None) -> bool:
    """Says whether `serve` would start, and on a CPU also have memory for its activations."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the user has seen these warnings once already
    try:
        deployment = Deployment.resolve(settings, weights=False, gpu=gpu)
    except StartError:
        return False
    finally:
        logging.disable(disabled)
    ranks = range(deployment.mesh.world_size)
    needed = sum(RANK_BYTES + sum(rank_memory(deployment, rank)) for rank in ranks)
    return deployment.target.device != "cpu" or needed <= container.memory_bytes()
