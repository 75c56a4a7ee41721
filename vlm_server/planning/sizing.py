"""Fits the settings to a model: its mesh, its limits and its buckets."""

import math
from typing import TYPE_CHECKING, NamedTuple

from vlm_server.families.architecture import Architecture
from vlm_server.settings.buckets import Buckets, geometric_buckets
from vlm_server.settings.limits import ComputeCosts, Limits
from vlm_server.settings.mesh import Mesh
from vlm_server.settings.target import Device
from vlm_server.types.errors import StartError

if TYPE_CHECKING:  # a rank starts sooner without pydantic
    from vlm_server.settings.settings import Settings

DEFAULT_CONTEXT = 32_768
DEFAULT_IMAGE_PATCHES = 16_384
MIN_TEXT_TOKENS = 64  # of the context, beside the largest image
DEFAULT_KV_BYTES = 4 << 30
BYTES_PER_VALUE = {"bfloat16": 2, "float32": 4, "float8_e4m3fn": 1}


class Usual(NamedTuple):
    """What the default buckets are made from."""

    max_num_batched_tokens: int
    least_tokens: int
    least_context: int
    growth: int


USUAL = {
    "cpu": Usual(512, 32, 256, 2),
    "cuda": Usual(2048, 32, 256, 2),
    "neuron": Usual(2048, 128, 2048, 4),  # each graph takes its compiler minutes
}


def world_size(settings: "Settings") -> int:
    degrees = settings.tensor_parallel_size, settings.vision_tensor_parallel_size
    return settings.world_size or max(degrees)


def mesh(settings: "Settings", model: Architecture, device: Device) -> Mesh:
    text = _degree("tensor_parallel_size", settings, model.decoder.tp_sizes)
    vision = _degree("vision_tensor_parallel_size", settings, model.vision_tp_sizes)
    world = world_size(settings)
    if world < max(text, vision):
        raise StartError(f"world_size is {world}, but a tower's degree is {max(text, vision)}")
    if world > text and (world % vision or not model.vision):
        degrees = f"{text} and {vision}" if model.vision else f"{text} and no vision encoder"
        raise StartError(f"world_size {world} leaves a rank with no work at degrees {degrees}")
    if device == "neuron" and (odd := [n for n in (text, vision, world) if n.bit_count() > 1]):
        raise StartError(f"on Trainium, degrees and the world size are powers of two, not {odd[0]}")
    if device == "neuron" and 1 < text < world:
        raise StartError(f"on Trainium, the decoder's degree is 1 or the world size, not {text}")
    return Mesh(world, text, vision)


def limits(
    settings: "Settings", model: Architecture, mesh: Mesh, kv_dtype: str, device: Device
) -> Limits:
    decoder, speculation = model.decoder, settings.speculative_config
    context = settings.max_model_len or min(decoder.max_positions, DEFAULT_CONTEXT)
    if context > decoder.max_positions:
        raise StartError(f"max_model_len {context} is beyond the model's {decoder.max_positions}")
    sequences = settings.max_num_seqs
    if settings.decode_buckets and "max_num_seqs" not in settings.model_fields_set:
        sequences = max(settings.decode_buckets)
    token_bytes = decoder.kv_values_per_token(mesh.text_tp_size) * BYTES_PER_VALUE[kv_dtype]
    page_bytes = settings.block_size * token_bytes
    pages_per_context = math.ceil(context / settings.block_size)
    if settings.kv_cache_memory_bytes is None:
        pages = min(
            DEFAULT_KV_BYTES // mesh.text_tp_size // page_bytes, sequences * pages_per_context
        )
    elif (pages := settings.kv_cache_memory_bytes // page_bytes) < pages_per_context:
        raise StartError(
            f"kv_cache_memory_bytes is {settings.kv_cache_memory_bytes}, but a max_model_len "
            f"of {context} needs {pages_per_context * page_bytes}"
        )
    usual_tokens = max(settings.prefill_buckets or [USUAL[device].max_num_batched_tokens])
    whole_prompt = 0 if settings.enable_chunked_prefill else context
    return Limits(
        max_model_len=context,
        max_num_seqs=sequences,
        max_num_batched_tokens=max(settings.max_num_batched_tokens or usual_tokens, whole_prompt),
        page_size=settings.block_size,
        num_pages=1 + max(pages, pages_per_context),
        prefix_caching=settings.enable_prefix_caching,
        chunked_prefill=settings.enable_chunked_prefill,
        min_chunk_tokens=min(settings.prefill_buckets or [USUAL[device].least_tokens]),
        num_encoders=mesh.num_encoders,
        num_speculative_tokens=speculation.num_speculative_tokens if speculation else 0,
        ngram_range=speculation.ngram_range if speculation else (1, 1),
        async_scheduling=device == "cuda"
        and settings.async_scheduling is not False
        and not speculation,
        costs=_costs(model),
    )


def image_patches(settings: "Settings", limits: Limits, merge_size: int, asked: int = 0) -> int:
    """The most in one view: the largest vision bucket, and half of the context.

    `asked` patches raise the default bucket, and may take nearly all of the context.
    """
    square, default = merge_size**2, max(DEFAULT_IMAGE_PATCHES, asked)
    most = settings.max_image_patches or max(settings.vision_buckets or [default])
    if most < square:
        raise StartError(f"an image of {most} patches has no token, which takes {square}")
    tokens = max(
        limits.max_model_len // 2, min(asked // square, limits.max_model_len - MIN_TEXT_TOKENS)
    )
    return min(most // square, tokens) * square


def buckets(settings: "Settings", model: Architecture, limits: Limits, device: Device) -> Buckets:
    _, least_tokens, least_context, growth = USUAL[device]
    context, rows = (
        ("max_model_len", limits.max_model_len),
        ("max_num_seqs", limits.max_decode_rows),
    )
    usual_prefill = geometric_buckets(
        least_tokens, min(limits.max_num_batched_tokens, limits.max_model_len), growth
    )
    return Buckets(
        vision=_vision_buckets(settings, model, limits, growth),
        prefill=_given("prefill_buckets", settings, *context) or usual_prefill,
        decode=_up_to("decode_buckets", settings, *rows)
        or geometric_buckets(1, limits.max_decode_rows, growth),
        context=_up_to("context_buckets", settings, *context)
        or geometric_buckets(least_context, limits.max_model_len, growth),
    )


def _costs(model: Architecture) -> ComputeCosts:
    text, tower = model.decoder, model.vision
    attention = 2 * text.head_dim * (text.num_heads + text.num_kv_heads)
    mlp = text.num_experts + 3 * text.intermediate_size * text.experts_per_token
    token = text.num_layers * text.hidden_size * (attention + mlp)
    costs = ComputeCosts(token, token_pair=text.num_layers * 2 * text.num_heads * text.head_dim)
    if not tower:
        return costs
    patch = (
        tower.num_layers * tower.hidden_size * (4 * tower.hidden_size + 2 * tower.intermediate_size)
    )
    return costs._replace(patch=patch, patch_pair=tower.num_layers * 2 * tower.hidden_size)


def _vision_buckets(
    settings: "Settings", model: Architecture, limits: Limits, growth: int
) -> tuple[int, ...]:
    if not (model.vision and model.geometry):
        return ()
    smallest, largest = model.geometry.view_patch_range
    limit = settings.max_image_patches or max(settings.vision_buckets or [largest])
    if limit < largest:
        raise StartError(f"the largest vision bucket is {limit}, but a tile has {largest} patches")
    if not (given := _given("vision_buckets", settings, "max_image_patches", limit)):
        return geometric_buckets(
            smallest, max(largest, limits.encoder_batch_patches // smallest * smallest), growth
        )
    square = model.vision.merge_size**2
    if uneven := [size for size in given if size % square]:
        raise StartError(f"vision bucket {uneven[0]} is no multiple of a token's {square} patches")
    return given if given[-1] >= largest else (*given, largest)


def _degree(name: str, settings: "Settings", valid: list[int]) -> int:
    if (degree := int(getattr(settings, name))) not in valid:
        listed = ", ".join(map(str, valid))
        raise StartError(f"{name} {degree} does not suit the model's heads; these do: {listed}")
    return degree


def _given(name: str, settings: "Settings", limit_name: str, limit: int) -> tuple[int, ...]:
    sizes = tuple(sorted(set(getattr(settings, name) or ())))
    if sizes and sizes[-1] > limit:
        raise StartError(f"{name} has {sizes[-1]}, beyond a {limit_name} of {limit}")
    return sizes


def _up_to(name: str, settings: "Settings", limit_name: str, limit: int) -> tuple[int, ...]:
    given = _given(name, settings, limit_name, limit)
    return given and tuple(sorted({*given, limit}))
