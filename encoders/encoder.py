"""The interface between a family's vision encoder and the runner.

An encoder is a few stages, each compiled for every bucket. A stage takes its weights as an input,
so one compiled block serves every layer. The encoder's `forward` calls the stages in order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_server.encoders.config import VisionConfig
from vlm_server.encoders.geometry import Grid
from vlm_server.kernels.graph import Graph, Resumable, scale_progress
from vlm_server.kernels.layers import Linear
from vlm_server.kernels.weights import WeightReader

Config = TypeVar("Config", bound=VisionConfig)
Graphs = TypeVar("Graphs")


class Pack(NamedTuple):
    """Views that are encoded together. Their patches are consecutive rows, followed by padding."""

    grids: Sequence[Grid]
    pixels: Tensor  # [bucket size, values_per_patch], normalized and on the device

    @property
    def filled(self) -> tuple[int, int]:
        """The number of real rows and the bucket's size, as a graph takes them."""
        return sum(grid.patches for grid in self.grids), len(self.pixels)


class Encoder(ABC, Generic[Config, Graphs]):
    """One tensor-parallel rank's part of a vision tower. The constructor reads its weights."""

    def __init__(self, config: Config, weights: WeightReader) -> None:
        self.config, self.ops, self.shard = config, weights.backend, weights.shard
        self.adapters = weights.adapters

    @abstractmethod
    def compile(self, size: int) -> Graphs:
        """Compiles the config's `num_stages` graphs for a bucket of `size` patches."""

    @abstractmethod
    def forward(self, graphs: Graphs, pack: Pack) -> Resumable[list[Tensor]]:
        """Returns the config's `num_feature_maps` tensors, each with one row for each token.

        All arithmetic must happen inside the graphs, because Neuron compiles every eager op.
        """

    def reorder_patches(self, grid: Grid, patches: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Puts a view's patches in the order that `forward` needs. They arrive in token order."""
        return patches

    def example(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Describes an input to `compile_stage`. The default type is that of the activations."""
        return torch.empty(shape, dtype=dtype or self.ops.activation_dtype, device="meta")

    def compile_stage(
        self, stage: Callable[..., Any], weights: Sequence[Any], *examples: Any
    ) -> Graph:
        """Compiles `stage` for calls whose first argument is any item of `weights`.

        It is compiled once, unless the items are quantized or adapted differently.
        """
        graphs: dict[Hashable, Graph] = {}
        for each in weights:
            if (layout := _layout(each)) in graphs:
                graphs[layout].prepare_for(each, *examples)
            else:
                graphs[layout] = self.ops.compile(stage, each, *examples)
        return graphs[layout] if len(graphs) == 1 else _GraphsByLayout(graphs)

    def run_layer(self, index: int, graph: Graph, *inputs: Any, pack: Pack) -> Resumable[Tensor]:
        """Runs the graph of layer `index`, and reports progress as a fraction of all layers."""
        layers = self.config.num_layers
        work = graph.run_resumable(*inputs, filled=pack.filled)
        return scale_progress(work, index / layers, 1 / layers)

    def padded(self, per_view: Iterable[NDArray[Any]], example: Tensor) -> Tensor:
        """Concatenates the views' rows on the device, with zeros up to the example's shape."""
        host = torch.zeros(example.shape, dtype=example.dtype)
        rows, first = host.numpy(), 0
        for array in per_view:
            rows[first : first + len(array)] = array
            first += len(array)
        return self.ops.place(host)

    def attention_bounds(self, lengths: Iterable[int], pack: Pack) -> Tensor:
        """Returns [rows, 2] bounds that confine attention to consecutive runs of these lengths.

        Each padding row is a run of its own, so that it costs a GPU almost nothing.
        """
        edges = np.cumsum([0, *lengths], dtype=np.int32)
        padding = np.arange(edges[-1], len(pack.pixels), dtype=np.int32) + 1
        edges = np.concatenate([edges, padding])
        bounds = np.stack([edges[:-1], edges[1:]], 1).repeat(np.diff(edges), 0)
        return self.ops.place(torch.from_numpy(bounds))


class _GraphsByLayout(Graph):
    """Passes each call to the graph that was compiled for its weights, the first input."""

    def __init__(self, graphs: dict[Hashable, Graph]) -> None:
        self._graphs = graphs

    def __call__(self, *inputs: Any, filled: tuple[int, int] = (1, 1)) -> Any:
        return self._run(inputs, [], filled)

    def run_resumable(self, *inputs: Any, filled: tuple[int, int] = (1, 1)) -> Resumable[Any]:
        return self._graphs[_layout(inputs[0])].run_resumable(*inputs, filled=filled)

    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any:
        return self._graphs[_layout(inputs[0])](*inputs, filled=filled)


def _layout(weights: Any) -> Hashable:
    """Describes how the layers in nested tuples are quantized and adapted, if they are."""
    if not isinstance(weights, Linear):
        return tuple(map(_layout, weights)) if isinstance(weights, tuple) else None
    lora = tuple(x.shape for x in weights.lora or () if x is not None)
    if not weights.bits:
        return lora
    shapes = (None if x is None else x.shape for x in (weights.zero_points, weights.input_order))
    return weights.bits, weights.group_size, weights.weight.shape, *shapes, lora
