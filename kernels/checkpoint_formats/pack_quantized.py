"""Reads compressed-tensors' `pack-quantized` format: W4A16 and W8A16."""

from torch import Tensor

from vlm_server.kernels.checkpoint_formats.config import QuantizationConfig
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.stored import (
    StoredMatrix,
    packed_bits,
    reordered_groups,
    symmetric_zero_point,
    unpack,
    with_scales,
)


def read(files: TensorFiles, name: str, config: QuantizationConfig) -> StoredMatrix:
    _, inputs = files.read(f"{name}.weight_shape").tolist()
    return _matrix(name, config, inputs, *_tensors(files, f"{name}.weight"))


def read_fused(
    files: TensorFiles, tensor: str, config: QuantizationConfig, inputs: int
) -> list[StoredMatrix]:
    """Reads each expert of a tensor that holds all. Not every writer stores its shape."""
    files.read_optional(f"{tensor}_shape")
    words, scales, *optional = _tensors(files, tensor)
    if any(x is not None and x.shape[:1] != words.shape[:1] for x in (scales, *optional)):
        raise ValueError(f"the tensors of {tensor} are not all for {len(words)} experts")

    def expert(index: int) -> StoredMatrix:
        zeros, groups = (None if x is None else x[index] for x in optional)
        return _matrix(tensor, config, inputs, words[index], scales[index], zeros, groups)

    return [expert(index) for index in range(len(words))]


def _tensors(
    files: TensorFiles, tensor: str
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    words, scales = files.read(f"{tensor}_packed"), files.read(f"{tensor}_scale")
    zeros = files.read_optional(f"{tensor}_zero_point")
    return words, scales, zeros, reordered_groups(files, tensor)


def _matrix(
    name: str,
    config: QuantizationConfig,
    inputs: int,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
) -> StoredMatrix:
    """Values are packed along the inputs, and zero points along the outputs."""
    bits = packed_bits(name, inputs, words.shape[-1])
    if zeros is None:
        zeros = symmetric_zero_point(bits)
    elif zeros.dtype == words.dtype:
        zeros = unpack(name, zeros, bits, 0)[: len(words)]
    else:  # not packed, and signed
        zeros = (zeros.int() + symmetric_zero_point(bits)).byte()
    values = unpack(name, words, bits, 1)[:, :inputs]
    return with_scales(name, values, bits, scales, zeros, config.block_sizes, groups)
