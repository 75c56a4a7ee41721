"""Reports what serving a model would take, using the same calculations as `serve`."""

from itertools import starmap
from typing import Any

from vlm_server.kernels.choice import choose_backend
from vlm_server.kernels.specs import CacheSpec
from vlm_server.planning.deployment import Deployment
from vlm_server.planning.memory import rank_memory
from vlm_server.planning.memory_fit import InsufficientMemory
from vlm_server.planning.nki import kernel_choices
from vlm_server.settings import hardware
from vlm_server.settings.hardware import GpuInfo
from vlm_server.settings.limits import Limits
from vlm_server.settings.settings import Settings
from vlm_server.tools.accounting import layout_cost
from vlm_server.tools.fitting_options import fitting_options
from vlm_server.tools.gpu_cards import DEFAULT_CARD, card
from vlm_server.types.errors import StartError

Json = dict[str, Any]


def make_plan(
    settings: Settings, image_sizes: list[tuple[int, int]], gpu: GpuInfo | None = None
) -> Json:
    """Returns the plan. If the model does not fit, "refusal" holds the message of `serve`.

    `gpu` stands for each rank's GPU. The default is this machine's, or else DEFAULT_CARD.
    """
    if gpu and settings.device not in ("auto", "cuda"):
        raise StartError(f"--gpu is for CUDA, but the device is {settings.device}")
    if gpu:
        settings = settings.model_copy(update={"device": "cuda"})
    elif not hardware.gpus():
        gpu = card(DEFAULT_CARD)
    try:
        deployment, refusal = Deployment.resolve(settings, weights=False, gpu=gpu), None
    except InsufficientMemory as error:
        deployment, refusal = error.deployment, str(error)
    mesh, limits, model = deployment.mesh, deployment.limits, deployment.architecture
    back_end, padded = _back_end(deployment)
    towers = {"text": _tower(mesh.text_tp_size, deployment.text.dtype, model.text_tp_sizes)}
    if model.vision:
        towers["vision"] = _tower(
            mesh.vision_tp_size, deployment.vision.dtype, model.vision.tp_sizes
        )
    on_trainium, host_table = deployment.target.device == "neuron", model.decoder.spec().host_table
    return {
        "model": settings.model,
        "back_end": back_end,
        "gpu": _gpu(deployment, gpu),
        "checkpoint_format": model.quantization and model.quantization.config.method,
        "quantization": deployment.quantization,
        "world_size": mesh.world_size,
        "towers": towers,
        "ranks": [_rank(deployment, rank) for rank in range(mesh.world_size)],
        "capacity": _capacity(limits),
        "caches": _caches(deployment),
        "host_table": host_table and {"rows": host_table.num_rows, "width": host_table.width},
        "graphs": deployment.graphs(padded),
        "graph_count": deployment.graph_count(padded),
        "kernels": [choice._asdict() for choice in kernel_choices(deployment) if on_trainium],
        "images": [_image(deployment, size) for size in image_sizes],
        "refusal": refusal,
        "would_fit_with": fitting_options(settings, deployment, gpu) if refusal else [],
    }


def _back_end(deployment: Deployment) -> tuple[str, bool]:
    """Returns the back end's name, and whether it pads the context to a bucket.

    The CUDA and Trainium values are written out here, so that `plan` runs without their packages.
    """
    target = deployment.target
    if target.device != "cpu":
        return ("Trainium", True) if target.device == "neuron" else ("CUDA", False)
    try:
        backend = choose_backend(deployment.text.dtype, target.cpu_kernels, threads=1)
    except ValueError as error:
        raise StartError(str(error)) from None
    return backend.name, backend.pads_context


def _gpu(deployment: Deployment, assumed: GpuInfo | None) -> Json | None:
    if deployment.target.device != "cuda":
        return None
    gpu = assumed or min(hardware.gpus()[: deployment.mesh.world_size])
    return {"name": gpu.name, "bytes": gpu.memory, "is_assumed": assumed is not None}


def _capacity(limits: Limits) -> Json:
    def full_length_requests(cache: CacheSpec, num_pages: int) -> int:
        """Counts the requests that fit in a pool while the last prefills and the others decode."""
        others = num_pages - 1 - limits.pages_per_sequence(cache)
        return 1 + others // limits.pages_per_sequence(cache, 1)

    slots = max(0, limits.num_state_slots - 1)
    return {
        "kv_tokens": limits.kv_cache_tokens,
        "max_model_len": limits.max_model_len,
        "full_length_requests": min(starmap(full_length_requests, limits.cache_groups)),
        "max_num_seqs": min(limits.max_num_seqs, slots or limits.max_num_seqs),
        "state_slots": slots,
        "snapshots": max(0, slots - limits.max_num_seqs) if limits.prefix_caching else 0,
    }


def _caches(deployment: Deployment) -> list[Json]:
    """Describes one rank's pools. A recurrent group's pages are its slots."""
    limits, pools = deployment.limits, deployment.pools
    return [
        {
            "kind": cache.name,
            "layers": pools.num_layers[cache],
            "pages": num_pages - 1,
            "pages_per_request": limits.pages_per_sequence(cache, 1),
            "page_bytes": pools.page_bytes[cache],
            "bytes": num_pages * pools.page_bytes[cache],
        }
        for cache, num_pages in limits.cache_groups
    ]


def _tower(tp_size: int, dtype: str, valid_tp_sizes: list[int]) -> Json:
    return {"degree": tp_size, "dtype": dtype, "valid_degrees": valid_tp_sizes}


def _rank(deployment: Deployment, rank: int) -> Json:
    mesh, memory = deployment.mesh, rank_memory(deployment, rank)
    encoder = mesh.encoder_of(rank) if deployment.architecture.vision else None
    return {
        "rank": rank,
        "text_shard": rank if mesh.has_decoder(rank) else None,
        "encoder": encoder,
        "vision_shard": None if encoder is None else rank % mesh.vision_tp_size,
        "bytes": memory._asdict() | {"total": sum(memory)},
    }


def _image(deployment: Deployment, size: tuple[int, int]) -> Json:
    if (geometry := deployment.architecture.geometry) is None:
        raise StartError("this is a text model, and takes no images")
    try:
        layout = geometry.layout(*size)
    except ValueError as error:
        raise StartError(f"an image is refused: {error}") from None
    return {"size": size} | layout_cost(deployment, layout)
