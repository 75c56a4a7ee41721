"""Loads one tensor-parallel rank's slices of a checkpoint into a back end's layers."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

from vlm_server.kernels.adapter_spec import AdapterSpec
from vlm_server.kernels.adapters import AdapterSet, MergedFiles
from vlm_server.kernels.backend import Backend
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.reader import CheckpointReader, ExpertNames, ExpertsSlice
from vlm_server.kernels.layers import Activation, Linear, Mlp, Norm, Weights
from vlm_server.kernels.shard import Shard, TensorSlice
from vlm_server.kernels.specs import EXPERT_ROWS, Role, WeightFormat, format_for


class WeightReader:
    """Decides what a rank holds of each layer, and has the back end pack it.

    Models name modules, such as `lm_head`. The reader of the checkpoint's format knows which
    tensors make up a module, and turns them into a record for the back end.
    """

    def __init__(
        self,
        files: Iterable[Path],
        backend: Backend,
        shard: Shard,
        weight_format: WeightFormat = "bf16",
        merged: AdapterSpec | None = None,
        adapters: AdapterSet | None = None,
    ) -> None:
        """The weights include `merged`, and the linear layers carry `adapters` beside them."""
        self.backend, self.shard, self.weight_format = backend, shard, weight_format
        self.adapters = adapters
        self._files = MergedFiles(files, merged) if merged else TensorFiles(files)
        self._reader = CheckpointReader(self._files)
        self._biased_layers: tuple[str, ...] | None = None

    @property
    def unread(self) -> set[str]:
        """The names of the tensors that neither this reader nor a copy of it has loaded."""
        return self._files.unread

    def has(self, name: str) -> bool:
        """Says whether the checkpoint has weights for a module."""
        return self._reader.has_layer(name)

    def is_stored_quantized(self, name: str) -> bool:
        return self._reader.is_quantized(name)

    def has_tensor(self, name: str) -> bool:
        return name in self._files

    def skip(self, *prefixes: str) -> None:
        """Removes the tensors with these prefixes from `unread`: they are unused on purpose."""
        self.unread.difference_update([name for name in self.unread if name.startswith(prefixes)])
        if self.adapters:
            self.adapters.skip(prefixes)

    def with_biases_in(self, layers: tuple[str, ...] | None) -> Self:
        """Returns a copy that loads a stored bias only for modules whose names end in `layers`.

        With None, it loads every stored bias.
        """
        reader = copy.copy(self)
        reader._biased_layers = layers
        return reader

    def unquantized(self, weight_format: Literal["bf16", "w16a16"] = "bf16") -> Self:
        """Returns a copy that never quantizes, for error-sensitive layers such as routers.

        w16a16 is as precise as bf16, and faster on some processors, so it suits large layers.
        """
        reader = copy.copy(self)
        reader.weight_format = weight_format
        return reader

    def for_role(self, role: Role) -> Self:
        """Returns a copy that packs in the format that matrices of this role have."""
        reader = copy.copy(self)
        reader.weight_format = format_for(role, self.weight_format)
        return reader

    def tensor(self, name: str) -> Tensor:
        """Returns a stored tensor, on the host and in its stored type."""
        return self._reader.tensor(name)

    def integers(self, name: str) -> Tensor:
        """Returns a stored tensor of indices as int64, on the host."""
        return self._files.read(name).long()

    def float32(self, name: str, *parts: TensorSlice) -> Tensor:
        """Returns slices of a stored tensor's first dimension, joined, on the host."""
        return torch.cat([self._reader.sliced(name, part) for part in parts]).float()

    def norm(self, name: str, eps: float) -> Norm:
        """Loads a LayerNorm if the module has a bias, and else an RMSNorm."""

        def placed(kind: str) -> Tensor:
            tensor = self._reader.tensor(f"{name}.{kind}")
            return self.backend.place(tensor.to(self.backend.activation_dtype, copy=True))

        return Norm(placed("weight"), placed("bias") if self._has_bias(name) else None, eps)

    def table(self, name: str, part: TensorSlice) -> Linear:
        """Loads a slice of the rows of an embedding table."""
        weights = self._reader.outputs([(name, part)], with_bias=False)
        return self.backend.pack_table(weights, False, self.weight_format)

    def replicated(self, name: str, outputs: int) -> Linear:
        """Loads a linear layer whole, on every rank."""
        return self.column_parallel((name, TensorSlice(0, outputs, outputs)))

    def column_parallel(self, *parts: tuple[str, TensorSlice], gated: bool = False) -> Linear:
        """Loads a slice of the outputs of each named layer, stacked into one layer."""
        layer = self._pack_outputs(parts, gated)
        return self.adapters.column_parallel(layer, parts, gated) if self.adapters else layer

    def row_parallel(self, name: str, part: TensorSlice) -> Linear:
        """Loads a slice of a layer's input columns.

        The ranks' results are summed, so only rank 0 gets the bias. The others get zeros.
        """
        layer = self._pack_inputs(name, part)
        return self.adapters.row_parallel(layer, name, part) if self.adapters else layer

    def mlp(
        self, norm: Norm, up: Iterable[str], down: str, intermediate_size: int, kind: Activation
    ) -> Mlp:
        """Loads a slice of an MLP. For a gated one, `up` names the gate and then the value."""
        part = self.shard.split(intermediate_size)
        parts, gated = ((name, part) for name in up), kind.startswith("gated")
        first = self.for_role("mlp_up").column_parallel(*parts, gated=gated)
        return Mlp(norm, first, self.for_role("mlp_down").row_parallel(down, part), kind)

    def separate_experts(
        self, experts: Sequence[ExpertNames], hidden_size: int, intermediate_size: int
    ) -> tuple[Linear, Linear]:
        """Loads `Experts.up` and `Experts.down` from three modules for each expert."""
        part = self._experts_slice(hidden_size, intermediate_size)
        return self._pack_experts(*self._reader.separate_experts(experts, part))

    def fused_experts(
        self, gate_up: str, down: str, num_experts: int, hidden_size: int, intermediate_size: int
    ) -> tuple[Linear, Linear]:
        """Loads `Experts.up` and `Experts.down` from two tensors that hold all experts."""
        part = self._experts_slice(hidden_size, intermediate_size)
        return self._pack_experts(*self._reader.fused_experts(gate_up, down, num_experts, part))

    def _pack_outputs(self, parts: Sequence[tuple[str, TensorSlice]], gated: bool) -> Linear:
        weights = self._reader.outputs(parts, any(self._has_bias(name) for name, _ in parts))
        return self.backend.pack_linear(weights, gated, self.weight_format)

    def _pack_inputs(self, name: str, part: TensorSlice) -> Linear:
        bias = self._reader.tensor(f"{name}.bias") if self._has_bias(name) else None
        if bias is not None and self.shard.tp_rank:
            bias = torch.zeros_like(bias)
        weights = self._reader.inputs(name, part, bias)
        return self.backend.pack_linear(weights, False, self.weight_format)

    def _experts_slice(self, hidden_size: int, intermediate_size: int) -> ExpertsSlice:
        part = self.shard.split(intermediate_size)
        return ExpertsSlice(hidden_size, part, part.length + -part.length % EXPERT_ROWS)

    def _pack_experts(self, up: Weights, down: Weights) -> tuple[Linear, Linear]:
        return self.backend.pack_experts(up, down, format_for("mlp_up", self.weight_format))

    def _has_bias(self, name: str) -> bool:
        is_allowed = self._biased_layers is None or name.endswith(self._biased_layers)
        return is_allowed and self.has_tensor(f"{name}.bias")
