"""What the native kernels fuse into their products: clamps, a separate gate, and routing."""

import pytest
import torch

from cpu_kernels import BYTES, ROUNDED, check, norm, weights
from rig import finished
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.layers import Experts, Mlp

each_format = pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w8a16", "w8a8"])


def clamped(ops, given, weight_format, *clamps):
    return ops.pack_linear(given, False, weight_format)._replace(clamps=torch.tensor(clamps))


def error_of(weight_format):
    return BYTES if weight_format == "w8a8" else ROUNDED


@each_format
@pytest.mark.parametrize("rows", [1, 50])
def test_a_layer_clamps_its_normalised_input_and_its_output(backends, weight_format, rows):
    given, before = weights(70, 90), norm(90, False)
    given.matrix[:, 5] /= 64  # so that the integer formats get input scales

    def make(ops):  # the inputs' range lacks zero, which pads the last vector
        layer = clamped(ops, given, weight_format, 0.25, 1.0, -1.5, 0.75)
        return lambda x, residual: ops.linear(x, layer, before, residual)

    x, residual = 5 * torch.randn(rows, 90), torch.randn(rows, 70) / 4
    check(backends, make, x, residual, error=error_of(weight_format))


@each_format
def test_a_clamp_hides_no_nan(backends, weight_format):
    ops, x = backends[0], torch.randn(2, 40)
    x[1, 7] = torch.nan
    layer = clamped(ops, weights(40, 40), weight_format, -1.0, 1.0, -1.0, 1.0)
    assert ops.compile(ops.linear, x, layer)(x, layer).isnan().all(1).tolist() == [False, True]


def clamped_mlp(ops, weight_format, hidden=108):
    torch.manual_seed(1)
    gate = clamped(ops, weights(hidden, 52), weight_format, -0.5, 1.5, -1.0, 0.75)
    up = clamped(ops, weights(hidden, 52), weight_format, -1.5, 0.5, -0.75, 1.0)
    down = clamped(ops, weights(52, hidden), weight_format, -0.125, 0.25, -1.0, 1.5)
    return Mlp(norm(52, False), up, down, "gated_gelu_tanh", gate)


@each_format
@pytest.mark.parametrize("rows", [1, 50])
def test_an_mlp_whose_three_layers_have_clamps_of_their_own(backends, weight_format, rows):
    def make(ops):
        layer = clamped_mlp(ops, weight_format)
        return lambda x: ops.mlp(x, layer)

    check(backends, make, torch.randn(rows, 52), error=error_of(weight_format))


@each_format
def test_a_clamped_mlp_has_the_same_bits_alone_and_in_parts(backends, variant, weight_format):
    x, results = torch.randn(600, 52), []
    for ops, rows in (backends[0], x), (CpuBackend(variant, 1), x[-1:]):
        layer = clamped_mlp(ops, weight_format)
        graph = ops.compile(ops.mlp, rows, layer)
        results.append(finished(graph.run_resumable(rows, layer)))
        assert torch.equal(results[-1], graph(rows, layer))
    assert torch.equal(results[0][-1:], results[1])


@pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w8a16"])
@pytest.mark.parametrize(("count", "hidden"), [(256, 32), (9, 704)])
def test_experts_with_a_router_norm_and_scales(backends, weight_format, count, hidden):
    up, down = weights(2 * count * hidden, 32, False), weights(count * 32, hidden, False)
    router, scales = weights(count, 32), 0.5 + torch.rand(count)
    # The bias chooses the experts, so that rounding cannot swap a row's eighth and ninth.
    router.bias.fill_(-20)[torch.randperm(count)[:8]] = 0
    norms, layers = (norm(32, False), norm(32, False)), {}

    def make(ops):
        tables = ops.pack_table(up, True, weight_format), ops.pack_table(down, False, weight_format)
        options = True, "gated_gelu_tanh", norms[1], scales
        layers[ops] = Experts(norms[0], ops.pack_linear(router), *tables, 8, *options)
        return lambda x: ops.experts(x, layers[ops])

    x, ops = torch.randn(14, 32), backends[0]
    check(backends, make, x, error=ROUNDED)
    crowd, alone = (ops.compile(ops.experts, y, layers[ops])(y, layers[ops]) for y in (x, x[-1:]))
    assert torch.equal(crowd[-1:], alone)
