"""A back end whose graphs also return the values that a model passes to `ops.tap`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.batches import SamplingTensors
from vlm_server.kernels.graph import Graph
from vlm_server.runner.batches import PackedBatch
from vlm_server.text_decoder.batch import Batch

LOGITS = "logits"  # the name under which the sampler's input is recorded
KEY_COUNTS = "key counts of cache group {}"  # the name for the number of keys that each row sees


class TappedBackend:
    """Wraps the back end `ops`, which still does all the arithmetic."""

    def __init__(self, ops: Backend) -> None:
        self.ops = ops
        # The taps of all graph calls so far, without padding rows, in float32 on the host.
        self.recorded: list[tuple[str, Tensor]] = []
        self.traced_names: list[str] = []  # the taps of the function that was traced last
        self._traced_values: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def compile(self, function: Callable[..., Any], *examples: Any) -> Graph:
        def with_taps(*inputs: Any) -> tuple[Any, tuple[Tensor, ...]]:
            self.traced_names, self._traced_values = [], []
            results = function(*inputs)
            return results, tuple(self._traced_values)

        return TappedGraph(with_taps, examples, self)

    def tap(self, name: str, x: Tensor) -> Tensor:
        # Each result of a graph needs its own buffer, and there is no copy op. So the value is
        # doubled here and halved in TappedGraph._run, which is exact.
        self._traced_values.append(self.ops.add(x, x))
        self.traced_names.append(name)
        return x

    def sample(self, logits: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        return self.ops.sample(self.tap(LOGITS, logits), sampling)

    def take_recorded(self) -> list[tuple[str, Tensor]]:
        recorded, self.recorded = self.recorded, []
        return recorded


class TappedGraph(Graph):
    """A graph that records its taps each time it runs.

    It compiles on its first call, because `verify` uses few buckets and Trainium takes minutes to
    compile each.
    """

    def __init__(
        self, function: Callable[..., Any], examples: tuple[Any, ...], owner: TappedBackend
    ) -> None:
        super().__init__(examples)
        self._function, self._examples, self._owner = function, examples, owner
        self._graph: Graph | None = None
        self._names: list[str] | None = None

    def _run(self, inputs: tuple[Any, ...], flat: list[Any], filled: tuple[int, int]) -> Any:
        self._graph = self._graph or self._owner.ops.compile(self._function, *self._examples)
        results, doubled = self._graph(*inputs, filled=filled)
        if self._names is None:
            self._names = list(self._owner.traced_names)
        values = (x.cpu()[: len(x) * filled[0] // filled[1]].float() / 2 for x in doubled)
        self._owner.recorded += zip(self._names, values, strict=True)
        if "embeddings" in self._names:  # the decoder's graph, and not only its tail layers
            self._record_key_counts(inputs[0], filled[0])
        return results

    def _record_key_counts(self, inputs: Batch | PackedBatch, num_rows: int) -> None:
        if isinstance(inputs, PackedBatch):
            batch, _ = inputs.packed._replace(words=inputs.packed.words.cpu()).unpack()
        else:
            batch = inputs
        for group, paged in enumerate(batch.paged):
            counts = paged.key_bounds[:num_rows].diff().float()
            self._owner.recorded.append((KEY_COUNTS.format(group), counts))
