"""Records the small ops, which need no packed weights and are the same for every variant."""

from typing import get_args

from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.cpu.fields import (
    MAX_HEAD_DIM,
    check_floats,
    check_norm,
    check_rotations,
    check_shape,
    norm_fields,
    require,
)
from vlm_server.kernels.cpu.recording import new_output, record
from vlm_server.kernels.layers import GateActivation, Norm, Rotary

MAX_CONCAT_PARTS = 8  # as in native/elementwise.h


class RowOps(Backend):
    """The part of `CpuBackend` that records those ops."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        check_shape(y, x.shape)
        return record("add", new_output(x, x.shape[1]), x, y, x.shape[1])

    def normalize(
        self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        check_norm(x, norm)
        check_floats(residual, x.shape)
        fields = x, residual, x.shape[1], *norm_fields(norm), float(scale)
        return record("normalize", new_output(x, x.shape[1]), *fields)

    def gate(
        self, x: Tensor, gate: Tensor, activation: GateActivation, residual: Tensor | None = None
    ) -> Tensor:
        rows, width = x.shape
        check_floats(gate, (rows, 1 if gate.shape[1] == 1 else width))
        check_floats(residual, x.shape)
        kind = get_args(GateActivation).index(activation)
        return record("gate", new_output(x, width), x, gate, residual, width, gate.shape[1], kind)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return record("soft_cap", new_output(x, x.shape[1]), x, x.shape[1], float(cap))

    def clamp(self, x: Tensor, bounds: Tensor) -> Tensor:
        check_floats(bounds, (2,))
        return record("clamp", new_output(x, x.shape[1]), x, bounds, x.shape[1])

    def average_pool(self, x: Tensor, size: int, scale: Tensor, shift: Tensor) -> Tensor:
        rows, width = x.shape
        check_floats(scale, (width,))
        check_floats(shift, (width,))
        out = new_output(x.view(rows // size, size * width), width)
        return record("average_pool", out, x, scale, shift, width, size)

    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        if not 0 <= start < start + width <= x.shape[1]:
            raise ValueError(f"rows of width {x.shape[1]} have no {width} columns from {start}")
        check_floats(x, x.shape)
        return record("columns", new_output(x, width), x, x.shape[1], start, width)

    def concat(self, *parts: Tensor) -> Tensor:
        require(len(parts) <= MAX_CONCAT_PARTS, f"a concatenation of {len(parts)} tensors")
        for part in parts:
            check_floats(part, (parts[0].shape[0], part.shape[1]))
        width = sum(part.shape[1] for part in parts)
        fields = [field for part in parts for field in (part, part.shape[1])]
        return record("concat", new_output(parts[0], width), width, *fields)

    def gather_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return record("gather_rows", new_output(indices, x.shape[1]), x, indices, x.shape[1])

    def rotations(self, positions: Tensor, rotary: Rotary) -> Tensor:
        half = rotary.frequencies.shape[0]
        out = new_output(positions, 2 * half)
        fields = rotary.frequencies, rotary.axes, float(rotary.scale), half
        return record("rotations", out, positions, positions.shape[1], *fields)

    def rotate(self, x: Tensor, norm: Norm, rotations: Tensor) -> Tensor:
        (rows, width), head_dim = x.shape, norm.weight.shape[0]
        require(head_dim <= MAX_HEAD_DIM, f"heads wider than {MAX_HEAD_DIM}")
        check_norm(x, norm)
        check_rotations(rotations, rows, head_dim)
        fields = x, rotations, width // head_dim, rotations.shape[1], *norm_fields(norm)
        return record("rotate", new_output(x, width), *fields)
