"""The Triton kernels of Gated DeltaNet, against transformers' token-by-token recurrence."""

import pytest
import torch

from cuda_ops import each_tensor
from delta_net import CHECKS, HEADS, WIDTHS, Layer, Piece, check_draft_tokens, tokens
from gpu import REAL, open_gpu
from vlm_server.kernels.cuda.backend import CudaBackend


class CudaLayer(Layer):
    """Keeps its pools on the host, where the checks read them, and copies them for each step."""

    def run(self, inputs, filled):
        ops, own = self.ops, (self.taps, self.rule, self.history, self.state)
        x, zba, states, taps, rule, history, state = each_tensor(ops.place, (*inputs, *own))
        qkv = ops.causal_conv(x.to(ops.dtype), taps, history, states)
        out = ops.delta_rule(qkv, zba.to(ops.dtype), rule, state, states)
        self.history.copy_(history)
        self.state.copy_(state)
        return out.float().cpu()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy meets NaN
@pytest.mark.parametrize(
    "check",
    [x if x is check_draft_tokens else pytest.param(x, marks=pytest.mark.slow) for x in CHECKS],
)
def test_the_triton_kernels(monkeypatch, check):
    check(CudaLayer(CudaBackend(torch.float32, open_gpu(monkeypatch), lambda: None)))


def truncate_to_tf32(monkeypatch):
    """Makes the interpreter drop the bits of float32 operands that tensor cores ignore."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def truncated(x):
        return TensorHandle((x.data.view("int32") & -(1 << 13)).view("float32"), x.dtype)

    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, truncated(a), truncated(b), *rest),
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("keys_repeat", [False, True])
def test_the_triton_kernels_in_bfloat16(monkeypatch, keys_repeat):
    """Repeated keys that are written in full and never decay are the worst case for TF32."""
    layer = CudaLayer(CudaBackend(torch.bfloat16, open_gpu(monkeypatch), lambda: None))
    x = tokens(72).bfloat16().float()
    if keys_repeat:
        x[:, : sum(WIDTHS[:2])] = x[0, : sum(WIDTHS[:2])].clone()
        x[:, -2 * HEADS : -HEADS], x[:, -HEADS:] = 4, -8
    if not REAL:
        truncate_to_tf32(monkeypatch)
    got = layer.step(Piece(x[:70], 0, [(70, 1)])) + layer.step(Piece(x[70:], 1), max_query_len=2)
    right = layer.expected(x)
    torch.testing.assert_close(torch.cat(got), right, rtol=0, atol=2e-2 * right.abs().max())
