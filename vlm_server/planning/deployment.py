"""Resolves the settings and a model into the `Deployment` that every process works from."""

import logging
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

from vlm_server.encoders.config import VisionConfig
from vlm_server.encoders.geometry import Geometry
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.opening import open_model
from vlm_server.kernels.specs import ModelSpec, WeightFormat
from vlm_server.planning import sizing
from vlm_server.planning.auto_context import with_fitting_context
from vlm_server.planning.memory_fit import fit_to_memory
from vlm_server.planning.pools import Pools
from vlm_server.settings import hardware
from vlm_server.settings.buckets import Buckets, smallest_bucket
from vlm_server.settings.limits import Limits
from vlm_server.settings.mesh import Mesh
from vlm_server.settings.profiling import ProfilerConfig
from vlm_server.settings.target import Device, Target, TowerSetup
from vlm_server.types.errors import StartError

if TYPE_CHECKING:  # a rank starts faster if it does not import pydantic
    from vlm_server.settings.settings import Settings

TEXT_FORMATS: dict[str | None, WeightFormat] = {
    None: "w16a16",
    "int8": "w8a8_grouped",
    "int4": "w4a8",
}
SMALL_TOP_K = 64  # Qwen recommends 20, and Gemma 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    """A model, its device and ranks, and all sizes that follow. It is pickled for each rank."""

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
    def resolve(
        cls, settings: "Settings", weights: bool = True, gpu: hardware.GpuInfo | None = None
    ) -> "Deployment":
        """Checks the settings against the model and the machine, for both `serve` and `plan`.

        Without `weights`, only config files are downloaded, and the device need not be present.
        `gpu` then stands for each rank's GPU.
        Raises InsufficientMemory if the model does not fit, and StartError for other problems.
        """
        from vlm_server.settings import devices
        from vlm_server.settings.neuron import translate
        from vlm_server.settings.profiler_keys import read_profiling

        device = devices.choose_device(settings)
        settings, unused = translate(settings)
        if method := settings.checkpoint_method:
            settings = settings.model_copy(update={"quantization": None})
        profiling, unused_keys = read_profiling(settings)
        settings, unused = devices.for_device(settings, device, unused + unused_keys)
        if weights:
            hardware.require(device, sizing.world_size(settings))
        checkpoint, model = open_model(settings, weights)
        if method and not model.quantization:
            raise StartError(
                f"quantization is {method}, but the checkpoint is not quantized: leave it out, or "
                "on a CPU or GPU use int8 or int4"
            )
        if speculation := settings.speculative_config:
            unused += [f"speculative_config.{key}" for key in speculation.unused_keys]
        known = model.geometry.options if model.geometry else ()
        options = settings.mm_processor_kwargs.model_dump(exclude_none=True)
        if unused := unused + [f"mm_processor_kwargs.{key}" for key in options if key not in known]:
            log.warning("No effect on this device and model: %s", ", ".join(unused))

        def with_context(length: int | None) -> "Deployment":
            chosen = settings.model_copy(update={"max_model_len": length})
            return cls._sized(chosen, checkpoint, model, device, profiling, gpu)

        return with_fitting_context(settings, model.decoder.max_positions, with_context)

    @classmethod
    def _sized(
        cls,
        settings: "Settings",
        checkpoint: Checkpoint,
        model: Architecture,
        device: Device,
        profiling: ProfilerConfig,
        gpu: hardware.GpuInfo | None,
    ) -> "Deployment":
        from vlm_server.settings import devices

        mesh = sizing.mesh(settings, model, device)
        text, vision = devices.towers(settings)
        kv_dtype = text.dtype if settings.kv_cache_dtype == "auto" else "float8_e4m3fn"
        limits = sizing.limits(settings, model, mesh, device)

        if model.vision and model.geometry:
            options = settings.mm_processor_kwargs.model_dump(
                include={*model.geometry.options}, exclude_none=True
            )
            geometry = _apply_processor_options(
                model.geometry, options, settings, limits, model.vision
            )
            if limits.bidirectional_spans:
                tokens = geometry.view_patch_range[1] // model.vision.merge_size**2
                limits = sizing.fit_step_to_span(settings, limits, tokens)
            model = replace(model, geometry=geometry)
        pools = Pools(model.layers_spec(mesh.text_tp_size), limits, kv_dtype)
        given_bytes = settings.kv_cache_memory_bytes
        groups = pools.explicit(given_bytes) if given_bytes else pools.default(mesh.text_tp_size)
        limits = replace(limits, cache_groups=groups)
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
        deployment = fit_to_memory(deployment, settings, gpu)
        if device != "cpu" or given_bytes:
            return deployment
        retention = pools.initial_retention(deployment.limits.cache_groups, mesh.text_tp_size)
        return replace(deployment, limits=replace(deployment.limits, initial_retention=retention))

    @property
    def towers(self) -> tuple[TowerSetup, TowerSetup]:
        return self.text, self.vision

    @property
    def decoder_spec(self) -> ModelSpec:
        """The description of one rank's part of the decoder, followed by any draft head's."""
        model, tp_size = self.architecture, self.mesh.text_tp_size
        if not model.draft:
            return self.text_spec(tp_size)
        head = model.draft.spec(tp_size, self.text_weight_format)
        if model.quantization and model.draft == model.mtp_head:
            head = model.quantization.in_decoder(head, model.draft.layer)
        return self.text_spec(tp_size).followed_by(head)

    @property
    def draft_sizes(self) -> tuple[int, ...]:
        """The buckets of a draft head's graphs, which have one row for each sequence."""
        largest = smallest_bucket(self.buckets.decode, self.limits.max_num_seqs)
        return tuple(size for size in self.buckets.decode if size <= largest)

    def text_spec(self, tp_size: int) -> ModelSpec:
        """Describes a rank's part of the decoder, in the formats that it is served in."""
        decoder, stored = self.architecture.decoder, self.architecture.quantization
        spec = decoder.spec(tp_size, self.text_weight_format)
        return stored.in_decoder(spec, decoder) if stored else spec

    def vision_spec(self, tp_size: int) -> ModelSpec:
        """Describes a rank's part of the vision encoder. It is empty for a text model."""
        vision, stored = self.architecture.vision, self.architecture.quantization
        spec = vision.spec(tp_size, self.vision_weight_format) if vision else ModelSpec((), ())
        return stored.in_vision(spec) if stored else spec

    @property
    def pools(self) -> Pools:
        return Pools(self.decoder_spec, self.limits, self.kv_dtype)

    @property
    def text_weight_format(self) -> WeightFormat:
        return TEXT_FORMATS[self.quantization]

    @property
    def vision_weight_format(self) -> WeightFormat:
        return "w8a8" if self.quantization else "w16a16"

    @property
    def small_top_k(self) -> int | None:
        """The largest `top_k` of the cheaper head graphs, on a device that has them."""
        return SMALL_TOP_K if self.target.device == "neuron" else None

    @property
    def compiles_broadcast(self) -> bool:
        """Whether a graph sends image features from one copy of the encoder to the other ranks."""
        has_copies = self.architecture.vision is not None and self.mesh.num_encoders > 1
        return self.target.device == "neuron" and has_copies

    def graphs(self, padded: bool) -> dict[str, list[str]]:
        """Lists every compiled graph by kind, for the log and `plan`."""
        has_tail = any(layer.is_tail for layer in self.decoder_spec.layers)
        kinds = self.buckets.graphs(padded, has_tail, self.target.device != "cpu", self.small_top_k)
        if self.architecture.draft:
            shapes = product(self.buckets.contexts(padded), self.draft_sizes)
            kinds["Draft graphs, by rows x context"] = [f"{n}x{context}" for context, n in shapes]
        return kinds

    def graph_count(self, padded: bool) -> int:
        """Counts the graphs compiled by a rank that holds the decoder and the vision encoder.

        Each vision bucket has one graph for each stage of the encoder.
        """
        vision = self.architecture.vision
        further_stages = vision.num_stages - 1 if vision else 0
        listed = sum(map(len, self.graphs(padded).values()))
        return listed + len(self.buckets.vision) * further_stages + self.compiles_broadcast


def _apply_processor_options(
    geometry: Geometry,
    options: dict[str, Any],
    settings: "Settings",
    limits: Limits,
    vision: VisionConfig,
) -> Geometry:
    """Returns the geometry with `mm_processor_kwargs` and the limit on patches applied."""
    try:
        requested = geometry.requested_patches(options)
        patches = sizing.image_patches(settings, limits, vision.merge_size, requested)
        if limits.bidirectional_spans and (limit := sizing.span_limit(settings)):
            # Requests may not raise an image beyond one step. The server's own default is not
            # lowered to fit: `fit_step_to_span` refuses it.
            patches = min(patches, max(requested, limit[0] * vision.merge_size**2))
        geometry = geometry.with_server_options(options, patches)
    except ValueError as error:
        raise StartError(f"mm_processor_kwargs: {error}") from None
    if requested > patches:
        log.warning(
            "The checkpoint's max_pixels is lowered to %d by --max-image-patches, "
            "--vision-buckets or --max-model-len",
            patches * vision.patch_size**2,
        )
    return geometry
