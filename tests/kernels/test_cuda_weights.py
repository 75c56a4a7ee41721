"""The Triton kernels for quantized weights and for experts, against the reference in float32."""

import pytest
import torch

from cuda_ops import REFERENCE, assert_near, each_tensor, norm, values
from gpu import REAL, count_loads, open_gpu
from vlm_server.kernels.cuda import experts
from vlm_server.kernels.cuda.backend import CudaBackend
from vlm_server.kernels.layers import Experts, FloatWeights, Mlp, QuantizedWeights

STORED = "int4", "int4 act-order", "int8", "fp8", "fp8 as bytes"
AT_LOAD = "w4a8", "w8a8_grouped"


@pytest.fixture(
    params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
def ops(request, monkeypatch):
    torch.manual_seed(0)
    return CudaBackend(request.param, open_gpu(monkeypatch), lambda: None)


def random_weights(ops, kind, outputs, inputs, group_size, bias):
    bias = values(ops, outputs) if bias else None
    if kind not in STORED:
        return FloatWeights(values(ops, outputs, inputs, scale=inputs**-0.5), bias)
    groups, bits = -(-inputs // group_size), 4 if "int4" in kind else 8
    codes = torch.randint(1 << bits, (outputs, groups * group_size), dtype=torch.uint8)
    zero_points = torch.randint(256, (outputs, groups)) / (16 if bits == 4 else 1)
    if "fp8" in kind:
        codes, zero_points = codes.where(codes % 128 < 127, 0).view(torch.float8_e4m3fn), None
    scales = torch.rand(outputs, groups) * 4 / (1 << bits) / inputs**0.5
    order = torch.randperm(groups * group_size).int()
    order = order.where(order < inputs, -1) if "act-order" in kind else None
    return QuantizedWeights(codes, bits, scales, zero_points, inputs, bias, order)


def packed(ops, kind, outputs, inputs, group_size=32, bias=False):
    """Returns one random layer as our back end packs it, and as the reference does."""
    ops.has_fp8 &= kind != "fp8 as bytes"
    weights = random_weights(ops, kind, outputs, inputs, group_size, bias)
    weight_format = kind if kind in AT_LOAD else "bf16"
    return [each.pack_linear(weights, False, weight_format) for each in (ops, REFERENCE)]


def check(ops, call, layers, *inputs):
    """`call` takes a back end, its own packing of each layer, and the inputs."""
    ours, theirs = zip(*layers, strict=True)
    widened = each_tensor(lambda x: x.float() if x.is_floating_point() else x, inputs)
    right = call(REFERENCE, *theirs, *widened)
    assert_near(ops, call(ops, *ours, *each_tensor(ops.place, inputs)), right)


@pytest.mark.parametrize("kind", STORED + AT_LOAD)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "group_size"),
    [(1, 10, 1100, 96), (3, 70, 1100, 128), pytest.param(130, 130, 72, 32, marks=pytest.mark.slow)],
    ids=["one row", "split inputs", "several tiles"],
)
def test_linear(ops, kind, rows, outputs, inputs, group_size):
    def call(ops, layer, x, norm, residual):
        return ops.linear(x, layer, norm, residual)

    layers = [packed(ops, kind, outputs, inputs, group_size, bias=True)]
    given = values(ops, rows, inputs), norm(ops, inputs), values(ops, rows, outputs)
    check(ops, call, layers, *given)


@pytest.mark.parametrize("kind", ["int4", "w4a8"])
def test_a_gated_mlp_of_one_row(ops, kind):
    def call(ops, up, down, x, norm):
        return ops.mlp(x, Mlp(norm, up, down, "gated_silu"), x)

    layers = packed(ops, kind, 44, 40), packed(ops, kind, 40, 22)
    check(ops, call, layers, values(ops, 1, 40), norm(ops, 40))


@pytest.mark.parametrize("kind", [*STORED, "w8a8_grouped"])
def test_embed(ops, kind):
    def call(ops, table, ids, coefficients, residual):
        return ops.embed(table, ids, coefficients, residual, 2.0)

    ids = torch.tensor([[3], [8]], dtype=torch.int32)
    check(ops, call, [packed(ops, kind, 9, 72)], ids, torch.ones(2, 1), values(ops, 2, 72))


@pytest.mark.parametrize(("kind", "size"), [("int4", 0.55), ("fp8", 1.04), ("w4a8", 0.61)])
def test_weights_keep_their_size(ops, kind, size):
    layer, _ = packed(ops, kind, 256, 256, 128)
    assert sum(x.nbytes for x in layer if torch.is_tensor(x)) <= size * 256 * 256


def expert_layers(ops, kind, count):
    """Router i reads input i alone, so that rounding cannot change a row's experts."""
    router = FloatWeights(torch.eye(count, 72))
    routers = [each.pack_linear(router) for each in (ops, REFERENCE)]
    return routers, packed(ops, kind, 2 * count * 32, 72), packed(ops, kind, count * 72, 32)


def rows_for_experts(ops, rows, count):
    """All rows choose expert 1, and none the last."""
    x = values(ops, rows, 72)
    x[:, :count] = torch.rand(rows, count).argsort(1) / 2
    x[:, 1], x[:, count - 1] = count / 2, -1
    return x


def plain_norm(ops):
    return norm(ops, 72)._replace(weight=torch.ones(72))


def run_experts(ops, router, up, down, x, norm):
    return ops.experts(x, Experts(norm, router, up, down, top_k=3), x)


@pytest.mark.parametrize(
    "kind",
    ["int4", *(pytest.param(x, marks=pytest.mark.slow) for x in ("floats", *STORED[1:], *AT_LOAD))],
)
def test_experts_in_each_format(ops, kind):
    x = rows_for_experts(ops, 1, 6)
    check(ops, run_experts, expert_layers(ops, kind, 6), x, plain_norm(ops))


@pytest.mark.parametrize("renormalize", [False, True])
def test_experts_with_several_tiles_and_a_router_norm(ops, monkeypatch, renormalize):
    def call(ops, router, up, down, x, norm, router_norm, scales):
        keys = renormalize, "gated_gelu_tanh", router_norm, scales
        return ops.experts(x, Experts(norm, router, up, down, 2, *keys))

    monkeypatch.setattr(experts, "PAIRS_AT_ONCE", 16)
    given = rows_for_experts(ops, 19, 6), norm(ops, 72), plain_norm(ops), 0.5 + torch.rand(6)
    check(ops, call, expert_layers(ops, "floats", 6), *given)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy meets NaN
def test_a_row_of_nan_spoils_no_other(ops):
    def call(*inputs):
        return run_experts(*inputs)[::2]

    x = rows_for_experts(ops, 3, 6)
    x[1] = torch.nan
    check(ops, call, expert_layers(ops, "floats", 6), x, plain_norm(ops))


@pytest.mark.skipif(REAL, reason="counts the interpreter's loads")
def test_only_the_chosen_experts_are_read_and_each_once(ops, monkeypatch):
    router, up, down = (ours for ours, _ in expert_layers(ops, "floats", 6))
    loads = count_loads(monkeypatch, up.weight)
    run_experts(ops, router, up, down, rows_for_experts(ops, 1, 6).repeat(4, 1), plain_norm(ops))
    assert loads.total() == up.weight.numel() * 3 // 6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows are left unwritten
@pytest.mark.skipif(REAL, reason="counts the interpreter's loads")
def test_a_graphs_padding_rows_read_no_expert(ops, monkeypatch):
    router, up, down = (ours for ours, _ in expert_layers(ops, "floats", 6))
    x, norm = rows_for_experts(ops, 1, 6).repeat(2, 1), plain_norm(ops)
    x[1] *= -1  # it chooses the other three experts
    graph = ops.compile(lambda x: run_experts(ops, router, up, down, x, norm), x).bind(x)
    loads, results = count_loads(monkeypatch, up.weight), []
    for rows in 1, 2:
        loads.clear()
        results.append(graph((rows, 2)).clone())
        assert loads.total() == up.weight.numel() * 3 * rows // 6
    assert torch.equal(results[0][0], results[1][0])
    assert results[1].isfinite().all()
