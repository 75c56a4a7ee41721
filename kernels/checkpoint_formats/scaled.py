"""Reads weights that are stored a byte each, beside their scales: FP8, and int8.

transformers' and vLLM's FP8 checkpoints have them, and so do compressed-tensors' W8A8 and FP8.
"""

import torch
from torch import Tensor

from vlm_server.kernels.checkpoint_formats.config import QuantizationConfig
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.stored import (
    StoredMatrix,
    reordered_groups,
    symmetric_zero_point,
    with_scales,
)

SCALE_SUFFIXES = "_scale_inv", "_scale"  # despite its name, the first usually multiplies too


def scale_name(files: TensorFiles, tensor: str) -> str | None:
    return next((tensor + end for end in SCALE_SUFFIXES if tensor + end in files), None)


def read(files: TensorFiles, name: str, config: QuantizationConfig) -> StoredMatrix:
    tensor = f"{name}.weight"
    return _matrix(tensor, *_tensors(files, tensor), config, reordered_groups(files, tensor))


def read_fused(
    files: TensorFiles, tensor: str, config: QuantizationConfig, transposed: bool
) -> list[StoredMatrix]:
    """Reads each expert of a tensor that holds all. If `transposed`, its inputs come first."""
    values, scales, zero_points = _tensors(files, tensor)
    values = values.mT if transposed else values

    def of_expert(grid: Tensor, index: int) -> Tensor:
        if len(grid := torch.atleast_1d(grid)) not in (1, len(values)):
            raise ValueError(f"{tensor} has {len(values)} experts, and scales for {len(grid)}")
        grid = grid[index % len(grid)]
        is_per_output = grid.dim() < 2 or grid.shape == (values.shape[1], 1)
        return grid.T if transposed and not is_per_output else grid

    if transposed:  # the config gives a block's sizes in the stored order too
        swapped = (
            x._replace(block_rows=x.group_size, group_size=x.block_rows) for x in config.schemes
        )
        config = config._replace(schemes=tuple(swapped))
    matrices = []
    for index, expert in enumerate(values):
        zeros = None if zero_points is None else of_expert(zero_points, index)
        matrices.append(_matrix(tensor, expert, of_expert(scales, index), zeros, config))
    return matrices


def _tensors(files: TensorFiles, tensor: str) -> tuple[Tensor, Tensor, Tensor | None]:
    scales = files.read(scale_name(files, tensor) or f"{tensor}_scale")
    return files.read(tensor), scales, files.read_optional(f"{tensor}_zero_point")


def _matrix(
    name: str,
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    config: QuantizationConfig,
    groups: Tensor | None = None,
) -> StoredMatrix:
    sizes = config.block_sizes
    if config.scales_divide:
        scales = scales.float().reciprocal()
    if values.dim() == 2 and values.dtype == torch.float8_e4m3fn:
        if zeros is not None and zeros.float().any():
            raise ValueError(f"{name} is FP8 with zero points, which is not supported")
        return with_scales(name, values.view(torch.uint8), 8, scales, None, sizes, groups)
    if values.dim() == 2 and values.dtype == torch.int8 and config.method == "compressed-tensors":
        zeros = symmetric_zero_point(8) if zeros is None else _unsigned(zeros.to(torch.int8))
        return with_scales(name, _unsigned(values), 8, scales, zeros, sizes, groups)
    found = f"{values.dtype} {list(values.shape)}"
    raise ValueError(f"{name} is {found}, which is not supported under {config.method}")


def _unsigned(x: Tensor) -> Tensor:
    """Adds 128 to int8 values."""
    return x.view(torch.uint8) ^ 128
