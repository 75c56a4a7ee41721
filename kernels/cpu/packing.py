"""Lays weights out as the matrix kernel reads them: see native/layout.h."""

from enum import IntEnum
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.backend import Linear
from vlm_server.kernels.cpu.equalization import equalize
from vlm_server.kernels.cpu.library import Library
from vlm_server.kernels.memory import huge_page_buffer
from vlm_server.kernels.quantization import GROUP_SIZE, HADAMARD_SIZE, to_int8
from vlm_server.kernels.specs import WeightFormat

SLAB_BYTES = 256 << 20
CACHE_LINE = 64
PANELS_AT_ONCE = 32
PLANES = 16
PLANE_STAGGER = 4096 + 256  # so that the planes fall into different sets of both caches


class PackedFormat(IntEnum):
    """As in native/layer.h."""

    BF16 = 0
    W8A16 = 1
    W8A8 = 2  # bytes in pairs, for activations that are rounded to bytes too
    W16A16 = 3  # faster than floats, where there is no BF16 instruction


class Packer:
    """Layers lie one after another in huge pages, in the order that they are read."""

    def __init__(self, library: Library, variant: str) -> None:
        self._library, self._lanes = library, library.lanes
        self._prefers_int16 = variant in ("avx2", "avx512", "avx512_vnni")
        # With AMX, rounding the activations would cost more than the bytes save.
        self.multiplies_bytes = variant in ("avx512_vnni", "avx512_bf16")
        self._abreast = 1 if self._lanes == 16 else 4
        self._room = torch.empty(0)

    def pack(
        self, weight: Tensor, bias: Tensor | None, gated: bool, weight_format: WeightFormat
    ) -> Linear:
        outputs, inputs = weight.shape
        layout, input_scales = self._choose_format(weight, weight_format)
        blocks, scales = self._pack_panels(self._panels(weight, gated), layout, input_scales)
        if scales is not None:
            scales = torch.unflatten(scales, 2, (-1, self._abreast))
            scales = scales.permute(0, 4, 2, 1, 3)  # the halves lie as two terms do
            scales = self._blank(scales).copy_(scales)
        if bias is not None:
            bias = self._panels(bias.float()[:, None], gated).flatten().clone()
        if input_scales is not None:
            input_scales = _padded(input_scales, 0, GROUP_SIZE)
        return Linear(blocks, bias, inputs, outputs, scales, layout, input_scales=input_scales)

    def _choose_format(
        self, weight: Tensor, weight_format: WeightFormat
    ) -> tuple[PackedFormat, Tensor | None]:
        """Gives the input scales too. A layer stays bfloat16 where 16 bits might be coarser."""
        if weight_format == "w8a16" or (weight_format == "w8a8" and self.multiplies_bytes):
            layout = PackedFormat.W8A16 if weight_format == "w8a16" else PackedFormat.W8A8
            return layout, equalize(weight, self._library).scales
        if weight_format != "bf16" and self._prefers_int16:
            input_scales, is_even = equalize(weight, self._library)
            if is_even:
                return PackedFormat.W16A16, input_scales
        return PackedFormat.BF16, None

    def _pack_panels(
        self, panels: Tensor, layout: PackedFormat, input_scales: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Some at a time, so that no rounded copy of a whole layer is made."""
        all_scales = []
        for first in range(0, len(panels), PANELS_AT_ONCE):
            some = panels[first : first + PANELS_AT_ONCE]
            units, scales = self._units(some.flatten(0, 2), layout, input_scales)
            blocks = self._blocks(units.view(*some.shape[:3], -1), layout)
            if not first:
                kept, by_panel = self._layer_like(blocks[:1].expand(len(panels), *blocks.shape[1:]))
            by_panel[first : first + len(some)] = blocks
            if scales is not None:
                all_scales.append(scales.view(*some.shape[:3], -1))
        return kept, torch.cat(all_scales) if all_scales else None

    def _units(
        self, weight: Tensor, layout: PackedFormat, input_scales: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A unit is what one lane takes in at once."""
        if layout == PackedFormat.BF16:
            return _padded(weight.bfloat16(), 1, self._lanes).contiguous().view(torch.int32), None
        if layout == PackedFormat.W16A16:
            integers, scales = self._library.to_int16(weight, input_scales)
            return integers.view(torch.int32), scales
        if input_scales is not None:
            weight = weight / input_scales
        if layout == PackedFormat.W8A16:
            integers, scales = to_int8(weight)
            return integers.flatten(1).view(torch.int16), scales
        whole_row = weight.shape[1] + -weight.shape[1] % HADAMARD_SIZE
        integers, scales = to_int8(weight, whole_row, _spread)
        return (integers.flatten(1) ^ -128).view(torch.int32), scales

    def _blocks(self, panels: Tensor, layout: PackedFormat) -> Tensor:
        """[panel, unit, half, column]"""
        if layout != PackedFormat.BF16 or self._abreast == 1:
            return panels.permute(0, 3, 1, 2)
        # Each `abreast` columns' first terms go first.
        shape = len(panels), 2, self._lanes // self._abreast, self._abreast, -1, 2
        return panels.view(torch.int16).reshape(shape).permute(0, 4, 1, 2, 5, 3)

    def _panels(self, rows: Tensor, gated: bool) -> Tensor:
        """[panel, half, column, ...]. A gate shares its panel with the values that it gates."""
        if gated:
            halves = _padded(rows.unflatten(0, (2, -1)), 1, self._lanes)
            return torch.unflatten(halves, 1, (-1, self._lanes)).transpose(0, 1)
        return torch.unflatten(_padded(rows, 0, 2 * self._lanes), 0, (-1, 2, self._lanes))

    def _layer_like(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's memory, and a view of it in the shape of `blocks`."""
        return (kept := self._blank(blocks)), kept

    def _blank(self, like: Tensor) -> Tensor:
        size = like.nbytes
        if size > len(self._room):
            self._room = huge_page_buffer(max(size, SLAB_BYTES))
        taken, self._room = self._room[:size], self._room[size + -size % CACHE_LINE :]
        return taken.view(like.dtype).view(like.shape)


class AmxPacker(Packer):
    """See native/amx_product.h."""

    def _units(
        self, weight: Tensor, layout: PackedFormat, input_scales: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        units, scales = super()._units(weight, layout, input_scales)
        return _padded(units.view(torch.int32), 1, PLANES), scales

    def _blocks(self, panels: Tensor, layout: PackedFormat) -> Tensor:
        """[panel, plane, turn, half, column]"""
        return torch.unflatten(panels, 3, (-1, PLANES)).permute(0, 4, 3, 1, 2)

    def _layer_like(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        used = blocks[:, 0].nbytes
        size = used + (PLANE_STAGGER - used) % 8192
        planes = self._blank(torch.empty(PLANES, size, dtype=torch.uint8, device="meta"))
        by_plane = planes[:, :used].view(blocks.dtype).view(blocks.transpose(0, 1).shape)
        return planes, by_plane.transpose(0, 1)


def _spread(rows: Tensor) -> Tensor:
    return (rows.reshape(-1, HADAMARD_SIZE) @ _hadamard(HADAMARD_SIZE)).view(rows.shape)


@cache
def _hadamard(size: int) -> Tensor:
    halves = torch.tensor([[0.5, 0.5], [0.5, -0.5]])
    return torch.kron(halves, _hadamard(size // 2)) if size > 2 else halves


def _padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing)) if missing else x
