"""The record that each quantized format's reader returns, and the steps that they share."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.kernels.checkpoint_formats.files import TensorFiles

WORD_BITS = 32


class StoredMatrix(NamedTuple):
    """A module's quantized weights, unpacked. A weight is (value - zero point) * scale."""

    values: Tensor  # [outputs, inputs] uint8: unsigned integers, or the bits of float8_e4m3fn
    bits: int
    scales: Tensor  # [outputs, groups]
    zero_points: Tensor | None  # [outputs, groups] uint8, or None for FP8
    groups: Tensor  # [inputs] int64: the group of each input

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantized(self) -> Tensor:
        if self.zero_points is None:
            steps = self.values.view(torch.float8_e4m3fn).float()
        else:
            steps = self.values.float() - self.zero_points[:, self.groups]
        return steps * self.scales[:, self.groups].float()


def unpack(name: str, words: Tensor, bits: int, dim: int, order: Sequence[int] = ()) -> Tensor:
    """Splits a matrix of int32 words into unsigned values, which multiplies the size of `dim`.

    `order` gives each value's place in its word, from the lowest bits up.
    """
    if words.dtype != torch.int32 or words.dim() != 2:
        raise ValueError(
            f"{name} is packed in {words.dtype} {list(words.shape)}, not in int32 rows"
        )
    words, mask = words.contiguous(), (1 << bits) - 1
    places = order or range(WORD_BITS // bits)
    fields = [(words >> bits * place).to(torch.uint8) & mask for place in places]
    return torch.stack(fields, dim + 1).flatten(dim, dim + 1)


def packed_bits(name: str, num_values: int, num_words: int) -> int:
    """Returns the width of values of which `num_values` fill `num_words`."""
    for bits in 4, 8:
        if math.ceil(num_values * bits / WORD_BITS) == num_words:
            return bits
    raise ValueError(f"{name} has {num_values} values in {num_words} words: not 4 or 8 bits each")


def with_scales(
    name: str,
    values: Tensor,
    bits: int,
    scales: Tensor,
    zero_points: Tensor | None,
    block_sizes: Iterable[tuple[int, int]] = (),
    groups: Tensor | None = None,
) -> StoredMatrix:
    """Builds the record from a grid of scales: per tensor, output, group or block.

    `block_sizes` are the config's (outputs, inputs). They are needed if the last block is partial.
    `groups` gives each input's group, if those are not consecutive.
    """
    if scales.dtype == torch.uint8 or not scales.is_floating_point():
        raise ValueError(f"the scales of {name} are {scales.dtype}, which is not supported")
    scales, (outputs, inputs) = _grid(scales).float(), values.shape
    heights, widths = zip((1, 1), *block_sizes, strict=True)
    rows = _block_of_each(name, outputs, len(scales), heights)
    if groups is None:
        groups = _block_of_each(name, inputs, scales.shape[1], widths)
    elif groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise ValueError(f"the g_idx of {name} does not suit its {inputs} inputs and its scales")
    if zero_points is not None:
        if (zero_points := _grid(zero_points)).shape not in (scales.shape, (1, 1)):
            raise ValueError(f"the zero points and the scales of {name} differ in shape")
        zero_points = zero_points.expand_as(scales)[rows]
    return StoredMatrix(values, bits, scales[rows], zero_points, groups.long())


def reordered_groups(files: TensorFiles, tensor: str) -> Tensor | None:
    """Reads compressed-tensors' group of each input. It stores -1s if they are consecutive."""
    groups = files.read_optional(f"{tensor}_g_idx")
    return None if groups is None or (groups == -1).all() else groups


def symmetric_zero_point(bits: int) -> Tensor:
    return torch.tensor(1 << bits - 1, dtype=torch.uint8)


def _grid(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, 1)


def _block_of_each(name: str, length: int, count: int, sizes: Iterable[int]) -> Tensor:
    """Returns the block of each index, for a dimension that has `count` blocks."""
    exact = length // count if count and length % count == 0 else 0
    for size in *sizes, exact:
        if size and math.ceil(length / size) == count:
            return torch.arange(length) // size
    raise ValueError(f"{name} has {count} scales for a dimension of {length}")
