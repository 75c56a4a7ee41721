"""A function fixed to one set of shapes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from torch import Tensor

Result = TypeVar("Result")
Resumable = Generator[float, None, Result]  # work that pauses, and gives the share done each time
BoundGraph = Callable[[tuple[int, int]], Any]  # takes `filled`


class Graph(ABC):
    def __init__(self, examples: tuple[Any, ...]) -> None:
        self._signature = _signature(leaves(examples))

    def __call__(self, *inputs: Any, filled: tuple[int, int] = (1, 1)) -> Any:
        """`filled` is (real rows, the bucket's rows). Results are undefined in the padding."""
        return self._run(inputs, self._checked(inputs), filled)

    def bind(self, *inputs: Any) -> BoundGraph:
        """For inputs that are rewritten in place. A call may overwrite the last one's results."""
        return lambda filled: self(*inputs, filled=filled)

    def prepare_for(self, *inputs: Any) -> None:  # noqa: B027
        """Other weights that it will be called with, for a graph that depends on where they lie."""

    def run_resumable(self, *inputs: Any, filled: tuple[int, int] = (1, 1)) -> Resumable[Any]:
        """Other graphs may be called during a pause, but none in slices."""
        results = self(*inputs, filled=filled)
        yield 1
        return results

    def accepts(self, inputs: tuple[Any, ...]) -> bool:
        return _signature(leaves(inputs)) == self._signature

    def _checked(self, inputs: tuple[Any, ...]) -> list[Any]:
        flat = leaves(inputs)
        if (signature := _signature(flat)) != self._signature:
            raise TypeError(f"compiled for {self._signature}, called with {signature}")
        return flat

    @abstractmethod
    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any: ...


def scale_progress(work: Resumable[Result], before: float, share: float) -> Resumable[Result]:
    """As one part of a larger work."""
    try:
        while True:
            yield before + share * next(work)
    except StopIteration as end:
        return cast(Result, end.value)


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
