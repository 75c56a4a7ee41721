"""Turns each prompt's last hidden state into a vector, or into a reranker's logit."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from vlm_server.families.architecture import Pooling
from vlm_server.kernels.backend import NO_TOKEN
from vlm_server.kernels.shard import TensorSlice
from vlm_server.kernels.weights import WeightReader
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.runner.head import PendingTokens
from vlm_server.runner.text import HiddenRows
from vlm_server.text_decoder.config import LM_HEAD
from vlm_server.text_decoder.decoder import Decoder
from vlm_server.types.request import SampledToken
from vlm_server.types.step import SamplingRow


class PoolingGraph:
    """Takes the place of `HeadGraphs` for a pooling model. Its one graph is the final norm.

    To the scheduler a prompt's result is its first and only token, so nothing there differs.
    """

    def __init__(
        self,
        decoder: Decoder,
        weights: WeightReader,
        pooling: Pooling,
        max_rows: int,
        graph_stats: GraphStats,
    ) -> None:
        self._ops = ops = decoder.ops
        self._size, self._graph_stats = max_rows, graph_stats
        self._classifier = None
        if pooling.is_reranker:
            self._classifier = _read_classifier(weights, pooling, decoder.config.vocab_size)
        hidden = ops.zeros(max_rows, decoder.config.hidden_size, dtype=ops.activation_dtype)
        self._copy_in = ops.row_copier(hidden)
        self._graph = ops.compile(decoder.final_states, hidden).bind(hidden)

    def launch(self, states: Iterable[HiddenRows], rows: list[SamplingRow]) -> list[PendingTokens]:
        """Pools the rows of `states`, of which each prompt that ends in this step has one."""
        filled = 0
        for hidden, first, end in states:
            if end > first:
                self._copy_in(filled, hidden, first, end - first)
                filled += end - first
        if not rows:
            return []
        self._graph_stats.count("pooling", self._size, filled)
        with self._graph_stats.span("head"):
            final = self._graph((filled, self._size))
        values = self._ops.download(final)
        return [lambda: list(map(self._result, values()[0][:filled]))]

    def _result(self, state: list[float]) -> SampledToken:
        pooled = np.array(state, np.float32)
        if not np.isfinite(pooled).all():
            return SampledToken(NO_TOKEN)
        if self._classifier is not None:
            # On the host, because a device would round the two large logits before subtracting.
            pooled = (pooled * self._classifier).sum(keepdims=True)
        return SampledToken(0, pooled=pooled)


def _read_classifier(weights: WeightReader, pooling: Pooling, vocab: int) -> NDArray[np.float32]:
    """Returns the vector whose product with a final hidden state is the logit of a match."""
    head = pooling.head
    if pooling.verdict_ids and not weights.has(head) and weights.has(LM_HEAD):
        head = LM_HEAD  # a checkpoint may store a tied table under either name
    if not weights.has(head):
        raise ValueError(
            f"the checkpoint has no {head}.weight to score with. If it answers with a token, put "
            'classifier_from_token in --hf-overrides, as in ["no", "yes"]'
        )
    if weights.is_stored_quantized(head):
        raise ValueError(f"a reranker's {head} must not be quantized")
    if pooling.verdict_ids:
        rows = (TensorSlice(token_id, 1, vocab) for token_id in pooling.verdict_ids)
        verdicts = weights.float32(f"{head}.weight", *rows)
        return (verdicts[1] - verdicts[0]).numpy()
    labels = weights.tensor(f"{head}.weight")
    if len(labels) != 1 or weights.has_tensor(f"{head}.bias"):
        raise ValueError(f"a reranker's {head} must have one label and no bias")
    return labels[0].float().numpy().copy()
