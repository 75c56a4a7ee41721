"""A model and the settings, resolved into the numbers that both processes work from."""

import logging
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from vlm_server.encoders.geometry import Geometry
from vlm_server.families import registry
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.settings.buckets import MAX_VIEW_PATCHES, Buckets
from vlm_server.settings.limits import Limits
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.types.errors import StartError

if TYPE_CHECKING:  # the engine process starts sooner without pydantic
    from vlm_server.settings.settings import Settings

DEFAULT_CONTEXT = 32_768
DEFAULT_KV_BYTES = 4 << 30
BYTES_PER_VALUE = {"bfloat16": 2, "float32": 4}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    checkpoint: Checkpoint
    architecture: Architecture
    dtype: str
    cpu_kernels: str
    limits: Limits
    buckets: Buckets
    max_images: int

    @classmethod
    def resolve(cls, settings: "Settings") -> Self:
        checkpoint = Checkpoint.find(settings.model)
        architecture = registry.describe(checkpoint)
        dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
        limits = _limits(settings, architecture.decoder, dtype)
        geometry = _geometry(settings, architecture, limits.context)
        return cls(
            checkpoint,
            replace(architecture, geometry=geometry),
            dtype,
            settings.cpu_kernels,
            limits,
            Buckets.covering(limits, geometry.view_patches),
            settings.limit_mm_per_prompt.image,
        )


def _limits(settings: "Settings", decoder: DecoderConfig, dtype: str) -> Limits:
    context = settings.max_model_len or min(decoder.max_positions, DEFAULT_CONTEXT)
    if context > decoder.max_positions:
        raise StartError(f"max_model_len {context} is beyond the model's {decoder.max_positions}")
    page_bytes = settings.block_size * decoder.kv_values_per_token * BYTES_PER_VALUE[dtype]
    context_pages = math.ceil(context / settings.block_size)
    if settings.kv_cache_memory_bytes is None:
        pages = min(DEFAULT_KV_BYTES // page_bytes, settings.max_num_seqs * context_pages)
    elif (pages := settings.kv_cache_memory_bytes // page_bytes) < context_pages:
        raise StartError(
            f"kv_cache_memory_bytes is {settings.kv_cache_memory_bytes}, but a max_model_len "
            f"of {context} needs {context_pages * page_bytes}"
        )
    whole_prompt = 0 if settings.enable_chunked_prefill else context
    return Limits(
        context=context,
        sequences=settings.max_num_seqs,
        step_tokens=max(settings.max_num_batched_tokens, whole_prompt),
        page_size=settings.block_size,
        pages=1 + max(pages, context_pages),
        prefix_caching=settings.enable_prefix_caching,
        chunked_prefill=settings.enable_chunked_prefill,
    )


def _geometry(settings: "Settings", architecture: Architecture, context: int) -> Geometry:
    geometry = architecture.geometry
    options = settings.mm_processor_kwargs.model_dump(exclude_none=True)
    for name in sorted(options.keys() - geometry.options):
        log.warning("mm_processor_kwargs: %s has no meaning for this model", name)
        del options[name]
    half_context = context // 2 * architecture.vision.merge_size**2
    return geometry.configured(options, min(MAX_VIEW_PATCHES, half_context))
