"""Runs a function as CUDA graphs, which read and write fixed addresses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vlm_server.kernels.cuda.gpu import Gpu
from vlm_server.kernels.graph import BoundGraph, Graph, leaves, map_leaves


class CapturedGraph(Graph):
    """A function that is captured once for each set of input addresses.

    An input whose example is a meta tensor is copied into a static buffer at each call. Any other
    is read in place, so each set of weights needs its own capture.
    """

    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...], gpu: Gpu) -> None:
        super().__init__(examples)
        self._function, self._gpu = function, gpu
        self._static_inputs = {
            index: torch.zeros_like(leaf, device=gpu.device)
            for index, leaf in enumerate(leaves(examples))
            if isinstance(leaf, Tensor) and leaf.is_meta
        }
        self._replays: dict[tuple[int, ...], Callable[[], None]] = {}
        # This eager run compiles the kernels, and allocates the results outside the graph pool.
        self._results = function(*self._with_static_inputs(examples))
        self.prepare_for(*examples)

    def prepare_for(self, *inputs: Any) -> None:
        self._replay_for(inputs)

    def bind(self, *inputs: Any) -> BoundGraph:
        replay = self._replay_for(inputs)

        def run(filled: tuple[int, int]) -> Any:
            replay()
            return self._results

        return run

    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any:
        for index, static in self._static_inputs.items():
            static.copy_(flat[index])
        self._replay_for(inputs)()
        return map_leaves(lambda leaf: leaf if leaf is None else leaf.clone(), self._results)

    def _replay_for(self, inputs: tuple[Any, ...]) -> Callable[[], None]:
        inputs = self._with_static_inputs(inputs)
        addresses = tuple(leaf.data_ptr() for leaf in leaves(inputs) if isinstance(leaf, Tensor))

        def work() -> None:
            for static, new in zip(
                leaves(self._results), leaves(self._function(*inputs)), strict=True
            ):
                if static is not None:
                    static.copy_(new)

        if addresses not in self._replays:
            self._replays[addresses] = self._gpu.capture(work)
        return self._replays[addresses]

    def _with_static_inputs(self, inputs: tuple[Any, ...]) -> Any:
        placed = (self._static_inputs.get(index, leaf) for index, leaf in enumerate(leaves(inputs)))
        return map_leaves(lambda _: next(placed), inputs)
