"""Reads the layers of an unquantised checkpoint: bfloat16, float16 or float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.layers import FloatWeights
from vlm_server.kernels.shard import TensorSlice


class ExpertNames(NamedTuple):
    """The names of one expert's three linear modules."""

    gate: str
    up: str
    down: str


class ExpertsSlice(NamedTuple):
    """The part of each expert that a rank holds."""

    hidden_size: int
    intermediate: TensorSlice
    padded_length: int  # the slice is padded with zeros to this length


class FloatReader:
    """Slices, pads and stacks a checkpoint's tensors into `FloatWeights` for a back end to pack."""

    def __init__(self, files: TensorFiles) -> None:
        self._files = files

    def has_layer(self, name: str) -> bool:
        return f"{name}.weight" in self._files

    def tensor(self, name: str) -> Tensor:
        tensor = self._files.read(name)
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"{name} is {tensor.dtype}: quantised checkpoints are not supported")
        return tensor

    def outputs(self, parts: Sequence[tuple[str, TensorSlice]], with_bias: bool) -> FloatWeights:
        """Stacks a slice of the outputs of each named layer. A convolution is flattened."""

        def stacked(kind: str) -> Tensor:
            pieces = [self.sliced(f"{name}.{kind}", 0, part) for name, part in parts]
            return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

        return FloatWeights(stacked("weight").flatten(1), stacked("bias") if with_bias else None)

    def inputs(self, name: str, part: TensorSlice, bias: Tensor | None) -> FloatWeights:
        """Reads a slice of a layer's input columns, and returns it together with `bias`."""
        return FloatWeights(self.sliced(f"{name}.weight", 1, part), bias)

    def separate_experts(
        self, experts: Sequence[ExpertNames], part: ExpertsSlice
    ) -> tuple[FloatWeights, FloatWeights]:
        """Stacks experts that are stored one by one into `Experts.up` and `Experts.down`."""

        def matrix(name: str, *shape: int) -> Tensor:
            if (tensor := self.tensor(f"{name}.weight")).shape != shape:
                raise _mismatch(f"{name}.weight", list(tensor.shape), list(shape))
            return tensor

        hidden, inner = part.hidden_size, part.intermediate.full_size
        return _stack_experts(
            [matrix(names.gate, inner, hidden) for names in experts],
            [matrix(names.up, inner, hidden) for names in experts],
            [matrix(names.down, hidden, inner) for names in experts],
            part,
        )

    def fused_experts(
        self, gate_up: str, down: str, num_experts: int, part: ExpertsSlice
    ) -> tuple[FloatWeights, FloatWeights]:
        """Builds `Experts.up` and `Experts.down` from two tensors that hold all experts.

        Some checkpoints have [experts, outputs, inputs] and others [experts, inputs, outputs].
        The order is detected from both tensors' shapes, because one of them may be square.
        """
        stored = [self.tensor(gate_up), self.tensor(down)]
        hidden, inner = part.hidden_size, part.intermediate.full_size
        implied = [[num_experts, 2 * inner, hidden], [num_experts, hidden, inner]]
        for both in stored, [tensor.mT for tensor in stored]:
            if [list(tensor.shape) for tensor in both] == implied:
                gates, ups = both[0].chunk(2, 1)
                return _stack_experts(gates.unbind(), ups.unbind(), both[1].unbind(), part)
        raise _mismatch(f"{gate_up} with {down}", [list(x.shape) for x in stored], implied)

    def sliced(self, name: str, dim: int, part: TensorSlice) -> Tensor:
        """Reads a slice of one dimension of a tensor, after checking that dimension's size."""
        tensor = self.tensor(name)
        if tensor.shape[dim] != part.full_size:
            raise _mismatch(name, list(tensor.shape), part.full_size)
        piece = tensor.movedim(dim, 0)[part.start : part.start + part.length]
        if missing := part.length - len(piece):
            piece = torch.cat([piece, piece.new_zeros(missing, *piece.shape[1:])])
        return piece.movedim(0, dim)


def _stack_experts(
    gates: Sequence[Tensor], ups: Sequence[Tensor], downs: Sequence[Tensor], part: ExpertsSlice
) -> tuple[FloatWeights, FloatWeights]:
    kept = slice(part.intermediate.start, part.intermediate.start + part.intermediate.length)
    all_up = gates[0].new_zeros(2 * len(gates), part.padded_length, part.hidden_size)
    all_down = downs[0].new_zeros(len(downs), part.hidden_size, part.padded_length)
    length = len(gates[0][kept])
    for padded, matrix in zip(all_up, (*gates, *ups), strict=True):
        padded[:length] = matrix[kept]
    for padded, matrix in zip(all_down, downs, strict=True):
        padded[:, :length] = matrix[:, kept]
    return FloatWeights(all_up.flatten(0, 1)), FloatWeights(all_down.flatten(0, 1))


def _mismatch(name: str, shape: object, implied: object) -> ValueError:
    return ValueError(f"{name} is {shape}, but the config implies {implied}")
