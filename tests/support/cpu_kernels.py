"""Compares the native kernels with the reference ops, on the same bfloat16 weights."""

import torch

from vlm_server.kernels.batches import PagedBatch
from vlm_server.kernels.cpu.layout import PackedFormat
from vlm_server.kernels.layers import FloatWeights, Norm, QuantizedWeights
from vlm_server.kernels.quantization import GROUP_SIZE
from vlm_server.kernels.reference.backend import ReferenceBackend

WITH_INT16 = "avx2", "avx512", "avx512_vnni"
WITH_BYTES = "avx512_vnni", "avx512_bf16"
KINDS = "uint4", "uint8", "int8", "fp8"  # of stored weights
ROUNDED = 2**-6  # a few roundings to bfloat16, relative to the largest value
BYTES = 2**-5  # a few roundings to int8, relative to the largest value
EXACT = 2e-5


class Reference(ReferenceBackend):
    """The reference ops, with the quantization of the integer kernels but no equalization."""

    def __init__(self, variant):
        super().__init__(torch.float32)
        self._has_int16 = variant in WITH_INT16

    def pack_linear(self, weights, gated=False, weight_format="bf16"):
        if not (self._has_int16 and weight_format == "w16a16"):
            return super().pack_linear(weights, gated, weight_format)
        layer = super().pack_linear(weights._replace(matrix=through_int16(weights.matrix.float())))
        return layer._replace(layout=PackedFormat.W16A16)

    def _product(self, x, layer):
        if layer.scales is not None:
            x = rounded(x, GROUP_SIZE, lambda some: some.abs().amax(1, True) / 32512)
        elif layer.layout == PackedFormat.W16A16:
            x = rounded(x, GROUP_SIZE, lambda some: some.norm(dim=1, keepdim=True) / 32700)
        return super()._product(x, layer)


def through_int16(weight):
    lengths = torch.stack([some.norm(dim=1) for some in weight.split(GROUP_SIZE, 1)]).amax(0)
    least = torch.maximum(lengths / 65400, weight.abs().amax(1) / 32700).clamp(min=1e-20)
    scales = least.double().log2().ceil().exp2().float()[:, None]
    return (weight / scales).round() * scales


def rounded(x, group, scale_of):
    groups = [(some, scale_of(some)) for some in x.split(group, 1)]
    return torch.cat([(some / scale).nan_to_num().round() * scale for some, scale in groups], 1)


def weights(outputs, inputs, bias=True):
    matrix = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    return FloatWeights(matrix, torch.randn(outputs).bfloat16() if bias else None)


def stored(kind, outputs, inputs, group_size=64, bias=False, reordered=False):
    """Draws weights whose padding columns are not zero."""
    groups = -(-inputs // group_size) + reordered
    shape, order = (outputs, groups * group_size), None
    scales = ((0.5 + torch.rand(outputs, groups)) / inputs**0.5).half().float()
    if reordered:
        order = torch.randperm(shape[1], dtype=torch.int32)
        order[order >= inputs] = -1
    rest = inputs, torch.randn(outputs) if bias else None, order
    if kind == "fp8":
        values = (64 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return QuantizedWeights(values, 8, scales / 64, None, *rest)
    bits = 4 if kind == "uint4" else 8
    values = torch.randint(2**bits, shape, dtype=torch.uint8)
    zero_points = torch.randint(96, 160, scales.shape) / 2.0 ** (8 - bits)
    if kind == "int8":
        scales, zero_points = scales.bfloat16().float(), torch.full_like(scales, 128)
    return QuantizedWeights(values, bits, scales / 2 ** (bits - 2), zero_points, *rest)


def norm(width, bias):
    return Norm(1 + torch.randn(width) / 4, torch.randn(width) if bias else None, 1e-5)


def rotations(rows, rotary_dim):
    angles = 7 * torch.rand(rows, rotary_dim // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def paged_batch(page_table, query_starts, key_bounds, slots=None):
    slots = ints([0] * len(key_bounds)) if slots is None else slots
    return PagedBatch(slots, page_table, query_starts, key_bounds)


def check(backends, make_function, *inputs, error=EXACT):
    ours, right = (ops.compile(make_function(ops), *inputs)(*inputs) for ops in backends)
    torch.testing.assert_close(ours, right, rtol=0, atol=error * right.abs().max().item())
