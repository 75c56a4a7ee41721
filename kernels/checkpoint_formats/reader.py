"""Reads a rank's part of each layer, whatever the format in which its modules are stored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vlm_server.kernels.checkpoint_formats import assembly, awq, gptq, pack_quantized, scaled
from vlm_server.kernels.checkpoint_formats.assembly import Matrix
from vlm_server.kernels.checkpoint_formats.config import read_quantization, unsupported
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.stored import StoredMatrix
from vlm_server.kernels.layers import Weights
from vlm_server.kernels.shard import TensorSlice

FLOAT_TYPES = torch.bfloat16, torch.float16, torch.float32
# For each method that packs values into words: the tensor that holds them, and its reader.
PACKED = {
    "compressed-tensors": ("weight_packed", pack_quantized.read),
    "awq": ("qweight", awq.read),
    "gptq": ("qweight", gptq.read),
}
# Fixed scales for activations and the KV cache. The back ends choose their own, or round nothing.
ACTIVATION_SCALES = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("activation_scale", ".act_scale", ".kv_scale"),
    *(f".{x}_{kind}" for x in "qkv" for kind in ("scale", "zero_point")),
)
# A module's tensors that its format's reader may leave unread. The config decides on a bias.
HARMLESS_KINDS = "bias", "weight", "weight_shape"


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


class CheckpointReader:
    """Turns a checkpoint's modules into `Weights` for a back end to pack."""

    def __init__(self, files: TensorFiles) -> None:
        self._files = files
        self._config = read_quantization(files.folder) if files.folder else None
        if self._config:
            files.unread -= {name for name in files.unread if name.endswith(ACTIVATION_SCALES)}
            for name in sorted(name for name in files.unread if name.endswith(".scales")):
                if f"{name.removesuffix('scales')}qweight" not in files:  # as AWQ's after a GELU
                    raise unsupported(f"scales a module that has no qweight ({name})")

    def has_layer(self, name: str) -> bool:
        return f"{name}.weight" in self._files or self._is_packed(name)

    def is_quantized(self, name: str) -> bool:
        return self._is_packed(name) or self._is_scaled(f"{name}.weight")

    def tensor(self, name: str) -> Tensor:
        module = name.removesuffix(".weight")
        if self._is_scaled(name) or (name not in self._files and self._is_packed(module)):
            raise ValueError(f"{name} is quantized, but this model takes it only as floats")
        for kind, _ in PACKED.values():
            if name not in self._files and f"{module}.{kind}" in self._files:
                raise ValueError(f"{module} has a {kind}, but no quantization_config describes it")
        tensor = self._files.read(name)
        if tensor.dtype not in FLOAT_TYPES:
            lacking = "its scales" if self._config else "a quantization_config"
            raise ValueError(f"{name} is {tensor.dtype}, but the checkpoint lacks {lacking}")
        return tensor

    def sliced(self, name: str, part: TensorSlice) -> Tensor:
        """Reads a slice of a tensor's first dimension, after checking that dimension's size."""
        tensor = self.tensor(name)
        return assembly.padded_slice(tensor, 0, _kept(name, tensor, 0, part), part.length)

    def matrix(self, name: str) -> Matrix:
        """Reads a module's whole matrix. A convolution is flattened."""
        matrix: Matrix
        if self._config and self._is_packed(name):
            matrix = PACKED[self._config.method][1](self._files, name, self._config)
        elif self._config and self._is_scaled(f"{name}.weight"):
            matrix = scaled.read(self._files, name, self._config)
        else:
            matrix = self.tensor(f"{name}.weight").flatten(1)
        self._check_tensors(f"{name}.", matrix)
        return matrix

    def outputs(self, parts: Sequence[tuple[str, TensorSlice]], with_bias: bool) -> Weights:
        """Stacks a slice of the outputs of each named layer."""
        matrices = {name: self.matrix(name) for name in dict(parts)}
        pieces = []
        for name, part in parts:
            kept = _kept(f"{name}.weight", matrices[name], 0, part)
            pieces.append((name, assembly.rows(matrices[name], kept, part.length)))
        biases = [self.sliced(f"{name}.bias", part) for name, part in parts if with_bias]
        return assembly.stack(pieces, torch.cat(biases) if biases else None)

    def inputs(self, name: str, part: TensorSlice, bias: Tensor | None) -> Weights:
        """Reads a slice of a layer's input columns, and returns it together with `bias`."""
        matrix = self.matrix(name)
        kept = _kept(f"{name}.weight", matrix, 1, part)
        return assembly.stack([(name, assembly.columns(matrix, kept, part.length))], bias)

    def separate_experts(
        self, experts: Sequence[ExpertNames], part: ExpertsSlice
    ) -> tuple[Weights, Weights]:
        """Stacks experts that are stored one by one into `Experts.up` and `Experts.down`."""

        def checked(name: str, *shape: int) -> tuple[str, Matrix]:
            if (matrix := self.matrix(name)).shape != shape:
                raise _mismatch(f"{name}.weight", list(matrix.shape), list(shape))
            return name, matrix

        hidden, inner = part.hidden_size, part.intermediate.full_size
        gates, ups, downs = zip(*experts, strict=True)
        return _stack_experts(
            [checked(name, inner, hidden) for name in (*gates, *ups)],
            [checked(name, hidden, inner) for name in downs],
            part,
        )

    def fused_experts(
        self, gate_up: str, down: str, num_experts: int, part: ExpertsSlice
    ) -> tuple[Weights, Weights]:
        """Builds `Experts.up` and `Experts.down` from two tensors that hold all experts.

        Some checkpoints have [experts, outputs, inputs] and others [experts, inputs, outputs].
        The order is detected from both tensors' shapes, because one of them may be square.
        """
        stored = self._fused_shapes(gate_up, down)
        hidden, inner = part.hidden_size, part.intermediate.full_size
        implied = [[num_experts, 2 * inner, hidden], [num_experts, hidden, inner]]
        if stored not in (implied, [[count, k, n] for count, n, k in implied]):
            raise _mismatch(f"{gate_up} with {down}", stored, implied)
        both, downs = self._each_expert(gate_up, down, stored != implied)
        halves = slice(inner), slice(inner, None)
        ups = [(gate_up, assembly.rows(each, half, inner)) for half in halves for each in both]
        return _stack_experts(ups, [(down, each) for each in downs], part)

    def dequantized(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors of the unquantized checkpoint that this one stands for."""
        for name in sorted(self._files.unread):
            module, _, kind = name.rpartition(".")
            if kind in ("weight", "weight_packed", "qweight") and self.is_quantized(module):
                yield f"{module}.weight", _floats(self.matrix(module))
            elif kind in ("gate_up_proj", "gate_up_proj_packed"):
                names = f"{module}.gate_up_proj", f"{module}.down_proj"
                up, down = self._fused_shapes(*names)
                transposed = up[1] != 2 * down[2]
                for each, experts in zip(names, self._each_expert(*names, transposed), strict=True):
                    floats = torch.stack([_floats(x) for x in experts])
                    yield each, floats.mT.contiguous() if transposed else floats
            elif kind == "weight":
                yield name, self._files.read(name)
        for name in sorted(self._files.unread):  # all scales have been read by now
            yield name, self._files.read(name)

    def _fused_shapes(self, gate_up: str, down: str) -> list[list[int]]:
        """Returns both tensors' unpacked shapes. One's outputs tell the other's inputs."""
        if f"{gate_up}_packed" not in self._files:
            return [list(self._files.read(name).shape) for name in (gate_up, down)]
        ups, downs = (self._files.read(f"{name}_packed").shape for name in (gate_up, down))
        return [[*ups[:-1], downs[-2]], [*downs[:-1], ups[-2] // 2]]

    def _each_expert(self, gate_up: str, down: str, transposed: bool) -> Iterator[Sequence[Matrix]]:
        """Yields the experts' matrices in one tensor, and then those in the other."""
        for name, shape in zip((gate_up, down), self._fused_shapes(gate_up, down), strict=True):
            experts: Sequence[Matrix]
            if self._config and f"{name}_packed" in self._files:
                experts = pack_quantized.read_fused(self._files, name, self._config, shape[-1])
            elif self._config and self._is_scaled(name):
                experts = scaled.read_fused(self._files, name, self._config, transposed)
            else:
                experts = (self.tensor(name).mT if transposed else self.tensor(name)).unbind()
            self._check_tensors(name, experts[0])
            yield experts

    def _check_tensors(self, prefix: str, matrix: Matrix) -> None:
        """Refuses a matrix that was read without one of its tensors, since it would be wrong.

        `prefix` is a module's name and a dot, or the name of the tensor of fused experts.
        """
        if not self._config:
            return
        for name in self._files.unread_with(prefix):
            if name.removeprefix(prefix) not in HARMLESS_KINDS:
                method = self._config.method if isinstance(matrix, StoredMatrix) else "float"
                raise unsupported(f"has {name} beside {method} weights")
        if not isinstance(matrix, StoredMatrix):
            return
        for kind in self._config.required_for(matrix.bits, matrix.zero_points is None):
            name = prefix + (kind if prefix.endswith(".") else kind.removeprefix("weight"))
            if name not in self._files:
                raise ValueError(f"quantization_config implies {name}, which the checkpoint lacks")

    def _is_packed(self, name: str) -> bool:
        packed = PACKED.get(self._config.method) if self._config else None
        return packed is not None and f"{name}.{packed[0]}" in self._files

    def _is_scaled(self, tensor: str) -> bool:
        if not (self._config and tensor in self._files and scaled.scale_name(self._files, tensor)):
            return False
        return self._files.read(tensor).dtype not in FLOAT_TYPES


def _stack_experts(
    ups: Sequence[tuple[str, Matrix]], downs: Sequence[tuple[str, Matrix]], part: ExpertsSlice
) -> tuple[Weights, Weights]:
    start, length, _ = part.intermediate
    kept = slice(start, start + length), part.padded_length
    return (
        assembly.stack([(name, assembly.rows(matrix, *kept)) for name, matrix in ups]),
        assembly.stack([(name, assembly.columns(matrix, *kept)) for name, matrix in downs]),
    )


def _kept(name: str, matrix: Matrix, dim: int, part: TensorSlice) -> slice:
    if matrix.shape[dim] != part.full_size:
        raise _mismatch(name, list(matrix.shape), part.full_size)
    return slice(part.start, part.start + part.length)


def _floats(matrix: Matrix) -> Tensor:
    return matrix.dequantized() if isinstance(matrix, StoredMatrix) else matrix


def _mismatch(name: str, shape: object, implied: object) -> ValueError:
    return ValueError(f"{name} is {shape}, but the config implies {implied}")
