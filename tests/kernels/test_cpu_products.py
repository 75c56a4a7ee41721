"""The native kernels' linear layers and MLPs."""

import itertools
from collections import Counter
from functools import partial
from typing import get_args

import pytest
import torch

from cpu_kernels import BYTES, EXACT, ROUNDED, check, norm, weights
from rig import Rig
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.layout import PackedFormat
from vlm_server.kernels.layers import Activation, FloatWeights, Mlp, Norm
from vlm_server.kernels.specs import WeightFormat

ROWS = [1, 2, 3, 5, 8, 9, 12, 13, 17, 50]
TIES = 2**-14  # float noise may tip a rounding to 16 bits by one step


@pytest.fixture
def product_error(variant):
    """The BF16 instruction rounds a product's activations, and the reference does not."""
    return ROUNDED if variant in ("avx512_bf16", "amx", "neon_bf16") else EXACT


@pytest.mark.parametrize("rows", [*ROWS, 700])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (96, 64), (150, 590), (1100, 40)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w8a16"])
def test_linear(backends, product_error, rows, outputs, inputs, bias, weight_format):
    given = weights(outputs, inputs, bias)

    def make(ops):
        layer = ops.pack_linear(given, weight_format=weight_format)
        return lambda x, residual: ops.linear(x, layer, residual=residual)

    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
    check(backends, make, x, residual, error=EXACT if weight_format == "w8a16" else product_error)


@pytest.mark.parametrize(("width", "pieces"), [(75, 1), (48, 4)])
@pytest.mark.parametrize("bias", [False, True], ids=["rms", "layer"])
def test_norm_before_linear(backends, product_error, width, pieces, bias):
    given, before = weights(40, width * pieces), norm(width, bias)

    def make(ops):
        layer = ops.pack_linear(given)
        return lambda x: ops.linear(x, layer, before)

    check(backends, make, 3 + 5 * torch.randn(9, width * pieces), error=product_error)


@pytest.mark.parametrize(
    ("rows", "activation"),
    [
        *itertools.product(ROWS, ["gelu", "gelu_tanh", "quick_gelu", "gated_silu"]),
        *itertools.product([1, 50], ["gated_gelu_tanh"]),
    ],
)
@pytest.mark.parametrize("hidden", [7, 48, 172])
@pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w8a16", "w8a8"])
def test_mlp(backends, product_error, rows, hidden, activation, weight_format):
    gated = activation.startswith("gated")
    up, down, before = weights((1 + gated) * hidden, 52), weights(52, hidden), norm(52, not gated)

    def make(ops):
        layers = (
            ops.pack_linear(up, gated, weight_format),
            ops.pack_linear(down, False, weight_format),
        )
        return lambda x: ops.mlp(x, Mlp(before, *layers, activation), x)

    errors = {"w16a16": max(TIES, product_error), "w8a16": TIES, "w8a8": BYTES}
    check(backends, make, torch.randn(rows, 52), error=errors.get(weight_format, product_error))


@pytest.mark.parametrize("rows", [1, 13, 700])
@pytest.mark.parametrize("inputs", [7, 590])
def test_a_product_of_bytes_withstands_an_outlier(backends, rows, inputs):
    given, x = weights(150, inputs), torch.randn(rows, inputs)
    x[:, 3] += 30
    given[0][:, 3] = 0
    layers = [ops.pack_linear(given, weight_format="w8a8") for ops in backends]
    if layers[0].layout != PackedFormat.W8A8:
        pytest.skip("these kernels do not multiply bytes")
    ours, right = (
        ops.compile(ops.linear, x, layer)(x, layer)
        for ops, layer in zip(backends, layers, strict=True)
    )
    assert (ours - right).square().mean().sqrt() < 0.055  # 0.07 without the Hadamard transform


@pytest.mark.parametrize("rows", [1, 13])
def test_int8_weights_withstand_an_outlier_in_another_group(backends, rows):
    given, x = weights(150, 590), torch.randn(rows, 590)
    x[:, 64:128], given[0][:, 64:128] = 1e6, 0

    def make(ops):
        layer = ops.pack_linear(given, weight_format="w8a16")
        return lambda x: ops.linear(x, layer)

    check(backends, make, x)


def product(ops, x, matrix, weight_format="w16a16"):
    layer = ops.pack_linear(FloatWeights(matrix), weight_format=weight_format)
    return ops.compile(ops.linear, x, layer)(x, layer)


@pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w8a16", "w8a8"])
@pytest.mark.parametrize("shape", [(64, 128), (40, 70)])
def test_weights_may_lie_in_either_order(backends, weight_format, shape):
    ops, matrix, x = backends[0], weights(*shape)[0], torch.randn(3, shape[1])
    turned = matrix.T.contiguous().T
    assert torch.equal(
        product(ops, x, turned, weight_format), product(ops, x, matrix, weight_format)
    )


@pytest.mark.parametrize("inputs", [64, 590, 12288])
@pytest.mark.parametrize(("tails", "gain"), [(1, 20), (3, 8)], ids=["normal", "heavy"])
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_16_bit_products_are_finer_than_those_of_bfloat16_activations(
    int16_ops, inputs, tails, gain, size
):
    x, matrix = size * torch.randn(50, inputs) ** tails, torch.randn(150, inputs) ** tails / size
    matrix = matrix.bfloat16()
    right = x.double() @ matrix.double().T
    usual = x.bfloat16().double() @ matrix.double().T
    ours = product(int16_ops, x, matrix)
    assert (ours - right).norm() < (usual - right).norm() / gain


def error_over_bfloat16s(ours, x, matrix):
    """Returns each output's error, relative to that of rounding activations to bfloat16."""
    right, usual = x.double() @ matrix.double().T, x.bfloat16().double() @ matrix.double().T
    return (ours - right).norm(dim=0) / (usual - right).norm(dim=0)


@pytest.mark.parametrize("rows", [5, 50])
@pytest.mark.parametrize(
    ("in_input", "in_column"),
    [(100, 0), (1e9, 0), (300, 1 / 300), (1e5, 1e-5), (1e-5, 1e5), (1e5, 1), (1, 1e5), (1e5, 1e-2)],
)
def test_outlier_channels_leave_16_bit_products_finer_than_bfloat16s(
    int16_ops, rows, in_input, in_column
):
    x, matrix = torch.randn(rows, 200), weights(150, 200)[0]
    x[:, [5, 77, 199]] *= in_input
    matrix[:, [5, 77, 199]] *= in_column
    matrix[9] *= 1e4  # a large row must not decide the columns' scales
    layer = int16_ops.pack_linear(FloatWeights(matrix), weight_format="w16a16")
    ours = int16_ops.compile(int16_ops.linear, x, layer)(x, layer)
    assert layer.layout == PackedFormat.W16A16
    assert error_over_bfloat16s(ours, x, matrix).mean() < 0.5


def test_an_outlier_that_only_some_outputs_ignore_does_not_coarsen_them(int16_ops):
    x, matrix = torch.randn(50, 200), weights(384, 200)[0]
    x[:, 5] *= 1e4
    matrix[:128, 5] /= 1e4
    assert error_over_bfloat16s(product(int16_ops, x, matrix), x, matrix).max() < 1


@pytest.mark.parametrize("weight_format", ["w16a16", "w8a16", "w8a8"])
def test_ordinary_weights_get_no_input_scales(backends, weight_format):
    assert (
        backends[0].pack_linear(weights(150, 590), weight_format=weight_format).input_scales is None
    )


@pytest.mark.parametrize("size", [1e19, 1e30])
def test_16_bit_products_take_activations_whose_squares_overflow(int16_ops, size):
    x, matrix = size * torch.randn(50, 200), weights(150, 200)[0]
    assert error_over_bfloat16s(product(int16_ops, x, matrix), x, matrix).max() < 0.5


@pytest.mark.parametrize("size", [1e-25, 1e-23, 1e-21, 1e-19])
def test_16_bit_sums_of_tiny_weights_do_not_overflow(int16_ops, size):
    ours = product(int16_ops, torch.ones(1, 64), torch.full((1, 64), size).bfloat16())
    assert 0 <= ours.item() < 2 * 64 * size


def test_a_model_is_served_in_16_bits_but_for_its_small_layers(int16_ops, qwen, monkeypatch):
    ops, layouts = int16_ops, Counter()
    pack = ops.pack_linear

    def noting(*arguments):
        layouts[(layer := pack(*arguments)).layout] += 1
        return layer

    monkeypatch.setattr(ops, "pack_linear", noting)
    Rig(qwen, ops)
    assert layouts[PackedFormat.W16A16] > layouts[PackedFormat.BF16] > 0


@pytest.mark.parametrize("filled", [1, 2, 4, 5, 63, 64, 640])
@pytest.mark.parametrize("sign", [1, -1])
def test_16_bit_sums_do_not_overflow_where_both_sides_point_one_way(int16_ops, filled, sign):
    matrix, x = torch.zeros(128, 640), torch.zeros(1, 640)
    matrix[:, :filled], x[:, :filled] = sign * (1 + torch.arange(128)[:, None] / 128), 1
    ours = product(int16_ops, x, matrix.bfloat16())
    torch.testing.assert_close(ours, x @ matrix.T, rtol=2**-12, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("weight_format", ["w16a16", "w8a16", "w8a8"])
def test_a_product_hides_no_nan_and_keeps_it_in_its_row(backends, value, weight_format):
    x = torch.zeros(3, 70)
    x[1, 41] = value
    out = product(backends[0], x, weights(40, 70)[0], weight_format)
    assert not out[1].isfinite().any()
    assert out[1].isnan().all() or weight_format != "w8a16"  # floats keep an infinity
    assert not out[::2].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_no_number_spoils_its_own_output(backends, value):
    matrix = weights(40, 70)[0]
    matrix[7, 41], matrix[8] = value, 0
    out = product(backends[0], torch.randn(3, 70), matrix)
    assert out.isfinite().all(0).tolist() == [index != 7 for index in range(40)]
    assert not out[:, 8].any()


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations_hold_at_huge_values(backends, product_error, activation):
    gated, scale = activation.startswith("gated"), Norm(torch.full((32,), 1e4), None, 1e-6)
    up, down = weights((1 + gated) * 32, 32), weights(32, 32)

    def make(ops):
        layer = Mlp(
            scale,
            ops.pack_linear(up, gated),
            ops.pack_linear(down),
            activation,
        )
        return lambda x: ops.mlp(x, layer)

    check(backends, make, torch.randn(5, 32), error=product_error)


@pytest.mark.parametrize("weight_format", get_args(WeightFormat))
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(variant, weight_format):
    torch.manual_seed(0)
    up, down, x = weights(200, 300), weights(300, 100), torch.randn(400, 300)
    before, results = norm(300, False), []
    for threads, rows in [(1, 400), *((3, rows) for rows in (*range(1, 14), 17, 50))]:
        ops = CpuBackend(variant, threads)
        layers = (
            ops.pack_linear(up, True, weight_format),
            ops.pack_linear(down, False, weight_format),
        )
        layer = Mlp(before, *layers, "gated_silu")
        results.append(ops.compile(ops.mlp, x, layer)(x, layer, filled=(rows, 400))[:rows])
    assert all(torch.equal(some, results[0][: len(some)]) for some in results[1:])


@pytest.mark.parametrize("weight_format", ["w16a16", "w8a16", "w8a8"])
def test_threads_that_come_late_multiply_no_earlier_rows(variant, weight_format):
    """Each thread packs a private tile. With four threads, some get no task of a product."""
    torch.manual_seed(0)
    up, down, x = weights(1024, 192), weights(192, 512), torch.randn(6, 192)
    before, graphs = norm(192, False), []
    for ops in CpuBackend(variant, 1), CpuBackend(variant, 4):
        layers = (
            ops.pack_linear(up, True, weight_format),
            ops.pack_linear(down, False, weight_format),
        )
        layer = Mlp(before, *layers, "gated_silu")
        graphs.append(partial(ops.compile(ops.mlp, x, layer), x, layer))
    for rows in [1, 2, 1, 6] * 25:
        x.normal_()
        alone, shared = (graph(filled=(rows, 6))[:rows] for graph in graphs)
        assert torch.equal(alone, shared)


def test_kernels_run_between_torchs_own_bfloat16_products(backends):
    """torch configures the AMX tile registers differently, on the same thread."""
    matrix, x = weights(150, 590)[0], torch.randn(40, 590)
    first = product(backends[0], x, matrix)
    theirs = x[:5].bfloat16() @ matrix.T
    assert torch.equal(product(backends[0], x, matrix), first)
    assert torch.equal(x[:5].bfloat16() @ matrix.T, theirs)
