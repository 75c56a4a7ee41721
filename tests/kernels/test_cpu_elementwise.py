"""The native kernels that make one pass over the activations."""

import pytest
import torch

from cpu_kernels import check, norm, rotations
from vlm_server.kernels.cpu.backend import CpuBackend

ROWS = 70  # with rows of 300 values, more than one task


def normalize(width, bias=False, with_residual=True):
    layer = norm(width, bias)
    return lambda ops, x, y: ops.normalize(x, layer, y if with_residual else None, 0.7)


def rotate(head_dim, rotary_dim):
    layer = norm(head_dim, False)
    return lambda ops, x, y: ops.rotate(x, layer, ops.columns(y, 3, rotary_dim))


def clamp(*bounds):
    bounds = torch.tensor(bounds)
    return lambda ops, x, y: ops.clamp(x, bounds)


def gate(activation, width):
    return lambda ops, x, y: ops.gate(x, ops.columns(y, 0, width), activation)


# Each entry makes a function of a back end and two inputs of [ROWS, 300].
OPS = {
    "RMS norm": lambda: normalize(300),
    "layer norm": lambda: normalize(300, bias=True),
    "norm in groups": lambda: normalize(75, with_residual=False),
    "sigmoid gate": lambda: gate("sigmoid", 300),
    "GELU gate": lambda: gate("gelu_tanh", 300),
    "gate of one column": lambda: gate("sigmoid", 1),
    "gate and residual": lambda: lambda ops, x, y: ops.gate(x, y, "sigmoid", y),
    "soft cap": lambda: lambda ops, x, y: ops.soft_cap(x, 3),
    "clamp": lambda: clamp(-1.0, 2.0),
    "clamp from one side": lambda: clamp(0.5, torch.inf),
    "columns": lambda: lambda ops, x, y: ops.columns(x, 41, 259),
    "concat": lambda: lambda ops, x, y: ops.concat(x, ops.columns(y, 7, 1), y),
    "rotate": lambda: rotate(60, 60),
    "rotate in part": lambda: rotate(100, 12),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_agrees_with_the_reference_and_has_the_same_bits_in_any_batch(
    backends, variant, name
):
    op, x, y = OPS[name](), 4 * torch.randn(ROWS, 300), 4 * torch.randn(ROWS, 300)
    check(backends, lambda ops: lambda x, y: op(ops, x, y), x, y)

    def run(ops, *inputs):
        return ops.compile(lambda x, y: op(ops, x, y), *inputs)(*inputs)

    alone = run(CpuBackend(variant, 1), x[-1:], y[-1:])
    assert torch.equal(alone, run(backends[0], x, y)[-1:])


def test_a_soft_cap_takes_a_whole_vocabulary_and_hides_no_nan(backends):
    x = 40 * torch.randn(1, 262_147)
    x[0, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, 0])
    ours, right = (ops.compile(ops.soft_cap, x, 30.0)(x, 30.0) for ops in backends)
    torch.testing.assert_close(ours, right, rtol=0, atol=1e-4, equal_nan=True)


def test_average_pool(backends):
    inputs = torch.randn(9 * ROWS, 75), 9, torch.randn(75), torch.randn(75)
    check(backends, lambda ops: ops.average_pool, *inputs)
    graph = backends[0].compile(backends[0].average_pool, *inputs)
    assert torch.equal(graph(*inputs, filled=(18, 9 * ROWS))[:2], graph(*inputs)[:2])


def test_inputs_that_a_kernel_would_misread_are_refused(backends):
    ops, x = backends[0], torch.randn(4, 32)
    for op, *inputs in [
        (ops.normalize, x, norm(24, False)),
        (ops.normalize, x, norm(32, False), x[:2]),
        (ops.gate, x, torch.randn(4, 2), "sigmoid"),
        (ops.columns, x, 30, 3),
        (ops.columns, x.bfloat16(), 0, 3),
        (ops.concat, x, x[:2]),
        (ops.concat, *[x] * 9),
        (ops.average_pool, x, 3, x[0], x[0]),
        (ops.rotate, x, norm(16, False), rotations(4, 32)),
    ]:
        with pytest.raises(ValueError, match=r"meets|do not (fit|take)|have no|cannot view"):
            ops.compile(op, *inputs)
