"""A function fixed to one set of shapes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor


class Graph(ABC):
    def __init__(self, examples: tuple[Any, ...]) -> None:
        self._signature = _signature(leaves(examples))

    def __call__(self, *inputs: Any, filled: tuple[int, int] = (1, 1)) -> Any:
        """`filled` is (real rows, the bucket's rows). Results are undefined in the padding."""
        flat = leaves(inputs)
        if (signature := _signature(flat)) != self._signature:
            raise TypeError(f"compiled for {self._signature}, called with {signature}")
        return self._run(inputs, flat, filled)

    @abstractmethod
    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any: ...


def leaves(tree: Any) -> list[Any]:
    """Whatever is not a tuple in a nest of tuples."""
    if not isinstance(tree, tuple):
        return [tree]
    return [leaf for branch in tree for leaf in leaves(branch)]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return change(tree)
    rebuild = getattr(tree, "_make", tuple)
    return rebuild(map_leaves(change, branch) for branch in tree)


def _signature(flat: list[Any]) -> list[Any]:
    return [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in flat]
