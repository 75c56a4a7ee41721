"""Estimates the peak memory of a rank from the model's layer description."""

from typing import TYPE_CHECKING, NamedTuple

from vlm_server.kernels.specs import (
    CPU_INPUT_GROUP,
    EXPERT_ROWS,
    MAX_ROWS_PER_PART,
    LayerSpec,
    MatrixSpec,
    ModelSpec,
)
from vlm_server.planning.costs import BYTES_PER_VALUE, bytes_per_weight, groups_per_weight

if TYPE_CHECKING:
    from vlm_server.planning.deployment import Deployment

ACTIVATION_BYTES = 4
HOST_ROW_COPIES = 2  # a host table's rows are in two values of a graph, besides its batch
# For each decode row, an accelerator keeps three rows as wide as the vocabulary for penalties, and
# their graph makes about five more.
PENALTY_ROWS = 8
DRAFT_ROWS = 3  # a draft head's logits, the sampler's copy of them, and its unused bias
RULE_CHUNK = 64  # the most rows in a chunk of the reference delta rule
# Trainium runs quantized layers with the reference op, which holds about three float32 copies of a
# matrix while it runs.
DEQUANTIZED_COPIES = 3
EXTRA_GROUP_BYTES = 2  # an accelerator's scale and zero point are this much larger than the CPU's


class RankMemory(NamedTuple):
    """Sizes in bytes."""

    weights: int
    kv_cache: int  # all pools, with those of recurrent states
    activations: int


def rank_memory(deployment: "Deployment", rank: int) -> RankMemory:
    """Returns what a rank holds with a full KV cache and the largest buckets in use.

    It leaves out norms and biases, and with AMX up to 128 KiB of padding in each layer.
    """
    mesh, limits, buckets = deployment.mesh, deployment.limits, deployment.buckets
    decoder, vision = deployment.architecture.decoder, deployment.architecture.vision
    device = deployment.target.device
    feature_values = vision.num_feature_maps * decoder.hidden_size if vision else 0  # per token
    weights = kv_cache = activations = result_bytes = 0
    if vision and mesh.encoder_of(rank) is not None:
        spec = deployment.vision_spec(mesh.vision_tp_size)
        weights += _weight_bytes(spec, deployment.vision.dtype, device)
        in_layer = max(map(_values_per_patch, spec.layers))
        # The features exist twice: in the encoder's packed output, and in each view's own copy.
        outputs = 2 * feature_values // vision.merge_size**2
        activations += buckets.vision[-1] * (vision.values_per_patch + in_layer + outputs)
        if device == "cpu":
            down = (m for layer in spec.layers for m in layer.matrices if m.role == "mlp_down")
            # The MLP's hidden values exist as floats, and packed in 16 bits.
            in_mlp = 3 * max(matrix.inputs for matrix in down) // 2
            activations += min(buckets.vision[-1], MAX_ROWS_PER_PART) * in_mlp
    if mesh.has_decoder(rank):
        spec = deployment.decoder_spec
        weights += _weight_bytes(spec, deployment.text.dtype, device)
        kv_cache = deployment.pools.total_bytes(limits.cache_groups)
        in_layer = max(_values_per_token(x, device) for x in spec.layers if not x.is_tail)
        host_width = spec.host_table.width if spec.host_table else 0
        activations += buckets.prefill[-1] * (in_layer + HOST_ROW_COPIES * host_width)
        activations += sum(buckets.prefill) * host_width  # each prefill bucket has its own batch
        if device == "cuda":
            result_bytes = _prefill_result_bytes(deployment)
        logits = 0 if buckets.is_pooling else buckets.decode[-1] * decoder.vocab_size
        if device != "cpu":
            activations += PENALTY_ROWS * logits
        if device == "neuron":
            sizes = buckets.prefill[-1], limits.max_num_seqs
            activations += max(_chunked_rule_values(layer, *sizes) for layer in spec.layers)
            stored = (m.num_experts * m.outputs * m.inputs for m in spec.matrices if m.stored)
            activations += DEQUANTIZED_COPIES * max(stored, default=0)
        activations += 2 * logits  # with the sampler's copy
        if draft := deployment.architecture.draft:
            # The head's inputs exist apart and joined, and each prefill graph returns its states.
            inputs = 2 * (1 + len(draft.target_layers)) * decoder.hidden_size
            activations += buckets.prefill[-1] * inputs + sum(buckets.prefill) * decoder.hidden_size
            activations += DRAFT_ROWS * deployment.draft_sizes[-1] * draft.vocab_size
        activations += (limits.encoder_cache_tokens + buckets.prefill[-1]) * feature_values
    # Adapters are counted at their files' sizes, which is twice too much for float32 ones.
    files = (adapter.file for adapter in deployment.checkpoint.adapters)
    weights += sum(file.stat().st_size for file in files if file.is_file())
    return RankMemory(weights, kv_cache, activations * ACTIVATION_BYTES + result_bytes)


def _prefill_result_bytes(deployment: "Deployment") -> int:
    """Returns the size of the prefill graphs' results, for which each CUDA graph has a buffer."""
    width = deployment.architecture.decoder.hidden_size
    if any(layer.is_tail for layer in deployment.decoder_spec.layers):
        width *= 2  # tail layers also get the embeddings
    return sum(deployment.buckets.prefill) * width * BYTES_PER_VALUE[deployment.text.dtype]


def _weight_bytes(spec: ModelSpec, dtype: str, device: str) -> int:
    input_alignment = CPU_INPUT_GROUP if device == "cpu" else EXPERT_ROWS
    matrices = (_padded(matrix, input_alignment) for matrix in spec.matrices)
    extra = 0 if device == "cpu" else EXTRA_GROUP_BYTES

    def size(matrix: MatrixSpec) -> float:
        is_rounded_to_int4 = matrix.weight_format == "w4a8" and not matrix.stored
        groups = 1 / CPU_INPUT_GROUP if is_rounded_to_int4 else groups_per_weight(matrix)
        per_weight = bytes_per_weight(matrix, dtype) + extra * groups
        return matrix.num_experts * matrix.outputs * matrix.inputs * per_weight

    return int(sum(map(size, matrices)))


def _padded(matrix: MatrixSpec, input_alignment: int = EXPERT_ROWS) -> MatrixSpec:
    """Returns a matrix in the shape that a back end stores it in. Only experts are padded."""
    if matrix.num_experts == 1:
        return matrix
    if matrix.role == "mlp_up":  # its outputs hold the gate too
        return matrix._replace(outputs=matrix.outputs + -matrix.outputs % (2 * EXPERT_ROWS))
    return matrix._replace(inputs=matrix.inputs + -matrix.inputs % input_alignment)


def _values_per_token(layer: LayerSpec, device: str) -> int:
    """Counts a decoder layer's live activations: hidden states, attention's and the MLP's."""
    down = (_padded(matrix) for matrix in layer.matrices if matrix.role == "mlp_down")
    intermediate = sum(_mlp_values(matrix, device) for matrix in down)
    # Each of these projections feeds an op whose result is about as wide.
    mixed = sum(
        m.outputs for m in layer.matrices if m.role in ("attention_gate", "recurrent_input")
    )
    return 4 * layer.matrices[0].inputs + _attention_values(layer) + 2 * mixed + intermediate


def _mlp_values(down: MatrixSpec, device: str) -> int:
    """Counts a row's values inside an MLP. A GPU has them only for the row's own experts."""
    if device == "cuda" and down.num_experts > 1:
        return down.experts_per_token * (3 * down.inputs + down.outputs)
    return down.num_experts * down.inputs


def _chunked_rule_values(layer: LayerSpec, num_rows: int, num_seqs: int) -> int:
    """Estimates the temporaries of a recurrent layer's reference op, which Trainium runs.

    It pads each sequence to whole chunks. For each chunk it holds about 5 states, and 12 copies of
    the rows' values.
    """
    state = layer.cache.page_bytes(0, 0) // ACTIVATION_BYTES if layer.cache else 0
    values = sum(matrix.inputs for matrix in layer.matrices if matrix.role == "recurrent_output")
    return (num_rows // RULE_CHUNK + num_seqs) * (5 * state + 12 * RULE_CHUNK * values)


def _values_per_patch(layer: LayerSpec) -> int:
    """Counts a vision layer's live activations for one patch, without those inside the MLP."""
    return 3 * layer.matrices[0].inputs + _attention_values(layer)


def _attention_values(layer: LayerSpec) -> int:
    """Counts the queries, keys, values and outputs of one row."""
    if not (attention := layer.attention):
        return 0
    return 2 * (attention.num_heads + attention.num_kv_heads) * attention.head_dim
