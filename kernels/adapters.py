"""Loads LoRA adapters' weights, to merge into a checkpoint's tensors or to run beside them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.adapter_spec import AdapterSpec
from vlm_server.kernels.backend import Backend
from vlm_server.kernels.checkpoint_formats.assembly import padded_slice
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.layers import Linear, LowRank
from vlm_server.kernels.shard import TensorSlice


class AdapterFile:
    def __init__(self, spec: AdapterSpec) -> None:
        self.spec, self._files = spec, TensorFiles([spec.file])

    def tensor(self, name: str) -> Tensor:
        tensor = self._files.read(name).float()
        if not tensor.isfinite().all():
            raise ValueError(f"the adapter {self.spec.name} has NaN or infinity in {name}")
        return tensor

    def update(self, module: str, outputs: int, inputs: int) -> LowRank:
        """Returns what the adapter adds to a module's whole matrix. A convolution is flattened."""
        names = self.spec.updates[module]
        a, b = self.tensor(names.a).flatten(1), self.tensor(names.b).flatten(1) * names.scale
        if names.is_transposed:
            a, b = b.T, a.T
        self.check_shape(module, [len(b), a.shape[1]], [outputs, inputs])
        return LowRank(a, b)

    def check_shape(self, name: str, shape: Sequence[int], expected: Sequence[int]) -> None:
        if list(shape) != list(expected):
            raise ValueError(
                f"{name} is {list(expected)} in the model, but {list(shape)} in the adapter "
                f"{self.spec.name}: it was trained on another model, or with added tokens"
            )


class MergedFiles(TensorFiles):
    """A checkpoint's tensors, with an adapter's changes made as each is read."""

    def __init__(self, files: Iterable[Path], adapter: AdapterSpec) -> None:
        super().__init__(files)
        self._adapter = AdapterFile(adapter)

    def __contains__(self, name: str) -> bool:
        return super().__contains__(self._adapter.spec.untied.get(name, name))

    def read(self, name: str) -> Tensor:
        adapter, spec = self._adapter, self._adapter.spec
        tensor = super().read(spec.untied.get(name, name))
        if name in spec.replaced:
            shape, tensor = tensor.shape, adapter.tensor(spec.replaced[name])
            adapter.check_shape(name, tensor.shape, shape)
        module, _, kind = name.rpartition(".")
        if kind != "weight" or module not in spec.updates:
            return tensor
        matrix = tensor.flatten(1).float()
        a, b = adapter.update(module, *matrix.shape)
        matrix = torch.addmm(matrix, b, a)
        if magnitude := spec.updates[module].magnitude:
            lengths = adapter.tensor(magnitude).flatten()
            adapter.check_shape(magnitude, lengths.shape, [len(matrix)])
            matrix = F.normalize(matrix, dim=1) * lengths[:, None]
        return matrix.view(tensor.shape)


class AdapterSet:
    """The adapters that run beside one tower's weights, in the order of their numbers."""

    def __init__(self, specs: Sequence[AdapterSpec], ops: Backend, num_rows: int) -> None:
        """`num_rows` counts the largest graph's rows. It is 1 if all rows have the same adapter."""
        self._files, self._ops = [AdapterFile(spec) for spec in specs], ops
        self._host = torch.zeros(num_rows, dtype=torch.int32)
        self._host_array, self._row_adapters = self._host.numpy(), ops.place(self._host)
        self._selected: list[int] = []
        self.applied: set[str] = set()  # the modules whose layers have been given their updates

    def skip(self, prefixes: tuple[str, ...]) -> None:
        """Counts the modules with these prefixes as applied, since the model never runs them."""
        modules = (module for file in self._files for module in file.spec.updates)
        self.applied.update(module for module in modules if module.startswith(prefixes))

    def select(self, row_adapters: list[int]) -> None:
        """Sets the adapter of each row of the next graphs, counted from 1, or 0 for none."""
        if row_adapters != self._selected:
            self._host_array[: len(row_adapters)] = self._selected = row_adapters
            self._ops.upload(self._row_adapters, self._host)

    def column_parallel(
        self, layer: Linear, parts: Sequence[tuple[str, TensorSlice]], gated: bool
    ) -> Linear:
        """Adds the updates of a slice of the outputs of each named module, stacked."""
        return self._with_lora(layer, self._updates(parts, layer.inputs), gated)

    def row_parallel(self, layer: Linear, name: str, part: TensorSlice) -> Linear:
        """Adds the updates of a slice of a module's input columns."""
        whole = self._whole(name, layer.outputs, part.full_size)
        return self._with_lora(layer, [LowRank(_sliced(a, 1, part), b) for a, b in whole], False)

    def reordered(self, layer: Linear, name: str, columns: Tensor) -> Linear:
        """Adds the updates of a whole module, of which `layer` has the columns in that order."""
        whole = self._whole(name, layer.outputs, layer.inputs)
        return self._with_lora(layer, [LowRank(a[:, columns], b) for a, b in whole], False)

    def _whole(self, name: str, outputs: int, inputs: int) -> list[LowRank]:
        return self._updates([(name, TensorSlice(0, outputs, outputs))], inputs)

    def _updates(self, parts: Sequence[tuple[str, TensorSlice]], inputs: int) -> list[LowRank]:
        self.applied.update(dict(parts))
        return [_stacked(file, parts, inputs) for file in self._files]

    def _with_lora(self, layer: Linear, updates: list[LowRank], gated: bool) -> Linear:
        if not any(len(update.a) for update in updates):
            return layer
        return layer._replace(lora=self._ops.pack_lora(updates, gated, self._row_adapters))


def _stacked(file: AdapterFile, parts: Sequence[tuple[str, TensorSlice]], inputs: int) -> LowRank:
    """Stacks the modules' updates into one. Their `a` are concatenated, and `b` is block-sparse."""
    whole = {
        name: file.update(name, part.full_size, inputs)
        for name, part in dict(parts).items()
        if name in file.spec.updates
    }
    a = torch.cat([torch.zeros(0, inputs), *(update.a for update in whole.values())])
    b, row = torch.zeros(sum(part.length for _, part in parts), len(a)), 0
    columns = dict(zip(whole, b.split([len(each.a) for each in whole.values()], 1), strict=False))
    for name, part in parts:
        if name in whole:
            columns[name][row : row + part.length] = _sliced(whole[name].b, 0, part)
        row += part.length
    return LowRank(a, b)


def _sliced(x: Tensor, dim: int, part: TensorSlice) -> Tensor:
    return padded_slice(x, dim, slice(part.start, part.start + part.length), part.length)
