"""Reads GPTQ's two formats, with four or eight bits and with or without act-order."""

from vlm_server.kernels.checkpoint_formats.config import QuantizationConfig, unsupported
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.stored import (
    StoredMatrix,
    packed_bits,
    symmetric_zero_point,
    unpack,
    with_scales,
)

ONE_IN_EACH_FIELD = {4: 0x1111_1111, 8: 0x0101_0101}


def read(files: TensorFiles, name: str, config: QuantizationConfig) -> StoredMatrix:
    """All tensors have the outputs last. Values are packed along inputs, zeros along outputs."""
    if name.endswith(".embed_tokens"):  # its groups run across tokens, not along a token's row
        raise unsupported(f"has an embedding table in GPTQ ({name})")
    words, zero_words, scales = (
        files.read(f"{name}.{kind}").t() for kind in ("qweight", "qzeros", "scales")
    )
    bits = packed_bits(name, len(scales), len(zero_words))
    if (groups := files.read_optional(f"{name}.g_idx")) is not None:
        bits = packed_bits(name, len(groups), words.shape[1])  # few outputs fit either width
    values, zeros = unpack(name, words, bits, 1), unpack(name, zero_words, bits, 0)[: len(scales)]
    # Qwen3.5's official checkpoints store the zero points themselves, but do not say `gptq_v2`.
    are_already_right = config.is_symmetric and (zeros == symmetric_zero_point(bits)).all()
    if config.zeros_minus_one and not are_already_right:
        # The ones were subtracted from whole words, so a zero point of 0 borrowed from the next.
        zeros = unpack(name, zero_words + ONE_IN_EACH_FIELD[bits], bits, 0)[: len(scales)]
    if groups is not None:
        values = values[:, : len(groups)]
    return with_scales(name, values, bits, scales, zeros, config.block_sizes, groups)
