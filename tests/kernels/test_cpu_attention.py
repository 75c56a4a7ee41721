"""The native kernels' packed attention, which the vision encoder runs over views."""

import pytest
import torch

from cpu_kernels import BYTES, ROUNDED, WITH_BYTES, check, ints, norm, rotations
from rig import finished
from vlm_server.kernels.cpu.backend import CpuBackend

either_format = pytest.mark.parametrize("weight_format", ["bf16", "w8a8"])


def bounds_of(lengths):
    lengths = torch.tensor(lengths)
    ends = lengths.cumsum(0)
    return ints(torch.stack([ends - lengths, ends], 1).repeat_interleave(lengths, 0))


@pytest.mark.parametrize(("head_dim", "rotated"), [(16, False), (64, False), (72, True)])
@pytest.mark.parametrize("lengths", [[1], [17, 4, 64], [300, 531]])
def test_packed_attention(backends, head_dim, rotated, lengths):
    rows, bounds = sum(lengths), bounds_of(lengths)
    qkv, rope = torch.randn(rows, 9 * head_dim), rotations(rows, head_dim) if rotated else None
    check(backends, lambda ops: ops.packed_attention, qkv, 3, rope, bounds, error=ROUNDED)


@pytest.mark.parametrize("head_dim", [16, 64, 72, 256])
@pytest.mark.parametrize("lengths", [[1], [17, 4, 64], [300, 531]])
def test_packed_attention_with_scores_in_bytes(backends, head_dim, lengths):
    rows = sum(lengths)
    inputs = torch.randn(rows, 9 * head_dim), 3, rotations(rows, head_dim), bounds_of(lengths)
    check(backends, lambda ops: ops.packed_attention, *inputs, "w8a8", error=BYTES)


@either_format
@pytest.mark.parametrize(("head_dim", "rotated"), [(64, True), (72, True), (24, False)])
def test_packed_attention_with_head_norms(backends, weight_format, head_dim, rotated):
    norms = tuple(norm(head_dim, False) for _ in range(3))
    qkv = torch.randn(531, 9, head_dim) * (0.1 + 5 * torch.rand(531, 9, 1))
    rope = rotations(531, head_dim) if rotated else None
    inputs = qkv.flatten(1), 3, rope, bounds_of([270, 9, 252]), weight_format, norms
    error = BYTES if weight_format == "w8a8" else ROUNDED
    check(backends, lambda ops: ops.packed_attention, *inputs, error=error)
    graph = backends[0].compile(backends[0].packed_attention, *inputs)
    assert torch.equal(finished(graph.run_resumable(*inputs)), graph(*inputs))


@pytest.mark.parametrize("slope", [-40, -0.3, 0.05, 0.3, 40])
def test_attention_follows_scores_that_drift_far_from_the_first(backends, slope):
    """Each score is the key's place times the slope and the query's own factor."""
    rows, places = 600, torch.arange(600)
    queries, keys, values = torch.zeros(rows, 64), torch.zeros(rows, 64), torch.randn(rows, 64)
    factors = (8 * slope * torch.rand(rows)).bfloat16().float()
    queries[:, 0], queries[:, 1] = 16 * factors, factors
    keys[:, 0], keys[:, 1] = places // 16, places % 16  # exact in bfloat16
    qkv, bounds = torch.cat([queries, keys, values], 1), bounds_of([rows])
    check(backends, lambda ops: ops.packed_attention, qkv, 1, None, bounds, error=ROUNDED)


def attention_errors(ops, qkv):
    """Returns the kernel's error, and the error of attention with bfloat16 inputs and weights."""

    def attention(queries, keys, values, rounded=lambda x: x):
        scores = queries @ keys.T / queries.shape[1] ** 0.5
        return rounded(scores.softmax(1)) @ values

    def coarse(x):
        return x.bfloat16().double()

    right = attention(*qkv.double().chunk(3, 1))
    usual = attention(*coarse(qkv).chunk(3, 1), coarse)
    return (one_view(ops, qkv) - right).norm(), (usual - right).norm()


def in_views(ops, qkv, lengths, weight_format="bf16"):
    inputs = qkv, 1, None, bounds_of(lengths), weight_format
    return ops.compile(ops.packed_attention, *inputs)(*inputs)


def one_view(ops, qkv, weight_format="bf16"):
    return in_views(ops, qkv, [len(qkv)], weight_format)


@pytest.mark.parametrize("weight_format", ["w16a16", "w8a16", "w8a8"])
def test_scores_are_in_bytes_only_where_products_are(backends, variant, weight_format):
    ops, qkv = backends[0], torch.randn(40, 192)
    is_rounded = not torch.equal(one_view(ops, qkv, weight_format), one_view(ops, qkv))
    assert is_rounded == (weight_format == "w8a8" and variant in WITH_BYTES)


def error_of_bytes(backends, qkv):
    ours, right = (one_view(ops, qkv, "w8a8") for ops in backends)
    return (ours - right).norm() / right.norm()


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_scores_in_bytes_agree_between_kv_tiles_of_other_scales(backends, size):
    qkv = torch.randn(700, 192)
    qkv[:256, 64:128] /= 4
    qkv[:, :64] *= size
    qkv[:, 64:128] /= size
    assert error_of_bytes(backends, qkv) < 2**-6


def test_long_keys_coarsen_the_bytes_of_their_own_kv_tile_alone(backends):
    qkv = torch.randn(600, 192)
    qkv[:, 0], qkv[:256, 64] = 1, -200  # no query attends to the first KV tile
    assert error_of_bytes(backends, qkv) < 2**-6


@pytest.mark.parametrize(("outlier", "partner"), [(5, 69), (69, 5)], ids=["query", "key"])
def test_scores_in_bytes_withstand_an_outlying_channel(backends, outlier, partner):
    qkv = torch.randn(600, 192)
    qkv[:, outlier], qkv[:, partner] = 30, 0
    assert error_of_bytes(backends, qkv) < 0.05  # without the Hadamard transform it is 0.07


@pytest.mark.parametrize("head_dim", [64, 72, 256])
@pytest.mark.parametrize("sharpness", [0.1, 1, 3, 30])
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_16_bit_attention_is_finer_than_bfloat16(int16_ops, head_dim, sharpness, size):
    factors = torch.tensor([sharpness * size, 1 / size, size]).repeat_interleave(head_dim)
    ours, usual = attention_errors(int16_ops, torch.randn(700, 3 * head_dim) * factors)
    assert ours < usual / 2


@pytest.mark.parametrize("lead", [4, 8, 10, 12])
def test_16_bit_attention_keeps_the_many_keys_behind_one_that_leads(int16_ops, lead):
    qkv = torch.randn(4000, 192)
    qkv[:, 0], qkv[:, 64], qkv[:, 128:] = 8, 0, qkv[:, 128:] + 1
    qkv[3, 64], qkv[3, 128:] = lead, -qkv[3, 128:]
    ours, usual = attention_errors(int16_ops, qkv)
    assert ours < usual


@pytest.mark.parametrize("keys", [256, 1024])
@pytest.mark.parametrize("lead", [8, 10, 10.5, 12, 16])
@pytest.mark.parametrize("value", [0, 0.01, -1])
def test_the_keys_far_behind_a_sink_keep_their_weight(int16_ops, keys, lead, value):
    qkv = torch.zeros(keys, 192)
    qkv[:, 0], qkv[3, 64], qkv[:, 128:], qkv[3, 128:] = 8, lead, 1, value
    probs = qkv[:, 64].double().softmax(0)
    error = one_view(int16_ops, qkv) - probs @ qkv[:, 128].double()
    assert error.abs().max() < 2**-9 * (probs @ qkv[:, 128].double().abs())


@either_format
def test_a_long_view_has_the_same_bits_beside_others_and_on_any_threads(variant, weight_format):
    torch.manual_seed(0)
    ops, qkv = CpuBackend(variant, 3), torch.randn(831, 192)
    beside = in_views(ops, qkv, [300, 531], weight_format)[300:]
    assert torch.equal(beside, one_view(CpuBackend(variant, 1), qkv[300:].clone(), weight_format))


@pytest.mark.parametrize("column", [5, 69, 133], ids=["query", "key", "value"])
@pytest.mark.parametrize("rows", [slice(7, 8), slice(None)], ids=["token", "channel"])
@pytest.mark.parametrize("factor", [50, 300, 1e4, 1e6])
def test_16_bit_attention_withstands_outliers(int16_ops, column, rows, factor):
    qkv = torch.randn(600, 192)
    qkv[rows, column] *= factor
    ours, usual = attention_errors(int16_ops, qkv)
    assert ours < usual


@pytest.mark.parametrize("factor", [100, 1e5, 1e-5])
def test_16_bit_attention_withstands_opposite_outliers_in_queries_and_keys(int16_ops, factor):
    qkv = torch.randn(600, 192)
    qkv[:, [5, 64 + 9]] *= factor
    qkv[:, [9, 64 + 5]] /= factor
    ours, usual = attention_errors(int16_ops, qkv)
    assert ours < usual / 2


def test_attention_takes_keys_and_values_whose_squares_overflow(backends):
    qkv = torch.randn(300, 192) * torch.tensor([1e-20, 1e20, 1e20]).repeat_interleave(64)
    check(backends, lambda ops: ops.packed_attention, qkv, 1, None, bounds_of([300]), error=ROUNDED)


@pytest.mark.parametrize("huge", [slice(64, 128), slice(128, 192), 133], ids=str)
@pytest.mark.parametrize("factor", [100, 1e3, 1e6])
def test_a_huge_token_that_no_query_attends_to_costs_no_accuracy(int16_ops, huge, factor):
    qkv = torch.randn(600, 192)
    qkv[:, 0], qkv[7, 64] = 8, -100
    qkv[7, huge] *= factor
    ours, usual = attention_errors(int16_ops, qkv)
    assert ours < usual


def test_a_head_with_a_huge_value_leaves_the_other_heads_bits_alone(int16_ops):
    qkv, bounds = torch.randn(300, 9 * 64), bounds_of([300])
    graph = int16_ops.compile(int16_ops.packed_attention, qkv, 3, None, bounds)
    before = graph(qkv, 3, None, bounds).view(300, 3, 64)
    qkv[7, 7 * 64 + 5] = 1e6
    after = graph(qkv, 3, None, bounds).view(300, 3, 64)
    assert torch.equal(after[:, ::2], before[:, ::2])
    torch.testing.assert_close(after[:, 1, 6:], before[:, 1, 6:], rtol=0, atol=ROUNDED)


@pytest.mark.parametrize("head_dim", [16, 256])
@pytest.mark.parametrize("opposed", [0, 1, 128])
@pytest.mark.parametrize("size", [0, 1, 1e6])
@either_format
def test_attention_does_not_overflow_where_all_point_one_way(
    backends, head_dim, opposed, size, weight_format
):
    qkv = torch.full((512, 3 * head_dim), 1.0)
    qkv[:opposed, head_dim : 2 * head_dim] = -1
    qkv[:, :head_dim] *= size
    out = one_view(backends[0], qkv, weight_format)
    torch.testing.assert_close(out, qkv[:, -head_dim:], rtol=ROUNDED, atol=0)


@pytest.mark.parametrize("column", [5, 69, 133], ids=["query", "key", "value"])
@pytest.mark.parametrize("row", [7, 299])
@either_format
def test_attention_hides_no_nan_and_keeps_it_in_its_view(backends, column, row, weight_format):
    ops, qkv = backends[0], torch.randn(340, 192)
    qkv[row, column] = torch.nan
    out = in_views(ops, qkv, [300, 40], weight_format)
    assert out[row, 5].isnan()
    assert out[300:].isfinite().all()
