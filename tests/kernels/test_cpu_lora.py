"""The native kernels' low-rank adapters, against layers into which they are merged."""

import pytest
import torch

from cpu_kernels import ROUNDED, ints, norm, weights
from rig import finished
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.layers import LowRank, Mlp
from vlm_server.kernels.reference.backend import ReferenceBackend

PLAIN = ReferenceBackend(torch.float32)
RANKS = 16, 0, 3, 37
WIDTH, INNER = 200, 75


def adapted(outputs, inputs, modules=1):
    """Returns a layer's weights, and each adapter's update of that many stacked modules."""

    def update(rank):
        b = torch.block_diag(*(torch.randn(outputs // modules, rank) for _ in range(modules)))
        return LowRank(torch.randn(modules * rank, inputs) / inputs**0.5, b / max(rank, 1) ** 0.5)

    return weights(outputs, inputs), [update(rank) for rank in RANKS]


def unmerged(ops, row_adapters, weight_format):
    def pack(given, updates, gated=False):
        layer = ops.pack_linear(given, gated, weight_format)
        return layer._replace(lora=ops.pack_lora(updates, gated, row_adapters))

    return pack


def merged(adapter):
    def pack(given, updates, gated=False):
        a, b = updates[adapter - 1]
        return PLAIN.pack_linear(
            given._replace(matrix=given.matrix.float() + bool(adapter) * b @ a)
        )

    return pack


def qkv():
    layer, before = adapted(3 * 21, WIDTH, 3), norm(WIDTH, True)
    return lambda pack: (pack(*layer), before)


def clamped():
    layer, clamps = adapted(50, WIDTH), torch.tensor([-1, 0.5, -1.5, 1])
    return lambda pack: (pack(*layer)._replace(clamps=clamps),)


def gated_mlp():
    up, down, before = adapted(2 * INNER, WIDTH, 2), adapted(WIDTH, INNER), norm(WIDTH, False)
    return lambda pack: (Mlp(before, pack(*up, True), pack(*down), "gated_silu"),)


def separate_gate():
    gate, up, down = adapted(INNER, WIDTH), adapted(INNER, WIDTH), adapted(WIDTH, INNER)
    before = norm(WIDTH, False)
    return lambda pack: (Mlp(before, pack(*up), pack(*down), "gated_gelu_tanh", pack(*gate)),)


def compiled(ops, layers, x):
    op = ops.mlp if isinstance(layers[0], Mlp) else ops.linear
    return ops.compile(lambda x: op(x, *layers), x)


@pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w4a8"])
@pytest.mark.parametrize("draw", [qkv, clamped, gated_mlp, separate_gate])
def test_each_row_gets_its_adapter_with_the_same_bits_in_any_batch(variant, draw, weight_format):
    torch.manual_seed(0)
    build, x, adapters = draw(), torch.randn(600, WIDTH), torch.randint(5, (600,)).int()
    ops = CpuBackend(variant, 3)
    graph = compiled(ops, build(unmerged(ops, adapters, weight_format)), x)
    ours = finished(graph.run_resumable(x)).clone()
    for rows in 1, 2, 8, 13, 600:
        assert torch.equal(graph(x, filled=(rows, 600))[:rows], ours[:rows])

    ops, one = CpuBackend(variant, 1), ints([0])
    graph = compiled(ops, build(unmerged(ops, one, weight_format)), x)
    for adapter in range(5):
        one[0], its = adapter, adapters == adapter
        assert torch.equal(graph(x)[its], ours[its])
        right = compiled(PLAIN, build(merged(adapter)), x)(x)[its]
        error = 0.2 if weight_format == "w4a8" else ROUNDED
        assert (ours[its] - right).norm() < error * right.norm()

    base = build(lambda given, _, gated=False: ops.pack_linear(given, gated, weight_format))
    assert torch.equal(compiled(ops, base, x)(x)[adapters == 0], ours[adapters == 0])


def test_a_stacked_layer_stores_only_each_modules_own_ranks(backends):
    _, (update, *_) = adapted(3 * 64, 128, 3)
    lora = backends[0].pack_lora([update], False, ints([0]))
    assert lora.a.nbytes == 2 * 3 * 16 * (128 + 64)
