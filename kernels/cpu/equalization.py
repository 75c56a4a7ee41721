"""Moves the differences in size between a matrix's columns to its inputs, as SmoothQuant does.

Integers that share a scale have the same absolute error. That is harmless only if all of a row's
inputs meet weights of about the same size. A model's outlier channels meet very small ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.kernels.cpu.library import Library

# Columns within this ratio need no scales: 16-bit products are 20 times finer than bfloat16's.
EVEN_RATIO = 8
# Rows may ignore an input by this much before 16-bit products become coarser than bfloat16's.
OUTLIER_RATIO = 128
LARGEST_EXPONENT = 60
BLOCK_ROWS = 64  # at least, so that no column of a block is small by chance
MAX_BLOCKS = 512
BLOCKS_AT_ONCE = 16  # so that no bfloat16 copy of a whole layer is made


class Equalization(NamedTuple):
    scales: Tensor | None  # [inputs] powers of two: they divide the columns and multiply the inputs
    is_even: bool  # whether they suit every block of rows, such as each expert's


def equalize(weight: Tensor, library: Library) -> Equalization:
    squares = _squares_by_block(weight, library)
    columns = squares.sum(0)
    smallest, largest = map(float, columns.aminmax())
    if not 0 < largest < torch.inf:
        return Equalization(None, is_even=largest == 0)
    scales = None
    if largest > smallest * EVEN_RATIO**2:
        used = columns > 0
        exponents = (columns / columns[used].median()).log2_().div_(2).round_()
        scales = exponents.clamp_(-LARGEST_EXPONENT, LARGEST_EXPONENT).exp2_()
        squares = squares.div_(scales.square())[:, used]
    is_even = (squares.amin(1) * OUTLIER_RATIO**2 >= squares.mean(1)).all()
    return Equalization(scales, bool(is_even))


def _squares_by_block(weight: Tensor, library: Library) -> Tensor:
    """[blocks, inputs] sums of squares, to which large rows add no more than small ones."""
    blocks = min(max(len(weight) // BLOCK_ROWS, 1), MAX_BLOCKS)
    squares = torch.zeros(blocks, weight.shape[1])
    for first in range(0, blocks, BLOCKS_AT_ONCE):
        end = min(first + BLOCKS_AT_ONCE, blocks)
        rows = weight[len(weight) * first // blocks : len(weight) * end // blocks]
        library.add_column_squares(rows.bfloat16().contiguous(), squares[first:end])
    return squares
