"""The native kernels' products with four-bit, eight-bit and FP8 weights."""

import pytest
import torch

from cpu_kernels import EXACT, KINDS, ROUNDED, norm, rounded, stored, weights
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.layout import PackedFormat
from vlm_server.kernels.layers import Experts, FloatWeights, Mlp, QuantizedWeights
from vlm_server.kernels.quantization import to_int4
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.reference.functions import apply_norm

INT16 = 2**-11
BYTE_GROUPS = 2**-5


def in_columns(x, given):
    if given.input_order is None:
        return torch.nn.functional.pad(x, (0, given.values.shape[1] - given.inputs))
    return x[:, given.input_order] * (given.input_order >= 0)


def as_floats(given):
    return FloatWeights(given.columns() @ in_columns(torch.eye(given.inputs), given).T, given.bias)


def assert_near(ours, right, error):
    torch.testing.assert_close(ours, right, rtol=0, atol=error * right.abs().max().item())


def product(ops, x, layer, before=None):
    return ops.compile(lambda x: ops.linear(x, layer, before), x)(x)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("outputs", "inputs", "group_size", "reordered"),
    [
        (1, 1, 32, False),
        (33, 96, 32, False),
        (150, 590, 64, False),
        (70, 300, 128, False),
        (40, 160, 160, False),
        (40, 200, 32, True),
        (40, 256, 128, True),
    ],
)
def test_linear(backends, kind, outputs, inputs, group_size, reordered):
    ops, given = backends[0], stored(kind, outputs, inputs, group_size, True, reordered)
    layer = ops.pack_linear(given)
    for rows in 1, 5, 12, 13, 700:
        x = torch.randn(rows, inputs)
        columns, error = in_columns(x, given), ROUNDED
        if layer.layout == PackedFormat.GROUPED_A8:
            group = 32 if group_size % 64 else 64
            # Activations that are already integers times a scale leave no tie to round.
            columns = rounded(columns, group, lambda some: some.abs().amax(1, True) / 127)
            x, error = columns @ in_columns(torch.eye(inputs), given).T, EXACT
        elif layer.layout in (PackedFormat.GROUPED_A16, PackedFormat.W8A16):
            error = INT16
        assert_near(product(ops, x, layer), columns @ given.columns().T + given.bias, error)


@pytest.mark.parametrize("kind", KINDS)
def test_the_norm_comes_before_the_reordering(backends, kind):
    ops, given = backends[0], stored(kind, 40, 200, reordered=True)
    x, before = 3 + torch.randn(9, 200), norm(200, True)
    right = apply_norm(x, before) @ as_floats(given).matrix.T
    assert_near(product(ops, x, ops.pack_linear(given), before), right, BYTE_GROUPS)


def test_every_fp8_value_is_kept(backends):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes[codes & 0x7F != 0x7F].view(torch.float8_e4m3fn)[:, None].expand(-1, 64)
    given = QuantizedWeights(values.contiguous(), 8, torch.ones(len(values), 1), None, 64)
    ours = product(backends[0], torch.eye(64)[[0, 37]], backends[0].pack_linear(given))
    torch.testing.assert_close(ours, values.float().T[:2], rtol=2**-14, atol=0)


def test_x86_vector_kernels_multiply_fp8_as_integers(backends, variant):
    expected = PackedFormat.GROUPED_A16 if variant.startswith("avx") else PackedFormat.BF16
    assert backends[0].pack_linear(stored("fp8", 150, 256, 128)).layout == expected


@pytest.mark.parametrize("factor", [0, 1e-18, -1])
def test_an_fp8_group_may_have_any_scale(backends, factor):
    given, x = stored("fp8", 150, 384, 128), torch.randn(5, 384)
    given.scales[:, 1] *= factor
    ours = product(backends[0], x, backends[0].pack_linear(given))
    assert_near(ours, x @ given.columns().T, ROUNDED)


def test_fp8_values_beside_the_largest_are_within_a_128th(backends):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes[codes & 0x7F != 0x7F].view(torch.float8_e4m3fn).float()
    # Each row has one value, and 448 in another column than the row before.
    matrix = values[:, None, None].where(torch.eye(64) == 0, 448).flatten(0, 1)
    scales = torch.ones(len(matrix), 1)
    given = QuantizedWeights(matrix.to(torch.float8_e4m3fn), 8, scales, None, 64)
    layer = backends[0].pack_linear(given)
    right = (matrix * 64).round() / 64 if layer.layout == PackedFormat.GROUPED_A16 else matrix
    for rows in 1, 6, 12, 64:
        ours = product(backends[0], torch.eye(64)[:rows], layer)
        torch.testing.assert_close(ours, right.T[:rows], rtol=2**-20, atol=0)


@pytest.mark.parametrize("group_size", [32, 96, 128])
def test_fp8_padding_and_empty_groups_cost_no_precision(backends, group_size):
    given, x = stored("fp8", 70, 200, group_size), torch.randn(5, 200)
    values = given.values.float() / 1024
    values[:, 200:], values[3, :group_size] = 448, 0
    given = given._replace(values=values.to(torch.float8_e4m3fn))
    layer = backends[0].pack_linear(given)
    error = INT16 if layer.layout == PackedFormat.GROUPED_A16 else ROUNDED
    assert_near(product(backends[0], x, layer), x @ given.columns()[:, :200].T, error)


def test_fp8_rows_with_outliers_of_their_own_are_widened(backends):
    given, x = stored("fp8", 256, 256, 128), torch.randn(5, 256)
    given.values[:64, 7] = (given.values[:64, 7].float() / 4096).to(torch.float8_e4m3fn)
    x[:, 7] *= 4096
    layer = backends[0].pack_linear(given)
    assert layer.layout == PackedFormat.BF16
    assert_near(product(backends[0], x, layer)[:, :64], x @ given.columns()[:64].T, 2**-7)


def test_small_fp8_weights_of_an_outlier_input_are_kept(backends):
    given, x = stored("fp8", 150, 256, 128), torch.randn(5, 256)
    given.values[:, 7] = (given.values[:, 7].float() / 4096).to(torch.float8_e4m3fn)
    x[:, 7] *= 4096
    ours = product(backends[0], x, backends[0].pack_linear(given))
    assert_near(ours, x @ given.columns().T, 2**-7)


@pytest.mark.parametrize(
    ("kind", "value"), [("uint4", 15), ("uint8", 255), ("fp8", 448), ("fp8", 256), ("fp8", 240)]
)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("group_size", [32, 128])
def test_the_largest_sums_do_not_overflow(backends, kind, value, sign, group_size):
    given = stored(kind, 40, 256, group_size)
    given.values.fill_(value)
    if given.zero_points is not None:
        given.zero_points.zero_()
    x = torch.full((1, 256), float(sign))
    assert_near(
        product(backends[0], x, backends[0].pack_linear(given)), x @ given.columns().T, 2**-8
    )


@pytest.mark.parametrize("rows", [1, 60])
@pytest.mark.parametrize("signs", [(1, 1, 1, 1), (1, 1, -1, -1), (-1, -1, 1, 1), (1, -1, 1, -1)])
def test_four_bit_sums_that_fill_int16_are_exact(backends, rows, signs):
    given = stored("uint4", 40, 256)
    patterns = torch.tensor([[0] * 4, [15] * 4, [0, 15] * 2, [15, 0] * 2, [0, 0, 15, 15]])
    given.values.copy_(patterns.repeat(8, 64))
    x = torch.tensor(signs, dtype=torch.float32).repeat(rows, 64)
    if (layer := backends[0].pack_linear(given)).layout != PackedFormat.GROUPED_A8:
        pytest.skip("these kernels widen four bits to bfloat16, and have no integer sums")
    assert_near(product(backends[0], x, layer), x @ given.columns().T, EXACT)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_keep_their_size(backends, kind):
    layer = backends[0].pack_linear(stored(kind, 64, 1024, 128))
    scales = layer.scales if layer.layout == PackedFormat.W8A16 else layer.group_scales
    bits = 4 if kind == "uint4" else 8
    assert 8 * (layer.weight.nbytes + scales.nbytes) == 64 * 1024 * (bits + 0.25)


def test_w8a16_takes_only_bytes_that_it_holds_exactly(backends, variant):
    ops, given = backends[0], stored("int8", 40, 256, 128)
    if variant not in ("avx2", "avx512"):
        pytest.skip("these kernels never take a checkpoint's weights as W8A16")
    layer = ops.pack_linear(given)
    assert layer.layout == PackedFormat.W8A16
    torch.testing.assert_close(product(ops, torch.eye(256), layer), given.columns().T)
    finer = given._replace(scales=given.scales * (1 + 2**-10))
    shifted = given._replace(zero_points=given.zero_points - 1)
    assert {ops.pack_linear(each).layout for each in (finer, shifted)} == {PackedFormat.GROUPED_A16}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_product_hides_no_nan_and_keeps_it_in_its_row(backends, kind, value):
    x = torch.zeros(3, 70)
    x[1, 41] = value
    out = product(backends[0], x, backends[0].pack_linear(stored(kind, 40, 70)))
    assert not out[1].isfinite().any()
    assert not out[::2].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("group_size", "reordered"), [(32, False), (32, True), (64, False)])
def test_an_mlp_is_right_with_the_same_bits_in_any_batch(variant, kind, group_size, reordered):
    torch.manual_seed(0)
    shapes = (200, 300), (300, 100)
    up, down = (stored(kind, *shape, group_size, True, reordered) for shape in shapes)
    x, before, results = torch.randn(400, 300), norm(300, False), []
    for threads, counts in (1, [400]), (3, [1, 2, 8, 12, 13, 50]):
        ops = CpuBackend(variant, threads)
        layer = Mlp(before, ops.pack_linear(up, True), ops.pack_linear(down), "gated_silu")
        graph = ops.compile(ops.mlp, x, layer)
        results += [graph(x, layer, filled=(rows, 400))[:rows].clone() for rows in counts]
    assert all(torch.equal(some, results[0][: len(some)]) for some in results[1:])
    plain = ReferenceBackend(torch.float32)
    layers = (plain.pack_linear(as_floats(each)) for each in (up, down))
    assert_near(results[0], plain.mlp(x, Mlp(before, *layers, "gated_silu")), BYTE_GROUPS)


@pytest.mark.parametrize("kind", KINDS)
def test_experts(backends, kind):
    count, width, inner = 4, 128, 96
    up, down = stored(kind, 2 * count * inner, width), stored(kind, count * width, inner, 32)
    # Rounding cannot change which experts this router chooses.
    router = FloatWeights(torch.zeros(count, width), torch.tensor([0.0, 2, -1, 1]))
    x, before = torch.randn(20, width), norm(width, False)

    def run(ops, up, down):
        packed = ops.pack_table(up, True, "bf16"), ops.pack_table(down, False, "bf16")
        layer = Experts(before, ops.pack_linear(router), *packed, 2)
        return ops.compile(lambda x: ops.experts(x, layer), x)(x)

    right = run(ReferenceBackend(torch.float32), as_floats(up), as_floats(down))
    assert_near(run(backends[0], up, down), right, BYTE_GROUPS)


@pytest.mark.parametrize("kind", KINDS)
def test_experts_have_the_same_bits_in_any_batch(variant, kind):
    torch.manual_seed(0)
    count, width, inner = 4, 128, 96
    up, down = stored(kind, 2 * count * inner, width), stored(kind, count * width, inner, 32)
    x, before, results = torch.randn(200, width), norm(width, False), []
    router = weights(count, width)
    for threads, counts in (1, [200]), (3, [1, 2, 8, 13, 50]):
        ops = CpuBackend(variant, threads)
        layer = Experts(before, ops.pack_linear(router), *ops.pack_experts(up, down, "bf16"), 2)
        graph = ops.compile(ops.experts, x, layer)
        results += [graph(x, layer, filled=(rows, 200))[:rows].clone() for rows in counts]
    assert all(torch.equal(some, results[0][: len(some)]) for some in results[1:])


def relative_error(ours, right):
    return float((ours - right).norm() / right.norm())


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_the_search_beats_rounding_to_each_groups_range(size):
    torch.manual_seed(0)
    matrix = torch.randn(100, 640)
    groups = matrix.view(-1, 64)
    lowest, highest = groups.aminmax(dim=1, keepdim=True)
    step = (highest - lowest) / 15
    plain = relative_error(((groups - lowest) / step).round() * step + lowest, groups)
    assert (
        relative_error(to_int4(FloatWeights(size * matrix)).columns() / size, matrix) < 0.96 * plain
    )


@pytest.mark.parametrize("value", [0, 0.5, -3])
def test_equal_weights_survive_rounding_to_four_bits(value):
    matrix = torch.full((2, 128), float(value))
    ours = to_int4(FloatWeights(matrix)).columns()
    torch.testing.assert_close(ours, matrix, rtol=2**-6, atol=1e-30)


@pytest.mark.parametrize("outlier", [1, 1e4, 1e-5])
@pytest.mark.parametrize(("weight_format", "error"), [("w4a8", 0.095), ("w8a8_grouped", 0.012)])
def test_rounding_at_load_withstands_an_outlier(backends, outlier, weight_format, error):
    ops, matrix, x = backends[0], weights(150, 590).matrix, torch.randn(9, 590)
    x[:, 5] *= outlier
    matrix[:, 5] /= outlier
    ours = product(ops, x, ops.pack_linear(FloatWeights(matrix), weight_format=weight_format))
    assert relative_error(ours, x @ matrix.float().T) < error
