"""Reads compressed-tensors' `pack-quantized` format: W4A16 and W8A16."""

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
    """Values are packed along the inputs, and zero points along the outputs."""
    words, scales = files.read(f"{name}.weight_packed"), files.read(f"{name}.weight_scale")
    outputs, inputs = files.read(f"{name}.weight_shape").tolist()
    bits = packed_bits(name, inputs, words.shape[-1])
    zeros = files.read_optional(f"{name}.weight_zero_point")
    if zeros is None:
        zeros = symmetric_zero_point(bits)
    elif zeros.dtype == words.dtype:
        zeros = unpack(name, zeros, bits, 0)[:outputs]
    else:  # not packed, and signed
        zeros = (zeros.int() + symmetric_zero_point(bits)).byte()
    groups = reordered_groups(files, f"{name}.weight")
    values = unpack(name, words, bits, 1)[:, :inputs]
    return with_scales(name, values, bits, scales, zeros, config.block_sizes, groups)
