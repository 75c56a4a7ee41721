"""What the kernels' stand-ins share. Each checks its documented limits and computes in float32."""

from functools import partial

import torch
import torch.nn.functional as F
from nkilib.core.utils.common_types import NormType


class Kernel:
    def __init__(self, function):
        self.on = lambda cores: partial(function, cores)


@torch.library.custom_op("nki::result", mutates_args=())
def result(value: torch.Tensor, kernel: str) -> torch.Tensor:
    """Marks a kernel's call in a traced graph."""
    return value.to(torch.bfloat16, copy=True, memory_format=torch.contiguous_format)


result.register_fake(lambda value, kernel: value.new_empty(value.shape, dtype=torch.bfloat16))


def operand(tensor, *shape):
    assert tensor.shape == shape
    assert tensor.dtype == torch.bfloat16
    assert tensor.is_contiguous()
    return tensor.float()


def projected(x, weights, bias):
    out = x @ operand(weights, x.shape[2], weights.shape[1])
    return out if bias is None else out + operand(bias, 1, weights.shape[1])


def normalised(x, kind, weights, bias, eps):
    x, width = operand(x, *x.shape), x.shape[2]
    assert width % 128 == 0
    if kind == NormType.NO_NORM:
        assert weights is bias is None
        return x
    if kind == NormType.RMS_NORM:
        assert bias is None
        return F.rms_norm(x, [width], eps=eps) * operand(weights, 1, width)
    return F.layer_norm(x, [width], eps=eps) * operand(weights, 1, width) + operand(bias, 1, width)
