"""Decides which sequences get draft tokens in a step, and how many."""

import statistics
from collections import Counter, deque
from collections.abc import Callable, Collection

from vlm_server.engine.sequence import Sequence
from vlm_server.engine.speculation import Draft, NgramProposer, Proposer
from vlm_server.engine.text_lookup import TextLookup
from vlm_server.settings.limits import Limits
from vlm_server.types.request import Request
from vlm_server.types.step import StepPlan

# The expected number of accepted tokens below which a step gets no drafts. The first draft row
# costs several times as much as each of the next few.
MIN_GAIN = 0.5
# A step with drafts must be read before the next is launched. With async scheduling, drafts must
# make up for that with this many accepted tokens for each sequence.
MIN_GAIN_OVER_ASYNC = 0.25
INITIAL_ROW_COST = 0.1
# The cost is capped, so that a lone sequence still gets its likeliest drafts and is timed again.
ROW_COST_RANGE = (0.03, 0.7)
REMEMBERED_COSTS = 63


def proposers_for(request: Request, limits: Limits) -> list[Proposer]:
    proposers: list[Proposer] = []
    if (text := request.prompt.draft_text) and limits.max_draft_tokens:
        proposers.append(TextLookup(text, len(request.prompt.token_ids), request.max_tokens))
    if limits.num_speculative_tokens and not limits.has_draft_head:
        proposers.append(NgramProposer(*limits.ngram_range))
    return proposers


class RowCost:
    """The time that a further row adds to a decode step, as a fraction of a step of one row.

    It is measured on consecutive steps of the same sequences with different numbers of rows, since
    those have nearly the same contexts, and the same competition for the machine.
    """

    def __init__(self) -> None:
        self.value = INITIAL_ROW_COST
        self._samples = deque([INITIAL_ROW_COST] * 8, maxlen=REMEMBERED_COSTS)
        self._previous = 0, 0, 0.0

    def record(self, num_seqs: int, rows: int, seconds: float) -> None:
        before, self._previous = self._previous, (num_seqs, rows, seconds)
        (_, few, short), (_, many, long) = sorted([before, self._previous])
        if before[0] != num_seqs or few == many:
            return
        # This solves long / short = (1 + cost * (many - 1)) / (1 + cost * (few - 1)).
        lowest, highest = ROW_COST_RANGE
        divisor = short * (many - 1) - long * (few - 1)
        self._samples.append((long - short) / divisor if divisor > 0 else highest)
        self.value = min(max(statistics.median(self._samples), lowest), highest)


class Drafter:
    """Asks the sequences' proposers, and shares a step's free rows among their drafts."""

    def __init__(self, limits: Limits, clock: Callable[[], float] | None) -> None:
        self._limits, self._clock = limits, clock
        self.row_cost = RowCost()
        self._began: float | None = None

    def begin_step(
        self, decodes: list[Sequence], max_rows: int, prefills_wait: bool
    ) -> dict[Sequence, Draft]:
        """Returns the drafts for a step of at most `max_rows` decode rows."""
        self._began = None
        if not any(each.proposers for each in decodes):
            return {}
        drafts = self._choose(decodes, max_rows, prefills_wait)
        if self._clock and not prefills_wait:
            self._began = self._clock()
        return drafts

    def end_step(self, plan: StepPlan) -> None:
        if self._began is not None and self._clock:
            self.row_cost.record(len(plan.chunks), plan.tokens, self._clock() - self._began)
            self._began = None

    def would_draft(self, decodes: Collection[Sequence], max_rows: int) -> bool:
        """Whether drafts would save time now. If so, async scheduling pauses for them.

        These drafts are not kept, because the step in flight adds a token to each sequence.
        """
        has_proposers = any(each.proposers for each in decodes)
        return has_proposers and bool(self._choose(decodes, max_rows, prefills_wait=False))

    def _choose(
        self, decodes: Collection[Sequence], max_rows: int, prefills_wait: bool
    ) -> dict[Sequence, Draft]:
        """Adds the likeliest draft tokens, for as long as they raise the tokens per second."""
        drafts, lengths = dict[Sequence, Draft](), Counter[Sequence]()
        rows, candidates = len(decodes), list[tuple[float, Sequence]]()
        for sequence in decodes:
            most = min(self._limits.max_draft_tokens, max_rows - rows, sequence.max_lookahead)
            if most <= 0 or not sequence.proposers:
                continue
            drafts[sequence] = draft = _best_draft(sequence, most)
            if draft.accept_probs is None:
                lengths[sequence] = len(draft.tokens)
                rows += len(draft.tokens)
            else:
                candidates += ((prob, sequence) for prob in draft.accept_probs)
        candidates.sort(key=lambda candidate: -candidate[0])
        row_cost, gain = self.row_cost.value, 0.0
        step_cost = 1 + row_cost * (rows - 1)
        for prob, sequence in candidates[: max_rows - rows]:
            if prob / row_cost <= (rows + gain) / step_cost:
                break
            lengths[sequence] += 1
            gain, step_cost = gain + prob, step_cost + row_cost
        is_async = self._limits.async_scheduling and not prefills_wait
        stops_async = is_async and all(each.allows_async for each in decodes)
        if rows == len(decodes) and gain < max(MIN_GAIN, MIN_GAIN_OVER_ASYNC * rows * stops_async):
            return {}
        return {each: drafts[each].first(length) for each, length in lengths.items() if length}


def _best_draft(sequence: Sequence, most: int) -> Draft:
    """Returns the first draft expected to have a token accepted, or else the last one proposed."""
    best = Draft([])
    for proposer in sequence.proposers:
        if (draft := proposer.propose(sequence.tokens, most)).tokens:
            best = draft
            if draft.accept_probs is None or sum(draft.accept_probs) >= 1:
                break
    return best
