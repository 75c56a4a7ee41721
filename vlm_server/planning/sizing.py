"""Derives the mesh, the scheduler's limits and the buckets from the settings and the model."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from vlm_server.families.architecture import Architecture
from vlm_server.kernels.specs import RecurrentStateCache
from vlm_server.planning.costs import compute_costs
from vlm_server.settings.buckets import Buckets, fine_buckets, geometric_buckets
from vlm_server.settings.limits import CacheGroup, Limits
from vlm_server.settings.mesh import Mesh
from vlm_server.settings.target import Device
from vlm_server.types.errors import StartError

if TYPE_CHECKING:  # a rank starts faster if it does not import pydantic
    from vlm_server.settings.settings import Settings

DEFAULT_MAX_MODEL_LEN = 32_768
DEFAULT_IMAGE_PATCHES = 16_384
MIN_TEXT_TOKENS = 64  # the part of the context that the largest image must leave for text
# A GPU computes a bucket's padding, and captures a graph quickly. So it has this many buckets from
# each size to its double.
GPU_BUCKET_STEPS = 8
GPU_MIN_PATCHES = 256
# The longest draft from a text layer or a prediction. Trainium has none by default, because it
# would need a second set of decode graphs, and each takes minutes to compile.
LOOKUP_TOKENS = {"cpu": 15, "cuda": 7, "neuron": 0}
RECURRENT_LOOKUP_TOKENS = 7  # each draft token takes a state slot, which may evict a snapshot
# Up to about this many rows, an accelerator's decode step is bound by memory. So there a learned
# head's drafts get rows beyond `max_num_seqs`.
MAX_DRAFT_HEAD_ROWS = 128


class BucketDefaults(NamedTuple):
    max_prefill: int
    min_prefill: int
    min_context: int
    growth: int  # the ratio between one bucket and the next; context buckets always double


BUCKET_DEFAULTS = {
    "cpu": BucketDefaults(512, 32, 256, 2),
    "cuda": BucketDefaults(2048, 32, 256, 2),
    "neuron": BucketDefaults(2048, 128, 2048, 4),  # few buckets: each takes minutes to compile
}


def world_size(settings: "Settings") -> int:
    tp_sizes = settings.tensor_parallel_size, settings.vision_tensor_parallel_size
    return settings.world_size or max(tp_sizes)


def mesh(settings: "Settings", model: Architecture, device: Device) -> Mesh:
    text = _tp_size("tensor_parallel_size", settings, model.text_tp_sizes)
    vision = _tp_size("vision_tensor_parallel_size", settings, model.vision_tp_sizes)
    if settings.mm_encoder_tp_mode == "weights" and vision == 1:
        vision = max(size for size in model.vision_tp_sizes if text % size == 0)
    world = world_size(settings)
    if world < max(text, vision):
        raise StartError(
            f"world_size is {world}, but a tensor-parallel size is {max(text, vision)}"
        )
    if world > text and (world % vision or not model.vision):
        sizes = f"{text} and {vision}" if model.vision else f"{text} and no vision encoder"
        raise StartError(
            f"world_size {world} leaves a rank with no work at tensor-parallel sizes {sizes}"
        )
    if device == "neuron" and (odd := [n for n in (text, vision, world) if n.bit_count() > 1]):
        raise StartError(
            f"on Trainium, tensor-parallel and world sizes are powers of two, not {odd[0]}"
        )
    if device == "neuron" and 1 < text < world:
        raise StartError(f"on Trainium, tensor_parallel_size is 1 or the world size, not {text}")
    return Mesh(world, text, vision)


def limits(settings: "Settings", model: Architecture, mesh: Mesh, device: Device) -> Limits:
    """Returns the scheduler's limits. The cache groups have no pages yet; see `pools.py`."""
    decoder, speculation = model.decoder, settings.speculative_config
    assert settings.max_model_len != "auto"  # see auto_context.py
    context = settings.max_model_len or min(decoder.max_positions, DEFAULT_MAX_MODEL_LEN)
    if context > decoder.max_positions:
        raise StartError(f"max_model_len {context} is beyond the model's {decoder.max_positions}")
    max_num_seqs = settings.max_num_seqs
    if settings.decode_buckets and "max_num_seqs" not in settings.model_fields_set:
        max_num_seqs = max(settings.decode_buckets)

    spec = model.layers_spec(mesh.text_tp_size)
    defaults = BUCKET_DEFAULTS[device]
    prefill_range = settings.prefill_buckets or [defaults.min_prefill, defaults.max_prefill]
    step_tokens = settings.max_num_batched_tokens or max(prefill_range)
    # The host cannot look up a token's embedding while the token is still on the device.
    allows_async = device != "cpu" and not (speculation or spec.host_table)
    lookup_tokens = 0 if model.pooling else LOOKUP_TOKENS[device]
    if any(isinstance(cache, RecurrentStateCache) for cache in spec.cache_groups):
        lookup_tokens = min(lookup_tokens, RECURRENT_LOOKUP_TOKENS)
    head_rows = 0
    if model.draft and speculation and device != "cpu":
        head_rows = min(
            max_num_seqs * (1 + speculation.num_speculative_tokens), MAX_DRAFT_HEAD_ROWS
        )
    return Limits(
        max_model_len=context,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max(step_tokens, 0 if settings.enable_chunked_prefill else context),
        page_size=settings.block_size,
        cache_groups=tuple(CacheGroup(cache, 0) for cache in spec.cache_groups),
        prefix_caching=settings.enable_prefix_caching,
        chunked_prefill=settings.enable_chunked_prefill,
        min_chunk_tokens=min(prefill_range),
        num_encoders=mesh.num_encoders,
        num_speculative_tokens=speculation.num_speculative_tokens if speculation else 0,
        num_lookup_tokens=lookup_tokens,
        has_draft_head=model.draft is not None,
        min_decode_rows=head_rows,
        ngram_range=speculation.ngram_range if speculation else (1, 1),
        async_scheduling=allows_async and settings.async_scheduling is not False,
        costs=compute_costs(model),
    )


def span_limit(settings: "Settings") -> tuple[int, str] | None:
    """Returns the most tokens that one prefill graph may take, and the flag that says so."""
    given = []
    if settings.max_num_batched_tokens and settings.enable_chunked_prefill:
        given.append((settings.max_num_batched_tokens, "--max-num-batched-tokens"))
    if settings.prefill_buckets:
        given.append((max(settings.prefill_buckets), "the largest of --prefill-buckets"))
    return min(given, default=None)


def fit_step_to_span(settings: "Settings", limits: Limits, tokens: int) -> Limits:
    """Makes a step hold an image whose tokens attend to one another, or refuses the settings."""
    if (limit := span_limit(settings)) and limit[0] < tokens:
        raise StartError(
            f"{limit[1]} is {limit[0]}, but this model computes an image's {tokens} tokens in one "
            "step; raise it, or lower max_soft_tokens in --mm-processor-kwargs"
        )
    return replace(limits, max_num_batched_tokens=max(limits.max_num_batched_tokens, tokens))


def image_patches(settings: "Settings", limits: Limits, merge_size: int, requested: int = 0) -> int:
    """Returns the maximum number of patches in one image or tile.

    That is `max_image_patches`, or else the largest vision bucket, or else a default, reduced so
    that the image's tokens fill at most half the context. `requested` is the number of patches
    that `mm_processor_kwargs` asks for. It can raise the default, and can raise the image's share
    of the context to all but MIN_TEXT_TOKENS.
    """
    per_token, default = merge_size**2, max(DEFAULT_IMAGE_PATCHES, requested)
    patches = settings.max_image_patches or max(settings.vision_buckets or [default])
    if patches < per_token:
        raise StartError(f"an image may have {patches} patches, but a token needs {per_token}")
    context = limits.max_model_len
    tokens = max(context // 2, min(requested // per_token, context - MIN_TEXT_TOKENS))
    return min(patches // per_token, tokens) * per_token


def buckets(settings: "Settings", model: Architecture, limits: Limits, device: Device) -> Buckets:
    _, min_prefill, min_context, growth = BUCKET_DEFAULTS[device]
    max_context, max_rows = limits.max_model_len, limits.max_decode_rows
    max_prefill = min(limits.max_num_batched_tokens, max_context)
    vision = _vision_buckets(settings, model, limits, device)
    prefill = _given("prefill_buckets", settings, "max_model_len", max_context)
    decode = _given_up_to("decode_buckets", settings, "max_num_seqs", max_rows)
    context = _given_up_to("context_buckets", settings, "max_model_len", max_context)
    if device == "cuda" and not prefill:
        prefill = fine_buckets(min_prefill, max_prefill, GPU_BUCKET_STEPS)
    if model.pooling:  # its one small graph is not worth compiling for fewer rows
        decode = (max_rows,)
    decode = decode or geometric_buckets(1, max_rows, growth)
    # Except on the CPU kernels, a graph that allows draft rows is slower even without any.
    is_reference = settings.dtype == "float32" or settings.cpu_kernels == "reference"
    looks_up = limits.max_draft_tokens > limits.num_speculative_tokens
    verifies_apart = looks_up and (device != "cpu" or is_reference)
    return Buckets(
        vision=vision,
        prefill=prefill or geometric_buckets(min_prefill, max_prefill, growth),
        decode=decode,
        context=context or geometric_buckets(min_context, max_context, 2),
        verify=tuple(size for size in decode if size > 1 and verifies_apart),
        is_pooling=model.pooling is not None,
    )


def _vision_buckets(
    settings: "Settings", model: Architecture, limits: Limits, device: Device
) -> tuple[int, ...]:
    if not (model.vision and model.geometry):
        return ()
    smallest, largest = model.geometry.view_patch_range
    limit = settings.max_image_patches or max(settings.vision_buckets or [largest])
    if limit < largest:
        raise StartError(f"the largest vision bucket is {limit}, but a tile has {largest} patches")
    if not (given := _given("vision_buckets", settings, "max_image_patches", limit)):
        full_batch = limits.encoder_batch_patches // smallest * smallest
        last = max(largest, full_batch)
        if device == "cuda":
            first = GPU_MIN_PATCHES + -GPU_MIN_PATCHES % smallest
            return fine_buckets(first, last, GPU_BUCKET_STEPS)
        return geometric_buckets(smallest, last, BUCKET_DEFAULTS[device].growth)
    square = model.vision.merge_size**2
    if uneven := [size for size in given if size % square]:
        raise StartError(f"vision bucket {uneven[0]} is no multiple of a token's {square} patches")
    return given if given[-1] >= largest else (*given, largest)


def _tp_size(name: str, settings: "Settings", valid: list[int]) -> int:
    if (tp_size := int(getattr(settings, name))) not in valid:
        listed = ", ".join(map(str, valid))
        raise StartError(f"{name} {tp_size} does not suit the model's heads; these do: {listed}")
    return tp_size


def _given(name: str, settings: "Settings", limit_name: str, limit: int) -> tuple[int, ...]:
    """Returns the buckets that the setting `name` lists, in rising order."""
    sizes = tuple(sorted(set(getattr(settings, name) or ())))
    if sizes and sizes[-1] > limit:
        raise StartError(f"{name} has {sizes[-1]}, beyond a {limit_name} of {limit}")
    return sizes


def _given_up_to(name: str, settings: "Settings", limit_name: str, limit: int) -> tuple[int, ...]:
    """Returns the listed buckets, if there are any, with `limit` as the last."""
    given = _given(name, settings, limit_name, limit)
    return given and tuple(sorted({*given, limit}))
