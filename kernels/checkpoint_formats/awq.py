"""Reads AWQ's `gemm` format."""

from vlm_server.kernels.checkpoint_formats.config import QuantizationConfig
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.stored import (
    StoredMatrix,
    symmetric_zero_point,
    unpack,
    with_scales,
)

BITS = 4
PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # where in a word each of its eight outputs is


def read(files: TensorFiles, name: str, config: QuantizationConfig) -> StoredMatrix:
    """All tensors have the outputs last. Values and zero points are packed along the outputs."""
    values = unpack(name, files.read(f"{name}.qweight").t(), BITS, 0, PLACES)
    words = files.read_optional(f"{name}.qzeros")
    zeros = (
        symmetric_zero_point(BITS) if words is None else unpack(name, words.t(), BITS, 0, PLACES)
    )
    scales = files.read(f"{name}.scales").t()
    return with_scales(name, values, BITS, scales, zeros, config.block_sizes)
