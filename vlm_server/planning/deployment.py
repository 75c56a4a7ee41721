"""A model and the settings, resolved into the numbers that every process works from."""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from vlm_server.encoders.config import VisionConfig
from vlm_server.encoders.geometry import Geometry
from vlm_server.families import registry
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.planning import memory, sizing
from vlm_server.settings import hardware
from vlm_server.settings.buckets import Buckets
from vlm_server.settings.limits import Limits
from vlm_server.settings.mesh import Mesh
from vlm_server.settings.profiling import ProfilerConfig
from vlm_server.settings.target import Target, TowerSetup
from vlm_server.types.errors import StartError

if TYPE_CHECKING:  # a rank starts sooner without pydantic
    from vlm_server.settings.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    checkpoint: Checkpoint
    architecture: Architecture
    target: Target
    mesh: Mesh
    text: TowerSetup
    vision: TowerSetup
    quantization: str | None
    kv_dtype: str
    limits: Limits
    buckets: Buckets
    profiling: ProfilerConfig

    @classmethod
    def resolve(cls, settings: "Settings", weights: bool = True) -> Self:
        """Without `weights`, only config files are downloaded, and the device need not be here."""
        from vlm_server.settings import devices
        from vlm_server.settings.neuron import translate
        from vlm_server.settings.profiler_keys import read_profiling

        device = devices.choose_device(settings)
        settings, unused = translate(settings)
        profiling, idle_keys = read_profiling(settings)
        settings, unused = devices.for_device(settings, device, unused + idle_keys)
        if weights:
            hardware.require(device, sizing.world_size(settings))
        checkpoint = Checkpoint.find(settings.model, weights)
        model = registry.describe(checkpoint)
        mesh = sizing.mesh(settings, model, device)
        text, vision = devices.towers(settings)
        kv_dtype = text.dtype if settings.kv_cache_dtype == "auto" else "float8_e4m3fn"
        limits = sizing.limits(settings, model, mesh, kv_dtype, device)

        options = settings.mm_processor_kwargs.model_dump(exclude_none=True)
        known = model.geometry.options if model.geometry else ()
        unused += [f"mm_processor_kwargs.{name}" for name in options if name not in known]
        if model.vision and model.geometry:
            options = {name: value for name, value in options.items() if name in known}
            geometry = _configured(model.geometry, options, settings, limits, model.vision)
            model = replace(model, geometry=geometry)
        if unused:
            log.warning("No effect on this device and model: %s", ", ".join(unused))
        deployment = cls(
            checkpoint,
            model,
            devices.target(settings, device),
            mesh,
            text,
            vision,
            settings.quantization,
            kv_dtype,
            limits,
            sizing.buckets(settings, model, limits, device),
            profiling,
        )
        if settings.kv_cache_memory_bytes is None:
            pages = memory.pages_that_fit(deployment, settings.gpu_memory_utilization)
            deployment = replace(deployment, limits=replace(limits, num_pages=pages))
        return deployment

    @property
    def towers(self) -> tuple[TowerSetup, TowerSetup]:
        return self.text, self.vision

    def graph_count(self, padded: bool) -> int:
        """On a rank that holds both towers. A vision bucket has a graph for each stage."""
        vision = self.architecture.vision
        further_stages = 1 + len(vision.mergers[:2]) if vision else 0
        listed = sum(map(len, self.buckets.graphs(padded).values()))
        return listed + len(self.buckets.vision) * further_stages


def _configured(
    geometry: Geometry,
    options: dict[str, Any],
    settings: "Settings",
    limits: Limits,
    vision: VisionConfig,
) -> Geometry:
    try:
        asked = geometry.requested_patches(options)
        patches = sizing.image_patches(settings, limits, vision.merge_size, asked)
        geometry = geometry.with_server_options(options, patches)
    except ValueError as error:
        raise StartError(f"mm_processor_kwargs: {error}") from None
    if asked > patches:
        log.warning(
            "The checkpoint's max_pixels is lowered to %d by --max-image-patches, "
            "--vision-buckets or --max-model-len",
            patches * vision.patch_size**2,
        )
    return geometry
