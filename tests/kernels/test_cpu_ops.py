"""The native kernels against the reference ops, on the same bfloat16 weights."""

from collections import Counter

import pytest
import torch

from rig import Rig, finished
from vlm_server.kernels.backend import Mlp, Norm, Rotary
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.packing import Format
from vlm_server.kernels.quantization import GROUP, to_int16
from vlm_server.kernels.reference.backend import ReferenceBackend

WITH_INT16 = "avx2", "avx512", "avx512_vnni"
FP8 = torch.float8_e4m3fn
ROWS = [1, 2, 3, 5, 8, 9, 12, 13, 17, 50]
ROUNDED = 2**-6  # a few roundings to bfloat16, relative to the largest value
BYTES = 2**-5  # likewise, to bytes
EXACT = 2e-5
TIES = 2**-14  # float noise may tip a rounding to 16 bits by one step


class Reference(ReferenceBackend):
    """Where the kernels multiply integers, it first rounds as they do."""

    def __init__(self, variant):
        super().__init__(torch.float32)
        self._has_int16 = variant in WITH_INT16

    def pack_linear(self, weight, bias, gated=False, rounding="nothing"):
        if not (self._has_int16 and rounding == "finely"):
            return super().pack_linear(weight, bias, gated, rounding)
        integers, scales = to_int16(weight)
        layer = super().pack_linear(integers[:, : weight.shape[1]] * scales.float(), bias)
        return layer._replace(layout=Format.INT16)

    def _product(self, x, layer):
        if layer.scales is not None:
            x = rounded(x, GROUP, lambda some: some.abs().amax(1, True) / 32512)
        elif layer.layout == Format.INT16:
            x = rounded(x, GROUP, lambda some: some.norm(dim=1, keepdim=True) / 32700)
        return super()._product(x, layer)


def rounded(x, group, scale_of):
    groups = [(some, scale_of(some)) for some in x.split(group, 1)]
    return torch.cat([(some / scale).nan_to_num().round() * scale for some, scale in groups], 1)


@pytest.fixture
def backends(variant):
    torch.manual_seed(0)
    return CpuBackend(variant, 3), Reference(variant)


@pytest.fixture
def int16_ops(variant):
    if variant not in WITH_INT16:
        pytest.skip("these kernels multiply bfloat16")
    torch.manual_seed(0)
    return CpuBackend(variant, 2)


@pytest.fixture
def product_error(variant):
    """The BF16 instruction rounds a product's activations, and the reference does not."""
    return ROUNDED if variant in ("avx512_bf16", "amx") else EXACT


def weights(outputs, inputs, bias=True):
    matrix = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    return matrix, torch.randn(outputs).bfloat16() if bias else None


def norm(width, bias):
    return Norm(1 + torch.randn(width) / 4, torch.randn(width) if bias else None, 1e-5)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def rotations(rows, head_dim):
    angles = 7 * torch.rand(rows, head_dim // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def check(backends, make_function, *inputs, error=EXACT):
    ours, right = (ops.compile(make_function(ops), *inputs)(*inputs) for ops in backends)
    torch.testing.assert_close(ours, right, rtol=0, atol=error * right.abs().max().item())


@pytest.mark.parametrize("rows", [*ROWS, 700])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (96, 64), (150, 590), (1100, 40)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rounding", ["nothing", "finely", "weights"])
def test_linear(backends, product_error, rows, outputs, inputs, bias, rounding):
    given = weights(outputs, inputs, bias)

    def make(ops):
        layer = ops.pack_linear(*given, rounding=rounding)
        return lambda x, residual: ops.linear(x, layer, residual=residual)

    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
    check(backends, make, x, residual, error=EXACT if rounding == "weights" else product_error)


@pytest.mark.parametrize(("width", "pieces"), [(75, 1), (48, 4)])
@pytest.mark.parametrize("bias", [False, True], ids=["rms", "layer"])
def test_norm_before_linear(backends, product_error, width, pieces, bias):
    given, before = weights(40, width * pieces), norm(width, bias)

    def make(ops):
        layer = ops.pack_linear(*given)
        return lambda x: ops.linear(x, layer, before)

    check(backends, make, 3 + 5 * torch.randn(9, width * pieces), error=product_error)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("hidden", [7, 48, 172])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "gated_silu"])
@pytest.mark.parametrize("rounding", ["nothing", "finely", "weights", "both"])
def test_mlp(backends, product_error, rows, hidden, activation, rounding):
    gated = activation == "gated_silu"
    up, down, before = weights((1 + gated) * hidden, 52), weights(52, hidden), norm(52, not gated)

    def make(ops):
        layers = ops.pack_linear(*up, gated, rounding), ops.pack_linear(*down, False, rounding)
        return lambda x: ops.mlp(x, Mlp(before, *layers, activation), x)

    errors = {"finely": max(TIES, product_error), "weights": TIES, "both": BYTES}
    check(backends, make, torch.randn(rows, 52), error=errors.get(rounding, product_error))


@pytest.mark.parametrize("rows", [1, 13, 700])
@pytest.mark.parametrize("inputs", [7, 590])
def test_a_product_of_bytes_withstands_an_outlier(backends, rows, inputs):
    given, x = weights(150, inputs), torch.randn(rows, inputs)
    x[:, 3] += 30
    given[0][:, 3] = 0
    layers = [ops.pack_linear(*given, rounding="both") for ops in backends]
    if layers[0].layout != Format.TWINS:
        pytest.skip("these kernels do not multiply bytes")
    ours, right = (
        ops.compile(ops.linear, x, layer)(x, layer)
        for ops, layer in zip(backends, layers, strict=True)
    )
    assert (ours - right).square().mean().sqrt() < 0.055  # with no spreading it is 0.07


@pytest.mark.parametrize("rows", [1, 13])
def test_int8_weights_withstand_an_outlier_in_another_group(backends, rows):
    given, x = weights(150, 590), torch.randn(rows, 590)
    x[:, 64:128], given[0][:, 64:128] = 1e6, 0

    def make(ops):
        layer = ops.pack_linear(*given, rounding="weights")
        return lambda x: ops.linear(x, layer)

    check(backends, make, x)


def product(ops, x, matrix, rounding="finely"):
    layer = ops.pack_linear(matrix, None, rounding=rounding)
    return ops.compile(ops.linear, x, layer)(x, layer)


@pytest.mark.parametrize("rounding", ["nothing", "finely", "weights", "both"])
@pytest.mark.parametrize("shape", [(64, 128), (40, 70)])
def test_weights_may_lie_in_either_order(backends, rounding, shape):
    ops, matrix, x = backends[0], weights(*shape)[0], torch.randn(3, shape[1])
    turned = matrix.T.contiguous().T
    assert torch.equal(product(ops, x, turned, rounding), product(ops, x, matrix, rounding))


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


def test_an_outlier_of_100_leaves_its_neighbours_finer_than_bfloat16_would(int16_ops):
    x, matrix = torch.randn(50, 64), weights(150, 64)[0]
    x[:, 5], matrix[:, 5] = 100, 0
    right, usual = x @ matrix.float().T, x.bfloat16().float() @ matrix.float().T
    ours = product(int16_ops, x, matrix)
    assert (ours - right).norm() < (usual - right).norm()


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
    assert layouts[Format.INT16] > layouts[Format.BF16] > 0


@pytest.mark.parametrize("filled", [1, 2, 4, 5, 63, 64, 640])
@pytest.mark.parametrize("sign", [1, -1])
def test_16_bit_sums_do_not_overflow_where_both_sides_point_one_way(int16_ops, filled, sign):
    matrix, x = torch.zeros(128, 640), torch.zeros(1, 640)
    matrix[:, :filled], x[:, :filled] = sign * (1 + torch.arange(128)[:, None] / 128), 1
    ours = product(int16_ops, x, matrix.bfloat16())
    torch.testing.assert_close(ours, x @ matrix.T, rtol=2**-12, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("rounding", ["finely", "weights"])
def test_a_product_hides_no_nan_and_keeps_it_in_its_row(backends, value, rounding):
    x = torch.zeros(3, 70)
    x[1, 41] = value
    out = product(backends[0], x, weights(40, 70)[0], rounding)
    assert not out[1].isfinite().any()
    assert out[1].isnan().all() or rounding == "finely"  # floats keep an infinity
    assert not out[::2].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_no_number_spoils_its_own_output(backends, value):
    matrix = weights(40, 70)[0]
    matrix[7, 41], matrix[8] = value, 0
    out = product(backends[0], torch.randn(3, 70), matrix)
    assert out.isfinite().all(0).tolist() == [index != 7 for index in range(40)]
    assert not out[:, 8].any()


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "gated_silu"])
def test_activations_hold_at_huge_values(backends, product_error, activation):
    gated, scale = activation == "gated_silu", Norm(torch.full((32,), 1e4), None, 1e-6)
    up, down = weights((1 + gated) * 32, 32), weights(32, 32)

    def make(ops):
        layer = Mlp(scale, ops.pack_linear(*up, gated), ops.pack_linear(*down), activation)
        return lambda x: ops.mlp(x, layer)

    check(backends, make, torch.randn(5, 32), error=product_error)


@pytest.mark.parametrize("mixed", [1, 4])
@pytest.mark.parametrize("rounding", ["nothing", "finely", "weights"])
def test_embed(backends, mixed, rounding):
    given = weights(101, 43, bias=False)

    def make(ops):
        table = ops.pack_linear(*given, rounding=rounding)
        return lambda ids, shares, residual: ops.embed(table, ids, shares, residual)

    ids, shares = ints(torch.randint(101, (70, mixed))), torch.rand(70, mixed).round(decimals=1)
    check(backends, make, ids, shares, torch.randn(70, 43))


def test_add(backends):
    check(backends, lambda ops: ops.add, torch.randn(70, 19), torch.randn(70, 19))


def test_rotations_far_into_a_context(backends):
    rotary = Rotary(1 / 5e6 ** torch.linspace(0, 1, 18), ints(torch.randint(3, (18,))))
    check(backends, lambda ops: ops.rotations, ints(torch.randint(262_144, (40, 3))), rotary)


@pytest.mark.parametrize(("head_dim", "rotated"), [(16, False), (64, False), (72, True)])
@pytest.mark.parametrize("lengths", [[1], [17, 4, 64], [300, 531]])
def test_packed_attention(backends, head_dim, rotated, lengths):
    rows, ends = sum(lengths), torch.tensor(lengths).cumsum(0)
    bounds = torch.stack([ends - torch.tensor(lengths), ends], 1)
    bounds = ints(bounds.repeat_interleave(torch.tensor(lengths), 0))
    qkv, turns = torch.randn(rows, 9 * head_dim), rotations(rows, head_dim) if rotated else None
    check(backends, lambda ops: ops.packed_attention, qkv, 3, turns, bounds, error=ROUNDED)


@pytest.mark.parametrize("slope", [-40, -0.3, 0.05, 0.3, 40])
def test_attention_follows_scores_that_drift_far_from_the_first(backends, slope):
    """Each score is the key's place times the slope and the query's own factor."""
    rows, places = 600, torch.arange(600)
    queries, keys, values = torch.zeros(rows, 64), torch.zeros(rows, 64), torch.randn(rows, 64)
    factors = (8 * slope * torch.rand(rows)).bfloat16().float()
    queries[:, 0], queries[:, 1] = 16 * factors, factors
    keys[:, 0], keys[:, 1] = places // 16, places % 16  # exact in bfloat16
    qkv, bounds = torch.cat([queries, keys, values], 1), ints([[0, rows]] * rows)
    check(backends, lambda ops: ops.packed_attention, qkv, 1, None, bounds, error=ROUNDED)


def attention_errors(ops, qkv):
    """Ours, and that of rounding the inputs and the weights to bfloat16."""

    def attention(queries, keys, values, rounded=lambda x: x):
        scores = queries @ keys.T / queries.shape[1] ** 0.5
        return rounded(scores.softmax(1)) @ values

    def coarse(x):
        return x.bfloat16().double()

    right = attention(*qkv.double().chunk(3, 1))
    usual = attention(*coarse(qkv).chunk(3, 1), coarse)
    return (one_view(ops, qkv) - right).norm(), (usual - right).norm()


def one_view(ops, qkv):
    inputs = qkv, 1, None, ints([[0, len(qkv)]] * len(qkv))
    return ops.compile(ops.packed_attention, *inputs)(*inputs)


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
@pytest.mark.parametrize("lead", [8, 10, 10.5, 12])
def test_a_sink_with_no_value_costs_at_most_half_a_step_of_each_weight(int16_ops, keys, lead):
    qkv = torch.zeros(keys, 192)
    qkv[:, 0], qkv[3, 64], qkv[:, 128:], qkv[3, 128:] = 8, lead, 1, 0
    right = 1 - qkv[:, 64].softmax(0)[3]
    assert (one_view(int16_ops, qkv) - right).abs().max() < 256 * 2**-15


def test_a_long_view_has_the_same_bits_beside_others_and_on_any_threads(variant):
    torch.manual_seed(0)
    ops, qkv = CpuBackend(variant, 3), torch.randn(831, 192)
    inputs = qkv, 1, None, ints([[0, 300]] * 300 + [[300, 831]] * 531)
    beside = ops.compile(ops.packed_attention, *inputs)(*inputs)[300:]
    assert torch.equal(beside, one_view(CpuBackend(variant, 1), qkv[300:].clone()))


@pytest.mark.parametrize("column", [5, 69, 133], ids=["query", "key", "value"])
@pytest.mark.parametrize("rows", [slice(7, 8), slice(None)], ids=["token", "channel"])
def test_16_bit_attention_withstands_outliers_of_50(int16_ops, column, rows):
    qkv = torch.randn(600, 192)
    qkv[rows, column] *= 50
    ours, usual = attention_errors(int16_ops, qkv)
    assert ours < usual


@pytest.mark.parametrize("head_dim", [16, 256])
@pytest.mark.parametrize("opposed", [0, 1, 128])
@pytest.mark.parametrize("size", [0, 1, 1e6])
def test_attention_does_not_overflow_where_all_point_one_way(backends, head_dim, opposed, size):
    qkv = torch.full((512, 3 * head_dim), 1.0)
    qkv[:opposed, head_dim : 2 * head_dim] = -1
    qkv[:, :head_dim] *= size
    torch.testing.assert_close(one_view(backends[0], qkv), qkv[:, -head_dim:], rtol=ROUNDED, atol=0)


@pytest.mark.parametrize("column", [5, 69, 133], ids=["query", "key", "value"])
@pytest.mark.parametrize("row", [7, 299])
def test_attention_hides_no_nan_and_keeps_it_in_its_view(backends, column, row):
    ops, qkv = backends[0], torch.randn(340, 192)
    qkv[row, column] = torch.nan
    inputs = qkv, 1, None, ints([[0, 300]] * 300 + [[300, 340]] * 40)
    out = ops.compile(ops.packed_attention, *inputs)(*inputs)
    assert out[row, 5].isnan()
    assert out[300:].isfinite().all()


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (2, 2, 128), (5, 1, 48)])
@pytest.mark.parametrize("page_size", [16, 48])
@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_cached_attention_in_chunks(
    backends, heads, kv_heads, head_dim, page_size, normalised, fp8
):
    norms = (norm(head_dim, False), norm(head_dim, False)) if normalised else None
    table = ints(torch.randperm(60)).view(2, 30)
    caches = {
        ops: ops.new_kv_cache(60, kv_heads, page_size, head_dim, FP8 if fp8 else ops.dtype)
        for ops in backends
    }
    caches[backends[0]].fill_(torch.nan)  # what a page's last owner left must not matter

    def make(ops):
        def attend(qkv, turns, slots, table, starts):
            queries = ops.rotate_and_cache(qkv, norms, turns, caches[ops], slots)
            return ops.paged_attention(queries, caches[ops], table, starts)

        return attend

    start = 0
    for tokens in (1, 20, 1, 260, 1, 1):
        places = torch.arange(start, start + tokens)
        slots = ints(table[:, places // page_size] * page_size + places % page_size).flatten()
        qkv = torch.randn(2 * tokens, (heads + 2 * kv_heads) * head_dim)
        turns = rotations(2 * tokens, head_dim)
        check(backends, make, qkv, turns, slots, table, ints([start] * 2), error=ROUNDED)
        start += tokens


def test_decoding_at_uneven_lengths_up_to_a_full_page_table(backends):
    starts, pages = [0, 15, 255, 256, 703], 44
    table = ints(torch.randperm(len(starts) * pages)).view(-1, pages)
    slots = ints(table[:, :, None] * 16 + torch.arange(16)).flatten()
    qkv, turns = torch.randn(len(slots), 4 * 64), rotations(len(slots), 64)

    def make(ops):
        cache = ops.new_kv_cache(table.numel(), 1, 16, 64, ops.dtype)

        def attend(qkv, turns, slots, queries, table, starts):
            ops.rotate_and_cache(qkv, None, turns, cache, slots)
            return ops.paged_attention(queries, cache, table, starts)

        return attend

    queries = torch.randn(len(starts), 2 * 64)
    check(backends, make, qkv, turns, slots, queries, table, ints(starts), error=ROUNDED)


@pytest.mark.parametrize("rounding", ["nothing", "finely", "weights"])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(variant, rounding):
    torch.manual_seed(0)
    up, down, x = weights(200, 300), weights(300, 100), torch.randn(400, 300)
    before, results = norm(300, False), []
    for threads, rows in [(1, 400), *((3, rows) for rows in ROWS)]:
        ops = CpuBackend(variant, threads)
        layers = ops.pack_linear(*up, True, rounding), ops.pack_linear(*down, False, rounding)
        layer = Mlp(before, *layers, "gated_silu")
        results.append(ops.compile(ops.mlp, x, layer)(x, layer, filled=(rows, 400))[:rows])
    assert all(torch.equal(some, results[0][: len(some)]) for some in results[1:])


def test_kernels_run_between_torchs_own_bfloat16_products(backends):
    """Which set the matrix unit up in their own way, on the same thread."""
    matrix, x = weights(150, 590)[0], torch.randn(40, 590)
    first = product(backends[0], x, matrix)
    theirs = x[:5].bfloat16() @ matrix.T
    assert torch.equal(product(backends[0], x, matrix), first)
    assert torch.equal(x[:5].bfloat16() @ matrix.T, theirs)


def test_an_fp8_cache_gives_back_what_torch_would_round_to(variant):
    ops, exact = CpuBackend(variant, 2), torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties, huge = (exact[1:] + exact[:-1]) / 2, torch.tensor([449, 1e9, torch.inf])
    values = torch.cat([exact, ties, huge, ties * 1.001, ties * 0.999, torch.zeros(4)])
    values = torch.cat([values, -values]).view(-1, 64)
    cache, pages = ops.new_kv_cache(16, 1, 16, 64, FP8), ints(torch.arange(16))

    def attend(qkv, turns, slots, table, starts):  # each row to itself alone
        queries = ops.rotate_and_cache(qkv, None, turns, cache, slots)
        return ops.paged_attention(queries, cache, table, starts)

    qkv = torch.cat([torch.zeros(16, 128), values], 1)
    inputs = qkv, rotations(16, 64), 16 * pages, pages[:, None].clone(), 0 * pages
    assert torch.equal(
        ops.compile(attend, *inputs)(*inputs), values.clamp(-448, 448).to(FP8).float()
    )


@pytest.mark.parametrize("rounding", ["nothing", "finely", "both"])
def test_a_graph_in_slices_gives_the_same_bits_whatever_runs_in_its_pauses(variant, rounding):
    torch.manual_seed(0)
    ops, rows = CpuBackend(variant, 2), 3300
    qkv, up, down = (
        ops.pack_linear(*weights(*shape), False, rounding)
        for shape in [(144, 48), (70, 48), (48, 70)]
    )
    layer = Mlp(norm(48, True), up, down, "gelu_tanh")

    def block(x, bounds):
        attended = ops.packed_attention(ops.linear(x, qkv), 3, None, bounds)
        return ops.mlp(ops.add(attended, x), layer, x)

    x, bounds = (
        torch.randn(rows, 48),
        ints([[n // 100 * 100, n // 100 * 100 + 100] for n in range(rows)]),
    )
    graph, other = ops.compile(block, x, bounds), ops.compile(block, x, bounds)
    slices, shares = graph.in_slices(x, bounds), []
    for _ in range(13):
        shares.append(next(slices))
        other(-x, bounds)
    assert shares == sorted(shares)
    assert shares[-1] < 1
    assert torch.equal(finished(slices), graph(x, bounds))
