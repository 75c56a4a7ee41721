"""Packs four- and eight-bit weights with group scales, as native/stored_weights.h reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.cpu.fp8_integers import as_integers
from vlm_server.kernels.cpu.layout import PackedFormat, Slabs, packed_bias, padded, to_panels
from vlm_server.kernels.cpu.library import Library
from vlm_server.kernels.layers import Linear, QuantizedWeights
from vlm_server.kernels.quantization import GROUP_SIZE, ZERO_POINT_STEPS

PREFETCH_RUN = 512  # prefetch_across_pages needs its runs of this many bytes to be aligned


class GroupedPacker:
    """Keeps the weights' size. The kernels multiply integers, or widen a panel."""

    def __init__(self, library: Library, slabs: Slabs) -> None:
        self._library, self._slabs = library, slabs

    def pack(self, weights: QuantizedWeights, gated: bool) -> Linear:
        layout, weights = self._choose_format(weights)
        lanes, order = self._library.lanes, weights.input_order
        terms = weights.inputs if order is None else len(order)
        values = padded(
            weights.values.view(torch.uint8)[:, : terms + -terms % GROUP_SIZE], 1, GROUP_SIZE
        )
        words = _scale_words(weights)
        if values.shape[1] > weights.values.shape[1]:  # the padding is a group with a zero scale
            words = F.pad(words, (0, 1))
        panels = to_panels(values.contiguous(), gated, lanes)
        packed = self._slabs.copy(self._ordered(panels, weights, layout), PREFETCH_RUN)
        return Linear(
            packed.view(weights.values.dtype),
            packed_bias(weights.bias, gated, lanes),
            weights.inputs,
            len(values),
            layout=layout,
            input_scales=weights.input_scales,
            hadamard=weights.hadamard,
            bits=weights.bits,
            group_size=weights.group_size,
            group_scales=self._slabs.copy(to_panels(words, gated, lanes).permute(0, 3, 1, 2)),
            input_order=None if order is None else order.int().contiguous(),
        )

    def _choose_format(self, weights: QuantizedWeights) -> tuple[PackedFormat, QuantizedWeights]:
        library, is_fp8 = self._library, weights.zero_points is None
        if not is_fp8 and weights.bits <= library.grouped_a8_bits:
            return PackedFormat.GROUPED_A8, weights
        if library.has_grouped_a16:
            integers = as_integers(weights, library) if is_fp8 else weights
            if integers is not None:
                return PackedFormat.GROUPED_A16, integers
        return PackedFormat.BF16, weights

    def _ordered(self, panels: Tensor, weights: QuantizedWeights, layout: PackedFormat) -> Tensor:
        """Reorders [panel, half, column, term] bytes as StoredPanel describes."""
        is_fp8 = weights.zero_points is None
        if layout == PackedFormat.GROUPED_A16:
            if is_fp8:  # the sign and the mantissa share the high nibble
                panels = panels & 0x80 | (panels & 7) << 4 | panels >> 3 & 0xF
            return torch.unflatten(panels.view(torch.int16), 2, (-1, 4)).permute(0, 4, 2, 1, 3)
        if is_fp8:
            return panels.permute(0, 3, 1, 2)
        if weights.bits == 8 and self._library.signed_bytes:
            panels = panels ^ 128
        words = panels.view(torch.int32)
        if weights.bits == 4:
            words = words[..., ::2] | words[..., 1::2] << 4
        return words.permute(0, 3, 1, 2)


def _scale_words(weights: QuantizedWeights) -> Tensor:
    """Returns the scales' bits, with each zero point in place of its scale's lowest byte.

    The other 24 bits hold a float16 or bfloat16 scale exactly.
    """
    words = weights.scales.contiguous().view(torch.int32)
    if weights.zero_points is None:
        return words
    steps = ZERO_POINT_STEPS if weights.bits == 4 else 1
    return (words + 0x80) & ~0xFF | (weights.zero_points * steps).int()
