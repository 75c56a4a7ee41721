"""The reference ops compute with quantized layers what they do with those layers' float weights."""

import pytest
import torch

from vlm_server.kernels.layers import Experts, FloatWeights, Norm, QuantizedWeights
from vlm_server.kernels.quantization import to_int4
from vlm_server.kernels.reference.backend import ReferenceBackend

OPS = ReferenceBackend(torch.float32)
FP8 = torch.float8_e4m3fn


def random_layer(kind, outputs, inputs, reordered):
    """Returns random quantized weights, and the floats that they stand for."""
    columns, bits = 96, 4 if kind == "int4" else 8
    values = torch.randint(1 << bits, (outputs, columns), dtype=torch.uint8)
    zero_points = torch.randint(256, (outputs, 3)) / (16 if bits == 4 else 1)
    if kind == "fp8":
        values, zero_points = values.where(values % 128 < 127, 0).view(FP8), None  # without NaN
    order = torch.arange(columns).int()
    order = order.where(order < inputs, -1)[torch.randperm(columns) if reordered else slice(None)]
    scales = torch.rand(outputs, 3) / (1 << bits)
    weights = QuantizedWeights(
        values, bits, scales, zero_points, inputs, None, order if reordered else None
    )
    matrix = torch.zeros(outputs, inputs)
    matrix[:, order[order >= 0]] = weights.columns()[:, order >= 0]
    return weights, FloatWeights(matrix)


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_products_table_rows_and_experts_trace_whole_and_equal_floats(kind, reordered):
    torch.manual_seed(0)
    pairs = random_layer(kind, 2 * 6 * 32, 72, reordered), random_layer(kind, 6 * 72, 32, reordered)
    norm, router = (
        Norm(torch.ones(72), None, 1e-6),
        OPS.pack_linear(FloatWeights(torch.randn(6, 72))),
    )
    x, ids = torch.randn(5, 72), torch.tensor([[3], [200]], dtype=torch.int32)

    def ops(up, down):
        experts = Experts(norm, router, up, down, top_k=2)
        embedded = OPS.embed(up, ids, torch.ones(2, 1), None)
        return OPS.linear(x, up), embedded, OPS.experts(x, experts), OPS.experts(x[:1], experts)

    quantized, floats = ([OPS.pack_linear(pair[n]) for pair in pairs] for n in (0, 1))
    assert quantized[0].weight.nbytes == 2 * 6 * 32 * 96 // (2 if kind == "int4" else 1)
    torch.compiler.reset()
    traced = torch.compile(ops, backend="eager", fullgraph=True) if reordered else ops
    torch.testing.assert_close(traced(*quantized), ops(*floats))


def test_a_device_without_fp8_decodes_the_same_values_from_bytes():
    class WithoutFp8(ReferenceBackend):
        has_fp8 = False

    ops, codes = WithoutFp8(torch.float32), torch.arange(256, dtype=torch.uint8)
    values = codes.where(codes % 128 < 127, 0).view(FP8)[None]
    layer = ops.pack_linear(QuantizedWeights(values, 8, torch.ones(1, 1), None, 256))
    assert layer.weight.dtype == torch.uint8
    assert torch.equal(ops.linear(torch.eye(256), layer).T, values.float())


def test_w4a8_rounds_floats_to_four_bits_and_keeps_the_bias():
    weights, x = FloatWeights(torch.randn(8, 100), torch.randn(8)), torch.randn(3, 100)
    expected = x @ to_int4(weights).columns()[:, :100].T + weights.bias
    layer = OPS.pack_linear(weights, weight_format="w4a8")
    assert layer.weight.nbytes == 8 * 128 // 2
    torch.testing.assert_close(OPS.linear(x, layer), expected)
