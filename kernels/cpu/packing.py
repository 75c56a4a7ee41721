"""Quantizes and packs weights in the layout that the matmul kernels read (native/layout.h)."""

import torch
from torch import Tensor

from vlm_server.kernels.checkpoint_formats.stored import symmetric_zero_point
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
from vlm_server.kernels.hadamard import HADAMARD_SIZE, transform_weights
from vlm_server.kernels.layers import Linear, QuantizedWeights
from vlm_server.kernels.quantization import GROUP_SIZE, to_int8
from vlm_server.kernels.specs import WeightFormat

PANELS_PER_CHUNK = 32
PLANES = 16
PLANE_STAGGER = 4096 + 256  # puts the planes in different sets of the L1 and L2 caches
INT8_ZERO_POINT = symmetric_zero_point(8)


def fits_w8a16(weights: QuantizedWeights) -> bool:
    """Returns whether W8A16 holds these weights exactly: symmetric bytes with bfloat16 scales.

    It is faster than GROUPED_A16, because it has no zero points to subtract.
    """
    return (
        weights.bits == 8
        and weights.zero_points is not None
        and weights.group_size % GROUP_SIZE == 0
        and weights.input_order is None
        and weights.input_scales is None
        and not weights.hadamard
        and bool((weights.zero_points == INT8_ZERO_POINT).all())
        and torch.equal(weights.scales.bfloat16().float(), weights.scales)
    )


class Packer:
    """Packs float weights for the vector kernels."""

    def __init__(self, library: Library, slabs: Slabs) -> None:
        self._library, self._lanes = library, library.lanes
        self._interleave = library.interleave
        self._slabs = slabs

    def pack(
        self, weight: Tensor, bias: Tensor | None, gated: bool, weight_format: WeightFormat
    ) -> Linear:
        outputs, inputs = weight.shape
        layout, input_scales = self._choose_format(weight, weight_format)
        panels = to_panels(weight, gated, self._lanes)
        blocks, scales = self._pack_panels(panels, layout, input_scales)
        if scales is not None:
            scales = self._slabs.copy(interleaved_scales(scales, self._interleave))
        bias = packed_bias(bias, gated, self._lanes)
        if input_scales is not None:
            input_scales = padded(input_scales, 0, GROUP_SIZE)
        return Linear(blocks, bias, inputs, outputs, scales, layout, input_scales=input_scales)

    def pack_int8(self, weights: QuantizedWeights, gated: bool) -> Linear:
        """Packs a checkpoint's integers, unchanged, as W8A16. They must pass `fits_w8a16`."""
        groups = -(-weights.inputs // GROUP_SIZE)
        integers = (weights.values[:, : groups * GROUP_SIZE] ^ INT8_ZERO_POINT).view(torch.int8)
        scales = weights.scales.bfloat16().repeat_interleave(weights.group_size // GROUP_SIZE, 1)
        units = to_panels(self._int8_units(integers), gated, self._lanes)
        scales = to_panels(scales[:, :groups], gated, self._lanes)
        return Linear(
            self._slabs.copy(self._blocks(units, PackedFormat.W8A16)),
            packed_bias(weights.bias, gated, self._lanes),
            weights.inputs,
            len(integers),
            self._slabs.copy(interleaved_scales(scales, self._interleave)),
            PackedFormat.W8A16,
        )

    def _choose_format(
        self, weight: Tensor, weight_format: WeightFormat
    ) -> tuple[PackedFormat, Tensor | None]:
        """Returns the packed format and the input scales.

        BF16 is used in place of W16A16 if equalization cannot make W16A16 precise enough.
        """
        if weight_format == "w8a16" or (weight_format == "w8a8" and self._library.has_w8a8):
            layout = PackedFormat.W8A16 if weight_format == "w8a16" else PackedFormat.W8A8
            return layout, equalize(weight, self._library).scales
        if weight_format != "bf16" and self._library.has_w16a16:
            input_scales, suits_all_rows = equalize(weight, self._library)
            if suits_all_rows:
                return PackedFormat.W16A16, input_scales
        return PackedFormat.BF16, None

    def _pack_panels(
        self, panels: Tensor, layout: PackedFormat, input_scales: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Packs panels in chunks, which avoids a quantized copy of the whole layer."""
        all_scales = []
        for first in range(0, len(panels), PANELS_PER_CHUNK):
            chunk = panels[first : first + PANELS_PER_CHUNK]
            units, scales = self._units(chunk.flatten(0, 2), layout, input_scales)
            blocks = self._blocks(units.view(*chunk.shape[:3], -1), layout)
            if not first:
                packed, by_panel = self._allocate_layer(
                    blocks[:1].expand(len(panels), *blocks.shape[1:])
                )
            by_panel[first : first + len(chunk)] = blocks
            if scales is not None:
                all_scales.append(scales.view(*chunk.shape[:3], -1))
        return packed, torch.cat(all_scales) if all_scales else None

    def _units(
        self, weight: Tensor, layout: PackedFormat, input_scales: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the weights as units (the terms that one lane loads), and their scales."""
        if layout == PackedFormat.BF16:
            return padded(weight.bfloat16(), 1, self._lanes).contiguous().view(torch.int32), None
        if layout == PackedFormat.W16A16:
            integers, scales = self._library.to_int16(weight, input_scales)
            return integers.view(torch.int32), scales
        if input_scales is not None:
            weight = weight / input_scales
        if layout == PackedFormat.W8A16:
            integers, scales = to_int8(weight)
            return self._int8_units(integers.flatten(1)), scales
        whole_row = weight.shape[1] + -weight.shape[1] % HADAMARD_SIZE
        integers, scales = to_int8(weight, whole_row, transform_weights)
        if not self._library.signed_bytes:
            integers = integers ^ -128
        return integers.flatten(1).view(torch.int32), scales

    def _int8_units(self, integers: Tensor) -> Tensor:
        return integers.view(torch.int32 if self._library.adjacent_int8_terms == 4 else torch.int16)

    def _blocks(self, panels: Tensor, layout: PackedFormat) -> Tensor:
        """Reorders [panel, half, column, unit] to [panel, unit, half, column]."""
        if layout != PackedFormat.BF16 or self._interleave == 1:
            return panels.permute(0, 3, 1, 2)
        # Each unit is a pair of terms. For each run of `_interleave` columns, store the first terms
        # of all pairs and then the second terms.
        shape = len(panels), 2, self._lanes // self._interleave, self._interleave, -1, 2
        return panels.view(torch.int16).reshape(shape).permute(0, 4, 1, 2, 5, 3)

    def _allocate_layer(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Allocates a layer. Returns its memory, and a view of that in the shape of `blocks`."""
        return (packed := self._slabs.allocate_like(blocks)), packed


class AmxPacker(Packer):
    """Packs weights into the 16 planes that native/amx_matmul.h reads."""

    def _units(
        self, weight: Tensor, layout: PackedFormat, input_scales: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        units, scales = super()._units(weight, layout, input_scales)
        return padded(units.view(torch.int32), 1, PLANES), scales

    def _blocks(self, panels: Tensor, layout: PackedFormat) -> Tensor:
        """Reorders [panel, half, column, unit] to [panel, plane, chunk, half, column]."""
        return torch.unflatten(panels, 3, (-1, PLANES)).permute(0, 4, 3, 1, 2)

    def _allocate_layer(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        used = blocks[:, 0].nbytes
        size = used + (PLANE_STAGGER - used) % 8192
        planes = self._slabs.allocate_like(
            torch.empty(PLANES, size, dtype=torch.uint8, device="meta")
        )
        by_plane = planes[:, :used].view(blocks.dtype).view(blocks.transpose(0, 1).shape)
        return planes, by_plane.transpose(0, 1)
