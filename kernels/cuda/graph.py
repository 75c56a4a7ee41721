"""A function as CUDA graphs, which read and write fixed addresses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vlm_server.kernels.cuda.gpu import Gpu
from vlm_server.kernels.graph import BoundGraph, Graph, leaves, map_leaves


class CapturedGraph(Graph):
    """An input whose example is on the meta device is copied in at each call. Any other is read
    where it lies, so each set of weights has a capture of its own."""

    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...], gpu: Gpu) -> None:
        super().__init__(examples)
        self._function, self._gpu = function, gpu
        self._rooms = {
            index: torch.zeros_like(leaf, device=gpu.device)
            for index, leaf in enumerate(leaves(examples))
            if isinstance(leaf, Tensor) and leaf.is_meta
        }
        self._replays: dict[tuple[int, ...], Callable[[], None]] = {}
        # This run compiles the kernels, and puts the results outside the captures' memory.
        self._results = function(*self._in_place(examples))
        self.prepare_for(*examples)

    def prepare_for(self, *inputs: Any) -> None:
        self._replay(inputs)

    def bind(self, *inputs: Any) -> BoundGraph:
        replay = self._replay(inputs)

        def run(filled: tuple[int, int]) -> Any:
            replay()
            return self._results

        return run

    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any:
        for index, room in self._rooms.items():
            room.copy_(flat[index])
        self._replay(inputs)()
        return map_leaves(lambda leaf: leaf if leaf is None else leaf.clone(), self._results)

    def _replay(self, inputs: tuple[Any, ...]) -> Callable[[], None]:
        inputs = self._in_place(inputs)
        addresses = tuple(leaf.data_ptr() for leaf in leaves(inputs) if isinstance(leaf, Tensor))

        def work() -> None:
            for kept, new in zip(
                leaves(self._results), leaves(self._function(*inputs)), strict=True
            ):
                if kept is not None:
                    kept.copy_(new)

        if addresses not in self._replays:
            self._replays[addresses] = self._gpu.capture(work)
        return self._replays[addresses]

    def _in_place(self, inputs: tuple[Any, ...]) -> Any:
        placed = (self._rooms.get(index, leaf) for index, leaf in enumerate(leaves(inputs)))
        return map_leaves(lambda _: next(placed), inputs)
