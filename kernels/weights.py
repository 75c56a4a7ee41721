"""Reads one rank's slices of a checkpoint's tensors into a back end's layers."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm_server.kernels.backend import Activation, Backend, Experts, FloatWeights, Linear, Mlp, Norm
from vlm_server.kernels.shard import Shard, TensorSlice
from vlm_server.kernels.specs import WeightFormat

EXPERT_ROWS = 32  # an expert is padded to a multiple, so that it begins where a kernel's tile does


class WeightReader:
    """Names are those of modules: `.weight` and `.bias` are added here."""

    def __init__(
        self,
        files: Iterable[Path],
        backend: Backend,
        shard: Shard,
        weight_format: WeightFormat = "bf16",
    ) -> None:
        self.backend, self.shard, self.weight_format = backend, shard, weight_format
        opened = [_open(file) for file in files]
        self._files = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        self._biased_layers: tuple[str, ...] | None = None
        self.unread = set(self._files)  # tensor names; copies of this reader share the set

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._files

    def with_biases_in(self, layers: tuple[str, ...] | None) -> Self:
        """A reader that takes a bias only where a name ends in one of `layers`. None takes all."""
        reader = copy.copy(self)
        reader._biased_layers = layers
        return reader

    def norm(self, name: str, eps: float) -> Norm:
        def own(tensor: Tensor) -> Tensor:
            return self.backend.place(tensor.to(self.backend.activation_dtype, copy=True))

        bias = own(self._read(f"{name}.bias")) if self._has_bias(name) else None
        return Norm(own(self._read(f"{name}.weight")), bias, eps)

    def unquantized(self) -> Self:
        """For small layers that all the rest depends on."""
        exact = copy.copy(self)
        exact.weight_format = "bf16"
        return exact

    def replicated(self, name: str, outputs: int) -> Linear:
        return self.column_parallel((name, TensorSlice(0, outputs, outputs)))

    def table(self, name: str, cut: TensorSlice) -> Linear:
        return self.backend.pack_table(
            FloatWeights(self._cut(f"{name}.weight", 0, cut)), False, self.weight_format
        )

    def column_parallel(self, *parts: tuple[str, TensorSlice], gated: bool = False) -> Linear:
        """Some outputs of each part, stacked into one layer. A convolution is flattened."""

        def stacked(kind: str) -> Tensor:
            pieces = [self._cut(f"{name}.{kind}", 0, cut) for name, cut in parts]
            return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

        bias = stacked("bias") if any(self._has_bias(name) for name, _ in parts) else None
        return self.backend.pack_linear(
            FloatWeights(stacked("weight").flatten(1), bias), gated, self.weight_format
        )

    def row_parallel(self, name: str, cut: TensorSlice) -> Linear:
        """A layer whose results are summed over the ranks, so only the first adds the bias."""
        bias = self._read(f"{name}.bias") if self._has_bias(name) else None
        if bias is not None and self.shard.tp_rank:
            bias = torch.zeros_like(bias)
        return self.backend.pack_linear(
            FloatWeights(self._cut(f"{name}.weight", 1, cut), bias), False, self.weight_format
        )

    def mlp(self, norm: Norm, up: Iterable[str], down: str, width: int, kind: Activation) -> Mlp:
        cut = self.shard.split(width)
        first = self.column_parallel(*((name, cut) for name in up), gated=kind == "gated_silu")
        return Mlp(norm, first, self.row_parallel(down, cut), kind)

    def experts(self, norm: Norm, name: str, count: int, chosen: int, inner: int) -> Experts:
        """A rank holds some of every expert's width, so all have the same work."""
        width, cut = len(norm.weight), self.shard.split(inner)
        own = slice(cut.start, cut.start + cut.length)
        up, down = self._stacked(f"{name}.experts", count, inner, width)
        up, down = up.unflatten(1, (2, inner))[:, :, own].transpose(0, 1), down[..., own]
        missing = cut.length + -cut.length % EXPERT_ROWS - down.shape[2]
        return Experts(
            norm,
            self.unquantized().replicated(f"{name}.gate", count),
            self.backend.pack_table(
                FloatWeights(F.pad(up, (0, 0, 0, missing)).flatten(0, 2)), True, self.weight_format
            ),
            self.backend.pack_table(
                FloatWeights(F.pad(down, (0, missing)).flatten(0, 1)), False, self.weight_format
            ),
            chosen,
        )

    def _stacked(self, name: str, count: int, inner: int, width: int) -> list[Tensor]:
        """Published checkpoints have the inputs first, and transformers saves the outputs first.

        One of the two tensors may be square, so they are judged together.
        """
        both = [self._read(f"{name}.{part}") for part in ("gate_up_proj", "down_proj")]
        implied = [[count, 2 * inner, width], [count, width, inner]]
        for turned in both, [tensor.mT for tensor in both]:
            if [list(tensor.shape) for tensor in turned] == implied:
                return turned
        shapes = [list(tensor.shape) for tensor in both]
        raise ValueError(f"{name} is {shapes}, but the config implies {implied}")

    def _has_bias(self, name: str) -> bool:
        is_allowed = self._biased_layers is None or name.endswith(self._biased_layers)
        return is_allowed and f"{name}.bias" in self._files

    def _cut(self, name: str, dim: int, cut: TensorSlice) -> Tensor:
        tensor = self._read(name)
        if tensor.shape[dim] != cut.full_size:
            raise ValueError(
                f"{name} is {list(tensor.shape)}, but the config implies {cut.full_size}"
            )
        piece = tensor.movedim(dim, 0)[cut.start : cut.start + cut.length]
        if missing := cut.length - len(piece):
            piece = torch.cat([piece, piece.new_zeros(missing, *piece.shape[1:])])
        return piece.movedim(0, dim)

    def _read(self, name: str) -> Tensor:
        """A view of the mapped file: only the parts that are used get read."""
        if name not in self._files:
            raise ValueError(f"the checkpoint has no tensor named {name}")
        self.unread.discard(name)
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"{name} is {tensor.dtype}: quantised checkpoints are not supported")
        return tensor


def _open(file: Path) -> safe_open:
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged or cut short: {error}") from error
