"""The base class of compiled graphs, and helpers for their nested inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from torch import Tensor

Result = TypeVar("Result")
Resumable = Generator[float, None, Result]  # work that yields the fraction done at each pause
BoundGraph = Callable[[tuple[int, int]], Any]  # a graph with fixed inputs; it takes `filled`


class Graph(ABC):
    """A function compiled for one set of input shapes and dtypes. It refuses any other."""

    def __init__(self, examples: tuple[Any, ...]) -> None:
        self._signature = _signature(leaves(examples))

    def __call__(self, *inputs: Any, filled: tuple[int, int] = (1, 1)) -> Any:
        """Runs the graph. `filled` is (real rows, bucket size); padding results are undefined."""
        return self._run(inputs, self._checked(inputs), filled)

    def bind(self, *inputs: Any) -> BoundGraph:
        """Binds the graph to inputs that the caller updates in place.

        Each call of the bound graph may overwrite the results of the previous call.
        """
        return lambda filled: self(*inputs, filled=filled)

    def prepare_for(self, *inputs: Any) -> None:  # noqa: B027
        """Prepares the graph for later calls with these inputs, such as another layer's weights.

        A back end whose graphs depend on the weights' addresses or formats compiles for them here.
        """

    def run_resumable(self, *inputs: Any, filled: tuple[int, int] = (1, 1)) -> Resumable[Any]:
        """Runs the graph as a generator that yields the fraction done at each pause.

        Other graphs may be called during a pause, but only one resumable run may be in progress.
        """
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


def scale_progress(work: Resumable[Result], before: float, fraction: float) -> Resumable[Result]:
    """Runs `work` as one part of a larger job, mapping progress p to `before + fraction * p`."""
    try:
        while True:
            yield before + fraction * next(work)
    except StopIteration as end:
        return cast(Result, end.value)


def leaves(tree: Any) -> list[Any]:
    """Flattens nested tuples into a list."""
    if not isinstance(tree, tuple):
        return [tree]
    return [leaf for branch in tree for leaf in leaves(branch)]


def map_leaves(transform: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return transform(tree)
    rebuild = getattr(tree, "_make", tuple)
    return rebuild(map_leaves(transform, branch) for branch in tree)


def _signature(flat: list[Any]) -> list[Any]:
    return [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in flat]
