"""A back end whose graphs also give the values between their ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from vlm_server.kernels.backend import Backend, Linear, Norm, Rotary, SamplingTensors
from vlm_server.kernels.graph import Graph
from vlm_server.kernels.shard import Shard


class Run(NamedTuple):
    """One call of a graph. Values are the real rows, in float32 on the host."""

    function: str
    taps: list[tuple[str, Tensor]]  # in the order of the ops


class TappedBackend:
    """Stands in for `ops`, which still does all the arithmetic."""

    def __init__(self, ops: Backend) -> None:
        self.ops = ops
        self.runs: list[Run] = []
        self.kinds: list[str] = []  # of the taps in the function that was traced last
        self._values: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        def with_taps(*inputs: Any) -> tuple[Any, tuple[Tensor, ...]]:
            self.kinds, self._values = [], []
            results = function(*inputs)
            self._tap("result", results[0] if isinstance(results, tuple) else results)
            return results, tuple(self._values)

        name = getattr(function, "func", function).__name__
        return TappedGraph(name, with_taps, examples, self)

    def qkv(self, x: Tensor, layer: Linear, norm: Norm) -> Tensor:
        return self.ops.qkv(self._tap("input", x), layer, norm)

    def row_parallel(
        self, op: Callable[..., Tensor], shard: Shard, residual: Tensor | None
    ) -> Tensor:
        return self._tap("sum", self.ops.row_parallel(op, shard, residual))

    def rotations(self, positions: Tensor, rotary: Rotary) -> Tensor:
        return self._tap("angles", self.ops.rotations(positions, rotary))

    def sample(self, logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        return self.ops.sample(self._tap("logits", logits), sampling)

    def _tap(self, kind: str, x: Tensor) -> Tensor:
        if x.dtype.is_floating_point:
            # A graph's result must be a value of its own. No op copies, but doubling is exact.
            self._values.append(self.ops.add(x, x))
            self.kinds.append(kind)
        return x


class TappedGraph(Graph):
    """Compiled at its first call: few buckets are used, and each takes Trainium minutes."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        examples: tuple[Any, ...],
        owner: TappedBackend,
    ) -> None:
        super().__init__(examples)
        self._name, self._function, self._examples, self._owner = name, function, examples, owner
        self._graph: Graph | None = None
        self._kinds: list[str] = []

    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any:
        self._graph = self._graph or self._owner.ops.compile(self._function, *self._examples)
        results, doubled = self._graph(*inputs, filled=filled)
        self._kinds = self._kinds or list(self._owner.kinds)
        values = (x.cpu()[: len(x) * filled[0] // filled[1]].float() / 2 for x in doubled)
        self._owner.runs.append(Run(self._name, list(zip(self._kinds, values, strict=True))))
        return results
