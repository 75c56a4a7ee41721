"""The records that tell the ops about one step's rows: their caches and their sampling."""

from typing import NamedTuple

from torch import Tensor


class PagedBatch(NamedTuple):
    """Where a ragged batch's rows and their cached keys are, for one cache group.

    The tensors are int32. Sequence s has the rows from `query_starts[s]` to `query_starts[s + 1]`,
    and may have none. Every row that is not padding has at least one key.

    The last three fields are guarantees that are fixed when a graph is compiled. They never change
    the result, but let a back end choose a cheaper method.
    """

    slots: Tensor  # [rows]: where each row's key and value are stored
    page_table: Tensor  # [sequences, pages]
    query_starts: Tensor  # [sequences + 1]: each sequence's first row, then the first padding row
    key_bounds: Tensor  # [rows, 2]: each row's first key and one past its last, in its sequence
    max_query_len: int | None = None  # upper bound on the rows of one sequence
    max_total_pages: int | None = None  # upper bound on the KV pages of all sequences together
    is_causal: bool = False  # a sequence's rows are consecutive tokens that see all earlier keys


class StateBatch(NamedTuple):
    """Where a ragged batch's recurrent states are read and saved. The tensors are int32.

    Slot 0 belongs to no sequence. Reading it gives zeros, whatever it holds, and unused saves go to
    it. A sequence may save to the slot that it read, and to no slot that another one reads.
    """

    query_starts: Tensor  # [sequences + 1], as in `PagedBatch`
    initial_slots: Tensor  # [sequences]: the state before each sequence's first row
    # [saves, 2]: a row, and the slot that gets the state after that row. The rows ascend, and the
    # unused entries follow as (0, 0). A state that is not saved is lost.
    saves: Tensor
    max_query_len: int | None = None  # upper bound on the rows of one sequence


class SamplingControls(NamedTuple):
    """One row of `SamplingTensors.controls`. The defaults mean greedy sampling."""

    temperature: float = 0
    top_k: float = 0
    top_p: float = 1
    min_p: float = 0
    noise: float = 0  # the random number that picks the token, uniform in [0, 1)
    repetition_penalty: float = 1
    has_penalties: float = 0  # with 0, the row's `bias` and `seen` are ignored
    num_logprobs: float = 0  # how many columns of the result the caller will read
    forced_token: float = -1  # replaces the sampled token, for prompt logprobs; -1 for none

    def fits_top_k(self, max_top_k: int) -> bool:
        """Says whether the row keeps the guarantee of `SamplingTensors.max_top_k`."""
        if self.temperature == 0:
            return True
        return self.top_k <= max_top_k if self.top_k else self.top_p == 1


class SamplingTensors(NamedTuple):
    """The sampler's inputs besides the logits."""

    controls: Tensor  # [rows, len(SamplingControls)] float32
    bias: Tensor  # [rows, vocab] float32, added to the logits; -inf masks a token
    seen: Tensor  # [rows, vocab] uint8: the tokens that the repetition penalty applies to
    # A guarantee, fixed at compilation: a row that is drawn with top-k or top-p has a `top_k` of at
    # most this. It never changes the result, but lets a back end choose a cheaper method.
    max_top_k: int | None = None
