"""What a rank holds at most, from the configs alone."""

import math
from typing import TYPE_CHECKING, NamedTuple

from vlm_server.encoders.config import VisionConfig
from vlm_server.planning.sizing import BYTES_PER_VALUE
from vlm_server.settings import hardware
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.types.errors import StartError

if TYPE_CHECKING:
    from vlm_server.planning.deployment import Deployment

ACTIVATION_BYTES = 4
INT8_BYTES = 1 + 2 / 64  # 64 weights share a bfloat16 scale
NEURON_CORE_BYTES = 12 * 10**9  # a Trainium2 chip's, for each physical core
RUNTIME_BYTES = 2 << 30  # a device's context, its collectives' buffers and the graphs' own
# Trainium's compiled graphs bring scratch memory that we cannot count beforehand.
USUAL_UTILIZATION = {"cuda": 0.9, "neuron": 0.7}


class RankMemory(NamedTuple):
    weights: int
    kv_cache: int
    activations: int


def rank_memory(deployment: "Deployment", rank: int) -> RankMemory:
    """Norms and biases are left out, and with AMX up to 128 KiB of padding in each layer."""
    mesh, limits, buckets = deployment.mesh, deployment.limits, deployment.buckets
    decoder, vision = deployment.architecture.decoder, deployment.architecture.vision
    weights = kv_cache = lasting = passing = 0
    if vision and mesh.encoder_of(rank) is not None:
        weights += (
            _tower_weights(vision, mesh.vision_tp_size) * BYTES_PER_VALUE[deployment.vision.dtype]
        )
        passing = buckets.vision[-1] * _tower_values_per_patch(vision, mesh.vision_tp_size)
    if mesh.has_decoder(rank):
        in_groups = deployment.target.device == "cpu"  # perhaps, as integers
        count = _decoder_weights(decoder, mesh.text_tp_size, 64 if in_groups else 32)
        weights += int(count * bytes_per_decoder_weight(deployment))
        slots = limits.num_pages * limits.page_size
        kv_cache = (
            slots
            * decoder.kv_values_per_token(mesh.text_tp_size)
            * BYTES_PER_VALUE[deployment.kv_dtype]
        )
        passing += buckets.prefill[-1] * _decoder_values_per_token(decoder, mesh.text_tp_size)
        # The head's logits and its sampler's copy; the images' features, cached and in prefill.
        lasting = 2 * buckets.decode[-1] * decoder.vocab_size
        image_tokens = limits.encoder_cache_tokens + buckets.prefill[-1]
        lasting += image_tokens * decoder.hidden_size * len(vision.mergers) if vision else 0
    return RankMemory(weights, kv_cache, (lasting + passing) * ACTIVATION_BYTES)


def pages_that_fit(deployment: "Deployment", utilization: float | None) -> int:
    """What the rest leaves of an accelerator's share, up to a full context for every sequence."""
    limits, target = deployment.limits, deployment.target
    sizes = [NEURON_CORE_BYTES * target.neuron_cores] if target.device == "neuron" else []
    if target.device == "cuda":
        sizes = [gpu.memory for gpu in hardware.gpus()[: deployment.mesh.world_size]]
    if not sizes:
        return limits.num_pages
    share = int(min(sizes) * (utilization or USUAL_UTILIZATION[target.device]))
    held = rank_memory(deployment, 0)
    page_bytes, pages_per_context = held.kv_cache // limits.num_pages, limits.pages_per_context
    rest = held.weights + held.activations + RUNTIME_BYTES
    if (pages := (share - rest) // page_bytes) <= pages_per_context:
        raise StartError(
            f"a rank needs {rest / 2**30:.1f} GiB, and "
            f"{pages_per_context * page_bytes / 2**30:.1f} more for a max_model_len of "
            f"{limits.max_model_len}, but gpu_memory_utilization allows "
            f"{share / 2**30:.1f}; raise that or tensor_parallel_size, or lower max_model_len"
        )
    return min(pages, 1 + limits.max_num_seqs * pages_per_context)


def bytes_per_decoder_weight(deployment: "Deployment") -> float:
    return INT8_BYTES if deployment.quantization else BYTES_PER_VALUE[deployment.text.dtype]


def _attention_widths(config: DecoderConfig, degree: int) -> tuple[int, int]:
    """Of the queries, and of the keys and values together."""
    queries = config.num_heads // degree * config.head_dim
    return queries, 2 * config.kv_heads_per_rank(degree) * config.head_dim


def _decoder_weights(config: DecoderConfig, degree: int, input_step: int) -> int:
    """An expert's inputs are padded to a multiple of `input_step`."""
    queries, keys_and_values = _attention_widths(config, degree)
    inner = 2 * _inner_width(config, degree) + _inner_width(config, degree, input_step)
    layer = 2 * queries + keys_and_values + config.num_experts + inner
    tables = (1 if config.tie_word_embeddings else 2) * math.ceil(config.vocab_size / degree)
    return config.hidden_size * (config.num_layers * layer + tables)


def _decoder_values_per_token(config: DecoderConfig, degree: int) -> int:
    queries, keys_and_values = _attention_widths(config, degree)
    return 4 * config.hidden_size + 2 * queries + keys_and_values + _inner_width(config, degree)


def _inner_width(config: DecoderConfig, degree: int, step: int = 32) -> int:
    """Of a layer's MLP, or of all its experts, which are padded to multiples of `step`."""
    own = math.ceil(config.intermediate_size / degree)
    return config.num_experts * (own + -own % step) or own


def _tower_weights(config: VisionConfig, degree: int) -> int:
    stem = config.hidden_size * (config.values_per_patch + config.position_table_side**2)
    block = config.hidden_size * (
        4 * config.hidden_size // degree + 2 * math.ceil(config.intermediate_size / degree)
    )
    return stem + config.num_layers * block + config.merger_weights // degree


def _tower_values_per_patch(config: VisionConfig, degree: int) -> int:
    block = (
        3 * config.hidden_size + 4 * config.hidden_size // degree
    )  # an MLP takes few rows at a time
    features = 2 * len(config.mergers) * config.out_hidden_size // config.merge_size**2
    return config.values_per_patch + block + features
