"""Converts layers to the fields of the C++ structs, and checks what the kernels assume."""

from typing import Any

import torch
from torch import Tensor

from vlm_server.kernels.cpu.layout import PackedFormat, Storage
from vlm_server.kernels.layers import Linear, Norm

MAX_HEAD_DIM, MAX_PACKED_HEAD_DIM = 512, 256  # as in native/kv_layout.h


def norm_fields(norm: Norm | None) -> tuple[Any, ...]:
    if norm is None:
        return None, None, 0, 0
    check_floats(norm.weight, (width := norm.weight.shape[0],))
    return norm.weight, norm.bias, width, float(norm.eps)


def head_norm_fields(norms: tuple[Norm, ...] | None, head_dim: int) -> list[Any]:
    """Returns the fields of the queries', keys' and values' norms. The last ones may be missing."""
    for norm in norms or ():
        check_shape(norm.weight, (head_dim,))
    return [field for norm in (*(norms or ()), None, None, None)[:3] for field in norm_fields(norm)]


def layer_fields(layer: Linear) -> tuple[Any, ...]:
    if layer.clamps is not None:
        check_floats(layer.clamps, (4,))
    sizes, plane_bytes = (layer.inputs, layer.outputs), layer.weight.shape[-1]
    scales = layer.scales, layer.input_scales
    packed = layer.weight, layer.bias, *sizes, *scales, layer.clamps, layer.layout, plane_bytes
    groups = 0 if layer.group_scales is None else layer.group_scales.shape[1]
    terms = layer.inputs if layer.input_order is None else layer.input_order.shape[0]
    stored = _storage(layer), layer.group_scales, groups, layer.group_size
    return *packed, *stored, layer.input_order, terms, layer.hadamard


def lora_fields(layer: Linear | None, rows: int) -> tuple[Any, ...]:
    if layer is None or (lora := layer.lora) is None:
        return None, 0, None, None, 0
    count = lora.row_adapters.shape[0]
    require(count == 1 or count >= rows, f"adapters for {count} of {rows} rows")
    return lora.row_adapters, int(count > 1), lora.a, lora.table, lora.table.shape[1]


def _storage(layer: Linear) -> Storage:
    if layer.weight.dtype == torch.float8_e4m3fn:
        return Storage.FP8
    return {0: Storage.AS_MULTIPLIED, 4: Storage.UINT4, 8: Storage.UINT8}[layer.bits]


def cache_fields(cache: Tensor) -> tuple[Any, ...]:
    return cache, cache.shape[0], *cache.shape[2:], cache.dtype == torch.float8_e4m3fn


def costs(*layers: Linear) -> dict[str, int]:
    """Returns the cost fields of the `Call` that multiplies by these layers."""
    tensors = [x for layer in layers for x in (layer.weight, layer.scales, layer.group_scales)]
    return {
        "cost": sum(map(_cost, layers)),
        "multiply_adds": sum(layer.inputs * layer.outputs for layer in layers),
        "weight_bytes": sum(tensor.nbytes for tensor in tensors if tensor is not None),
    }


def _cost(layer: Linear) -> int:
    """Estimates the time per row, in multiply-adds. Products of bytes count half."""
    has_bytes = layer.layout in (PackedFormat.W8A8, PackedFormat.GROUPED_A8)
    return layer.inputs * layer.outputs // (2 if has_bytes else 1)


def require(condition: bool, unsupported: str) -> None:
    if not condition:
        raise ValueError(f"the CPU kernels do not take {unsupported}; use --cpu-kernels reference")


def check_fit(
    x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None, outputs: int
) -> None:
    """Checks the shapes, which the kernels do not. A checkpoint may disagree with its config."""
    check_shape(x, (x.shape[0], layer.inputs))
    if norm is not None:
        check_norm(x, norm)
    if residual is not None:
        check_shape(residual, (x.shape[0], outputs))


def check_norm(x: Tensor, norm: Norm) -> None:
    if (width := x.shape[1]) % norm.weight.shape[0]:
        raise ValueError(f"a norm of width {norm.weight.shape[0]} meets rows of width {width}")


def check_rotations(rotations: Tensor, rows: int, head_dim: int) -> None:
    check_floats(rotations, (rows, min(rotations.shape[1], head_dim)))


def check_floats(x: Tensor | None, shape: tuple[int, ...]) -> None:
    """Checks that `x`, unless it is None, is float32 and has this shape."""
    if x is not None:
        require(x.dtype == torch.float32, f"{x.dtype} in place of float32")
        check_shape(x, shape)


def check_shape(x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"the layers do not fit together: expected {shape}, but got {x.shape}")
