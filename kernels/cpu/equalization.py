"""Rescales a weight matrix's columns to similar magnitudes before quantization, like SmoothQuant.

Each column is divided by a scale, and its input is multiplied by the same scale. Weights that share
a quantization scale all get the same absolute error. Without equalization, that error would swamp
the very small weights that a model has for its outlier input channels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.kernels.cpu.library import Library

# A matrix is not equalized if its largest column norm is at most this many times its smallest.
# W16A16 can afford that, because it has 20 times less error than bfloat16.
EVEN_RATIO = 8
# The rows are checked in blocks. If one column of a block is this many times smaller than the
# block's average column, an outlier in its input makes W16A16 less precise than bfloat16.
OUTLIER_RATIO = 128
LARGEST_EXPONENT = 60
BLOCK_ROWS = 64  # the fewest rows in a block; with fewer, a column could be small by chance
MAX_BLOCKS = 512
BLOCKS_PER_CHUNK = 16  # blocks converted at a time, to avoid a bfloat16 copy of the whole layer


class Equalization(NamedTuple):
    scales: Tensor | None  # [inputs] powers of two: they divide the columns and multiply the inputs
    suits_all_rows: bool  # whether every block of rows, such as an expert, is within OUTLIER_RATIO


def equalize(weight: Tensor, library: Library) -> Equalization:
    squares = _squares_by_block(weight, library)
    columns = squares.sum(0)
    smallest, largest = map(float, columns.aminmax())
    if not 0 < largest < torch.inf:
        return Equalization(None, suits_all_rows=largest == 0)
    scales = None
    if largest > smallest * EVEN_RATIO**2:
        used = columns > 0
        exponents = (columns / columns[used].median()).log2_().div_(2).round_()
        scales = exponents.clamp_(-LARGEST_EXPONENT, LARGEST_EXPONENT).exp2_()
        squares = squares.div_(scales.square())[:, used]
    suits_all_rows = (squares.amin(1) * OUTLIER_RATIO**2 >= squares.mean(1)).all()
    return Equalization(scales, bool(suits_all_rows))


def _squares_by_block(weight: Tensor, library: Library) -> Tensor:
    """Returns [blocks, inputs] sums of squares, with each row normalised to count equally."""
    blocks = min(max(len(weight) // BLOCK_ROWS, 1), MAX_BLOCKS)
    squares = torch.zeros(blocks, weight.shape[1])
    for first in range(0, blocks, BLOCKS_PER_CHUNK):
        end = min(first + BLOCKS_PER_CHUNK, blocks)
        rows = weight[len(weight) * first // blocks : len(weight) * end // blocks]
        library.add_column_squares(rows.bfloat16().contiguous(), squares[first:end])
    return squares
