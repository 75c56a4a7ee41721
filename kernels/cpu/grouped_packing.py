"""Packs four- and eight-bit weights with group scales, as native/stored_weights.h reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.cpu.equalization import equalize
from vlm_server.kernels.cpu.layout import (
    PackedFormat,
    Slabs,
    interleaved_scales,
    packed_bias,
    padded,
    to_panels,
)
from vlm_server.kernels.cpu.library import Library
from vlm_server.kernels.layers import Linear, QuantizedWeights
from vlm_server.kernels.quantization import GROUP_SIZE, ROWS_AT_ONCE, ZERO_POINT_STEPS

PREFETCH_RUN = 512  # prefetch_across_pages needs its runs of this many bytes to be aligned
# The int16 scales are found from weights that were rounded to bfloat16, and must not be too small.
INT16_HEADROOM = 1.01


class GroupedPacker:
    """Keeps the weights' values and size. The kernels multiply them as bytes, or widen a panel."""

    def __init__(self, library: Library, slabs: Slabs) -> None:
        self._library, self._slabs = library, slabs

    def pack(self, weights: QuantizedWeights, gated: bool) -> Linear:
        lanes, order = self._library.lanes, weights.input_order
        terms = weights.inputs if order is None else len(order)
        values = padded(
            weights.values.view(torch.uint8)[:, : terms + -terms % GROUP_SIZE], 1, GROUP_SIZE
        )
        words = _scale_words(weights)
        if values.shape[1] > weights.values.shape[1]:  # the padding is a group with a zero scale
            words = F.pad(words, (0, 1))
        packed = self._pack_values(to_panels(values.contiguous(), gated, lanes), weights)
        layer = Linear(
            packed,
            packed_bias(weights.bias, gated, lanes),
            weights.inputs,
            len(values),
            layout=PackedFormat.GROUPED_A8,
            input_scales=weights.input_scales,
            hadamard=weights.hadamard,
            bits=weights.bits,
            group_size=weights.group_size,
            group_scales=self._slabs.copy(to_panels(words, gated, lanes).permute(0, 3, 1, 2)),
            input_order=None if order is None else order.int().contiguous(),
        )
        if weights.zero_points is not None and weights.bits <= self._library.grouped_a8_bits:
            return layer
        return self._for_widening(layer, weights, gated)

    def _pack_values(self, panels: Tensor, weights: QuantizedWeights) -> Tensor:
        """Reorders [panel, half, column, term] bytes to [panel, terms' word, half, column]."""
        if weights.zero_points is None:
            packed = self._slabs.copy(panels.permute(0, 3, 1, 2), PREFETCH_RUN)
            return packed.view(torch.float8_e4m3fn)
        if weights.bits == 8 and self._library.signed_bytes:
            panels = panels ^ 128
        words = panels.view(torch.int32)
        if weights.bits == 4:
            words = words[..., ::2] | words[..., 1::2] << 4
        return self._slabs.copy(words.permute(0, 3, 1, 2), PREFETCH_RUN)

    def _for_widening(self, layer: Linear, weights: QuantizedWeights, gated: bool) -> Linear:
        """Chooses the 16-bit format as for float weights, and finds its scales."""
        library = self._library
        if not library.has_w16a16 or weights.input_scales is not None:
            return layer._replace(layout=PackedFormat.BF16)
        matrix = _bfloat16_columns(weights, INT16_HEADROOM)
        input_scales, suits_all_rows = equalize(matrix, library)
        if not suits_all_rows:
            return layer._replace(layout=PackedFormat.BF16)
        chunks = matrix.split(ROWS_AT_ONCE)
        scales = torch.cat([library.to_int16(chunk, input_scales)[1] for chunk in chunks])
        scales = interleaved_scales(to_panels(scales, gated, library.lanes), library.interleave)
        if input_scales is not None:
            input_scales = F.pad(input_scales, (0, -len(input_scales) % GROUP_SIZE), value=1)
        return layer._replace(
            layout=PackedFormat.W16A16, scales=self._slabs.copy(scales), input_scales=input_scales
        )


def _scale_words(weights: QuantizedWeights) -> Tensor:
    """Returns the scales' bits, with each zero point in place of its scale's lowest byte.

    The other 24 bits hold a float16 or bfloat16 scale exactly.
    """
    words = weights.scales.contiguous().view(torch.int32)
    if weights.zero_points is None:
        return words
    steps = ZERO_POINT_STEPS if weights.bits == 4 else 1
    return (words + 0x80) & ~0xFF | (weights.zero_points * steps).int()


def _bfloat16_columns(weights: QuantizedWeights, factor: float) -> Tensor:
    """Returns the weights times `factor`, with zeros in the padding columns."""
    matrix = torch.empty(weights.values.shape, dtype=torch.bfloat16)
    for first in range(0, len(matrix), ROWS_AT_ONCE):
        some = slice(first, first + ROWS_AT_ONCE)
        matrix[some] = weights.columns(some) * factor
    if weights.input_order is None:
        matrix[:, weights.inputs :] = 0
    else:
        matrix[:, weights.input_order < 0] = 0
    return matrix
