"""A model and the settings, resolved into the numbers that every process works from."""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from vlm_server.families import registry, sizing
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.settings.buckets import Buckets
from vlm_server.settings.limits import Limits
from vlm_server.settings.mesh import Mesh

if TYPE_CHECKING:  # a rank starts sooner without pydantic
    from vlm_server.settings.settings import Settings

log = logging.getLogger(__name__)


class Precision(NamedTuple):
    dtype: str
    reduce_dtype: str | None


@dataclass(frozen=True)
class Deployment:
    checkpoint: Checkpoint
    architecture: Architecture
    mesh: Mesh
    text: Precision
    vision: Precision
    quantization: str | None
    kv_dtype: str
    cpu_kernels: str
    limits: Limits
    buckets: Buckets

    @classmethod
    def resolve(cls, settings: "Settings", weights: bool = True) -> Self:
        """Without `weights`, only a model's config files are downloaded."""
        from vlm_server.settings.neuron import translate

        settings, unused = translate(settings)
        checkpoint = Checkpoint.find(settings.model, weights)
        model = registry.describe(checkpoint)
        mesh = sizing.mesh(settings, model)
        dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
        vision_dtype = dtype if settings.vision_dtype == "auto" else settings.vision_dtype
        kv_dtype = dtype if settings.kv_cache_dtype == "auto" else "float8_e4m3fn"
        limits = sizing.limits(settings, model, mesh, kv_dtype)

        options = settings.mm_processor_kwargs.model_dump(exclude_none=True)
        known = model.geometry.options if model.geometry else ()
        unused += [f"mm_processor_kwargs.{name}" for name in options if name not in known]
        if model.vision and model.geometry:
            patches = sizing.image_patches(settings, limits, model.vision.merge_size)
            options = {name: value for name, value in options.items() if name in known}
            model = replace(model, geometry=model.geometry.configured(options, patches))
        if unused := [*settings.without_effect(), *unused]:
            log.warning("No effect on this device and model: %s", ", ".join(unused))
        return cls(
            checkpoint,
            model,
            mesh,
            Precision(dtype, settings.reduce_dtype),
            Precision(vision_dtype, settings.vision_reduce_dtype),
            settings.quantization,
            kv_dtype,
            settings.cpu_kernels,
            limits,
            sizing.buckets(settings, model, limits),
        )
