"""A decoder's spec describes the matrices that its model class really loads."""

from pkgutil import resolve_name

import pytest
import torch

from rig import deploy
from text_checkpoints import MIXED_LAYERS, write_text_model
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.weights import EXPERT_ROWS, WeightReader


class RecordingBackend(ReferenceBackend):
    """Lists the shape and the format of each matrix that it packs."""

    def __init__(self):
        super().__init__(torch.float32)
        self.packed = []

    def pack_linear(self, weights, gated=False, weight_format="bf16"):
        self.packed.append((*weights.matrix.shape, weight_format))
        return super().pack_linear(weights, gated)


@pytest.fixture(scope="module")
def qwen2(qwen3, tmp_path_factory):
    return write_text_model(tmp_path_factory.mktemp("qwen2"), qwen3, "qwen2")


@pytest.fixture(scope="module")
def qwen3_moe(qwen3, tmp_path_factory):
    return write_text_model(tmp_path_factory.mktemp("moe"), qwen3, "qwen3_moe", **MIXED_LAYERS)


def packed_shape(matrix):
    """A back end gets a layer's experts as one matrix, each padded along its intermediate size."""
    outputs, inputs = matrix.outputs, matrix.inputs
    if matrix.num_experts > 1 and matrix.role == "mlp_up":
        outputs += -outputs % (2 * EXPERT_ROWS)
    if matrix.num_experts > 1 and matrix.role == "mlp_down":
        inputs += -inputs % EXPERT_ROWS
    return matrix.num_experts * outputs, inputs, matrix.weight_format


@pytest.mark.parametrize(("tp_size", "weight_format"), [(1, "w8a16"), (2, "w4a8"), (4, "w8a16")])
@pytest.mark.parametrize(
    "name", ["llama", "qwen2", "qwen3", "qwen3_moe", "qwen", "qwen_moe", "smolvlm"]
)
def test_the_spec_lists_what_a_rank_loads(request, name, tp_size, weight_format):
    deployment, ops = deploy(request.getfixturevalue(name)), RecordingBackend()
    config, files = deployment.architecture.decoder, deployment.checkpoint.weight_files()
    spec = config.spec(tp_size, weight_format)
    last_rank = WeightReader(files, ops, Shard(tp_size - 1, tp_size), weight_format)
    decoder = resolve_name(config.model_class)(config, last_rank)

    first, *after = spec.others  # a tied table is loaded first, and serves as the head too
    in_order = first, *(matrix for layer in spec.layers for matrix in layer.matrices), *after
    assert ops.packed == [packed_shape(matrix) for matrix in in_order]
    for layer, described in zip(decoder.layers, spec.layers, strict=True):
        attention, cache = described.attention, described.cache
        assert layer.attention.output.inputs == attention.num_heads * attention.head_dim
        kv_size = layer.attention.qkv.outputs - layer.attention.output.inputs
        assert kv_size == 2 * cache.num_kv_heads * cache.head_dim
        top_k = layer.mlp.experts.top_k if hasattr(layer.mlp, "experts") else 1
        assert described.matrices[-1].experts_per_token == top_k
