"""Rescales FP8 weights by powers of two, so that the kernels can multiply them as int16."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.cpu.equalization import equalize
from vlm_server.kernels.cpu.library import Library
from vlm_server.kernels.layers import QuantizedWeights
from vlm_server.kernels.quantization import GROUP_SIZE

INTEGER_FACTOR = 64  # the kernels multiply by this times each FP8 value
MAX_INTEGER = INTEGER_FACTOR * torch.finfo(torch.float8_e4m3fn).max
MAX_NORM = 65400  # of the integers in one sum; see group_scale in native/operands.h
ROWS_AT_ONCE = 64  # so that the passes stay in the cache; with 256 they take 1.6 times as long


def as_integers(weights: QuantizedWeights, library: Library) -> QuantizedWeights | None:
    """Returns weights whose values times INTEGER_FACTOR are integers, with those integers' scales.

    As with W16A16, the columns are equalized, and only a value below about a thousandth of the
    others in its group loses bits. Returns None if that would be too imprecise for some row.
    The weights must come from a checkpoint, and so have no input scales yet.
    """
    chunks = [slice(at, at + ROWS_AT_ONCE) for at in range(0, len(weights.values), ROWS_AT_ONCE)]
    columns, order = torch.arange(weights.values.shape[1]), weights.input_order
    is_used = columns < weights.inputs if order is None else order >= 0
    matrix = torch.empty(weights.values.shape, dtype=torch.bfloat16)
    for rows in chunks:
        matrix[rows] = weights.columns(rows).where(is_used, 0)
    input_scales, suits_all_rows = equalize(matrix, library)
    if not suits_all_rows:
        return None
    values, scales = torch.empty_like(weights.values), torch.empty_like(weights.scales)
    for rows in chunks:
        some = weights.values[rows].float().where(is_used, 0)
        some = some if input_scales is None else some / input_scales
        groups = some.unflatten(1, (-1, weights.group_size))
        units = _units(groups)
        values[rows] = (groups / units[..., None]).round_().flatten(1) / INTEGER_FACTOR
        scales[rows] = weights.scales[rows] * units
    if input_scales is not None:
        input_scales = F.pad(input_scales, (0, -len(input_scales) % GROUP_SIZE), value=1)
    return weights._replace(values=values, scales=scales, input_scales=input_scales)


def _units(groups: Tensor) -> Tensor:
    """Returns, for each group, the smallest power of two that keeps its integers within limits."""
    summed = GROUP_SIZE if groups.shape[2] % GROUP_SIZE == 0 else GROUP_SIZE // 2
    # Equalization can make values so large that their squares overflow float32.
    sums = groups.double().unflatten(2, (-1, summed))
    norms = torch.linalg.vector_norm(sums, dim=3).amax(2).float()
    least = torch.maximum(norms / MAX_NORM, groups.abs().amax(2) / MAX_INTEGER)
    return least.where(least > 0, 1).log2_().ceil_().exp2_()
