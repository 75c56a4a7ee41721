"""Computes multiply-adds and bytes from a model's layer description (`ModelSpec`)."""

import math
from collections import Counter
from collections.abc import Sequence

from vlm_server.families.architecture import Architecture
from vlm_server.kernels.checkpoint_formats.config import GROUP_UNIT
from vlm_server.kernels.specs import GROUP_BYTES, LayerSpec, MatrixSpec, ModelSpec
from vlm_server.settings.limits import ComputeCosts, WindowCost

BYTES_PER_VALUE = {"bfloat16": 2, "float32": 4, "float8_e4m3fn": 1}
INT8_BYTES = 1 + 2 / 64  # 64 weights share a bfloat16 scale
INT4_BYTES = 0.5 + GROUP_BYTES / 64  # 64 weights share a scale and a zero point


def compute_costs(model: Architecture) -> ComputeCosts:
    """Returns the multiply-adds of the layers, without the embeddings, the head and the like.

    Tail layers are left out too, since most of a prompt's tokens skip them.
    """
    layers = [layer for layer in model.decoder.spec().layers if not layer.is_tail]
    token, token_pair, token_windows = _layer_costs(layers)
    patch, patch_pair, patch_windows = (
        _layer_costs(model.vision.spec().layers) if model.vision else (1, 0, ())
    )
    return ComputeCosts(token, token_pair, patch, patch_pair, token_windows, patch_windows)


def tail_costs(spec: ModelSpec) -> ComputeCosts:
    """Returns the multiply-adds of a decoder's tail layers."""
    token, token_pair, windows = _layer_costs([layer for layer in spec.layers if layer.is_tail])
    return ComputeCosts(token, token_pair, token_windows=windows)


def multiply_adds(matrix: MatrixSpec) -> float:
    """Returns what a matrix costs for one token or patch."""
    return matrix.outputs * matrix.inputs * matrix.experts_per_token * matrix.uses_per_row


def bytes_per_weight(matrix: MatrixSpec, dtype: str) -> float:
    """Returns the bytes that one weight of a matrix takes, in a model loaded as `dtype`.

    w8a8 weights are counted at the size of `dtype`, since only some processors store them as int8.
    """
    if matrix.stored:
        return matrix.stored.bits / 8 + GROUP_BYTES * groups_per_weight(matrix)
    sizes = {"w8a16": INT8_BYTES, "w8a8_grouped": INT8_BYTES, "w4a8": INT4_BYTES}
    return sizes.get(matrix.weight_format, BYTES_PER_VALUE[dtype])


def groups_per_weight(matrix: MatrixSpec) -> float:
    """Returns the scales for each weight of a matrix that is stored quantized, and else 0.

    A rank's slice that cuts the stored groups has smaller ones.
    """
    if not matrix.stored:
        return 0
    return 1 / max(math.gcd(matrix.stored.group_size, matrix.inputs), GROUP_UNIT)


def kv_bytes_per_token(spec: ModelSpec, kv_dtype: str) -> int:
    """Returns the size of one token's keys and values, summed over all layers."""
    itemsize, caches = BYTES_PER_VALUE[kv_dtype], [x.cache for x in spec.layers if x.cache]
    return sum(cache.page_bytes(1, itemsize) for cache in caches) - state_bytes(spec)


def state_bytes(spec: ModelSpec) -> int:
    """Returns what a sequence's caches take whatever its length, summed over all layers."""
    return sum(layer.cache.page_bytes(0, 0) for layer in spec.layers if layer.cache)


def _layer_costs(layers: Sequence[LayerSpec]) -> tuple[int, int, tuple[WindowCost, ...]]:
    """Returns three costs in multiply-adds, each summed over the layers.

    They are for one token or patch, for one query-key pair under full attention, and for one
    query-key pair at each size of attention window.
    """
    row = sum(multiply_adds(matrix) for layer in layers for matrix in layer.matrices)
    row += sum(layer.cache.multiply_adds for layer in layers if layer.cache)
    pair_by_window = Counter[int | None]()
    for attention in (layer.attention for layer in layers if layer.attention):
        pair_by_window[attention.window] += 2 * attention.num_heads * attention.head_dim
    windows = (WindowCost(window, pair) for window, pair in pair_by_window.items() if window)
    return round(row), pair_by_window[None], tuple(windows)
