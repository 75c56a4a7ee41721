"""Runs a function once on symbolic tensors, and records the kernels that it calls."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from vlm_server.kernels.graph import map_leaves


class Call(NamedTuple):
    kernel: str | Callable[..., None]  # a native kernel's name, or a function of tensors
    rows: int
    fields: tuple[Any, ...]  # symbols, constant tensors, numbers and None, in the C++ op's order
    cost: int  # a row's estimated time, in multiply-adds; 0 for an op too cheap to split
    multiply_adds: int = 0  # the exact number for each row, in ops with weights
    weight_bytes: int = 0  # packed weights and scales; for experts, those that one row reads


class Recording:
    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...]) -> None:
        self.calls: list[Call] = []
        self.sizes: list[int] = []  # each buffer's size in bytes; the inputs come first
        inputs = map_leaves(self._symbol_for, examples)
        self.input_count = len(self.sizes)
        self.results = function(*inputs)

    def new_symbol(self, shape: tuple[int, ...], dtype: torch.dtype) -> "Symbol":
        self.sizes.append(math.prod(shape) * dtype.itemsize)
        return Symbol(self, len(self.sizes) - 1, shape, dtype)

    def _symbol_for(self, leaf: Any) -> Any:
        return self.new_symbol(tuple(leaf.shape), leaf.dtype) if isinstance(leaf, Tensor) else leaf


@dataclass(frozen=True)
class Symbol:
    """A symbolic tensor. It supports only `view`, so an op that would not be replayed raises."""

    recording: Recording
    buffer: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, *shape: int) -> Self:
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"cannot view {self.shape} as {shape}")
        return replace(self, shape=shape)


def new_output(like: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns a new symbolic tensor with as many rows as `like`."""
    return cast(Tensor, _recording_of(like).new_symbol((like.shape[0], width), dtype))


def record(
    kernel: str | Callable[..., None],
    out: Tensor,
    *fields: Any,
    cost: int = 0,
    multiply_adds: int = 0,
    weight_bytes: int = 0,
) -> Tensor:
    call = Call(kernel, out.shape[0], (out, *fields), cost, multiply_adds, weight_bytes)
    _recording_of(out).calls.append(call)
    return out


def encode_field(field: Any) -> int:
    """Encodes a field in eight bytes. A symbol is 0 until the graph binds its address."""
    if isinstance(field, Tensor):
        return address_of(field)
    if isinstance(field, float):
        return int.from_bytes(struct.pack("d", field), "little", signed=True)
    return field if isinstance(field, int) else 0


def address_of(tensor: Tensor) -> int:
    if not tensor.is_contiguous():
        raise ValueError("the CPU kernels take contiguous tensors")
    return tensor.data_ptr()


def _recording_of(tensor: object) -> Recording:
    if not isinstance(tensor, Symbol):
        raise TypeError("the CPU back end's ops run only in a compiled function, on its inputs")
    return tensor.recording
