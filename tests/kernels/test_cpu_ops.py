"""The native kernels' small ops, and graphs of several."""

import pytest
import torch

from cpu_kernels import check, ints, norm, weights
from rig import finished
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.layout import PackedFormat
from vlm_server.kernels.layers import Mlp, Rotary


@pytest.mark.parametrize("mixed", [1, 4])
@pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w8a16"])
def test_embed(backends, mixed, weight_format):
    given = weights(101, 43, bias=False)

    def make(ops):
        table = ops.pack_linear(given, weight_format=weight_format)
        return lambda ids, shares, residual: ops.embed(table, ids, shares, residual, scale=1.5)

    ids, shares = ints(torch.randint(101, (70, mixed))), torch.rand(70, mixed).round(decimals=1)
    check(backends, make, ids, shares, torch.randn(70, 43))


def test_add(backends):
    check(backends, lambda ops: ops.add, torch.randn(70, 19), torch.randn(70, 19))


def test_denormal_numbers_are_flushed_only_inside_the_kernels(backends):
    ops, x = backends[0], torch.full((3000, 19), 1e-40)
    assert not ops.compile(ops.add, x, x)(x, x).any()
    assert (x[0] + x[0]).all()


def test_gather_rows(backends):
    ops, x, indices = backends[0], torch.randn(70, 19), ints(torch.randint(70, (90,)))
    assert torch.equal(ops.compile(ops.gather_rows, x, indices)(x, indices), x[indices])


@pytest.mark.parametrize("weight_format", ["bf16", "w8a8"])
def test_a_call_counts_its_multiply_adds_in_every_format(backends, weight_format):
    ops, x = backends[0], torch.randn(3, 2048)
    layer = ops.pack_linear(weights(2048, 2048), False, weight_format)
    graph = ops.compile(ops.linear, x, layer)
    with ops.timing() as timings:
        graph(x, layer)
    (call,) = timings[0].calls
    assert call.multiply_adds == 2048 * 2048
    size = 1 if layer.layout == PackedFormat.W8A8 else 2
    assert call.weight_bytes == pytest.approx(2048 * 2048 * size, rel=0.02)


@pytest.mark.parametrize("scale", [1, 1.14])
def test_rotations_far_into_a_context(backends, scale):
    rotary = Rotary(1 / 5e6 ** torch.linspace(0, 1, 18), ints(torch.randint(3, (18,))), scale)
    check(backends, lambda ops: ops.rotations, ints(torch.randint(262_144, (40, 3))), rotary)


@pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w8a8"])
def test_a_graph_in_slices_gives_the_same_bits_whatever_runs_in_its_pauses(variant, weight_format):
    torch.manual_seed(0)
    ops, rows = CpuBackend(variant, 2), 3300
    qkv, up, down = (
        ops.pack_linear(weights(*shape), False, weight_format)
        for shape in [(144, 48), (1030, 48), (48, 1030)]
    )
    layer = Mlp(norm(48, True), up, down, "gelu_tanh")

    def block(x, bounds):
        attended = ops.packed_attention(ops.linear(x, qkv), 3, None, bounds, weight_format)
        return ops.mlp(ops.add(attended, x), layer, x)

    x, bounds = (
        torch.randn(rows, 48),
        ints([[n // 100 * 100, n // 100 * 100 + 100] for n in range(rows)]),
    )
    graph, other = ops.compile(block, x, bounds), ops.compile(block, x, bounds)
    slices, shares = graph.run_resumable(x, bounds), []
    for _ in range(9):
        shares.append(next(slices))
        other(-x, bounds)
    assert shares == sorted(shares)
    assert shares[-1] < 1
    assert torch.equal(finished(slices), graph(x, bounds))


def test_a_graph_is_cut_into_slices_of_about_the_same_work(variant):
    ops, x = CpuBackend(variant, 2), torch.randn(2048, 64)
    light, heavy = (ops.pack_linear(weights(outputs, 64), False) for outputs in (64, 256))
    graph = ops.compile(lambda x: ops.linear(ops.linear(x, light), heavy), x)
    assert list(graph.run_resumable(x)) == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])


def test_a_products_slices_do_not_grow_with_the_attention_beside_it(variant):
    ops, x = CpuBackend(variant, 2), torch.randn(2048, 16)
    qkv, bounds = ops.pack_linear(weights(48, 16), False), ints([[0, 2048]] * 2048)
    graph = ops.compile(
        lambda x, b: ops.packed_attention(ops.linear(x, qkv), 1, None, b), x, bounds
    )
    assert len(list(graph.run_resumable(x, bounds))) == 4 + 4
