"""Adds prompts' chunks, and the encoding of their images, to a step that has its decodes."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from vlm_server.engine.encoder_cache import EncoderCache
from vlm_server.engine.kv_cache_manager import KVCacheManager
from vlm_server.engine.prefill_budget import PrefillBudget
from vlm_server.engine.sequence import Sequence
from vlm_server.settings.limits import Limits
from vlm_server.types.request import Span
from vlm_server.types.step import StepPlan, View


class PrefillScheduler:
    """`await_patches` takes a sequence out of `running`, until its images' patches arrive."""

    def __init__(
        self,
        limits: Limits,
        kv_cache: KVCacheManager,
        budget: PrefillBudget,
        running: Mapping[int, Sequence],
        totals: Counter[str],
        await_patches: Callable[[Sequence], None],
    ) -> None:
        self._limits, self._kv_cache, self._budget = limits, kv_cache, budget
        self._running, self._totals, self._await_patches = running, totals, await_patches
        self._encoder_cache = EncoderCache(limits, budget)
        self._bidirectional_spans = limits.bidirectional_spans
        self._may_overtake = True

    def schedule(self, plan: StepPlan, prefills: list[Sequence]) -> None:
        if prefills:
            self._schedule_prompts(plan, prefills)
        plan.evict = self._encoder_cache.evict({span.digest for _, span in self._pending_spans()})

    def _schedule_prompts(self, plan: StepPlan, prefills: list[Sequence]) -> None:
        """Adds prompts, oldest first, until the step's tokens or the prefill budget run out.

        A prompt goes ahead of the oldest if its remaining work is less than half of the oldest's.
        In at least every second step the oldest is offered half or more of the tokens and of the
        budget, so it cannot starve.
        """
        oldest, order, states = prefills[0], prefills, self._kv_cache.states
        if self._may_overtake and self._limits.chunked_prefill and len(prefills) > 1:
            work = {sequence: self._work_left(sequence) for sequence in prefills}
            order = sorted(prefills, key=lambda each: min(work[each], work[oldest] / 2))
        self._may_overtake = False
        all_tokens, all_budget = self._tokens_left(plan), self._budget.remaining("prefill")
        for sequence in order:
            tokens, budget = self._tokens_left(plan), self._budget.remaining("prefill")
            if tokens <= 0 or budget <= 0:
                return
            if sequence is oldest:
                self._may_overtake = 2 * tokens >= all_tokens and 2 * budget >= all_budget
            elif states and states.is_about_to_hit(sequence):
                continue
            if not self._schedule_chunk(sequence, plan):
                return

    def _schedule_chunk(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Adds as much of a prompt to `plan` as fits, and schedules the encoding of its images.

        Returns whether the caller may go on to the next prompt.
        """
        limits, budget = self._limits, self._budget
        self._kv_cache.adopt_new_hits(sequence)
        if not sequence.admitted_at:
            self._record_first_schedule(sequence)
        start = sequence.num_computed_tokens
        if (end := self._end_within_tokens(sequence, plan)) == start:
            self._may_overtake = False  # so that the oldest prompt goes first in the next step
            return False
        if needed := self._unencoded_spans(sequence, end):
            if any(span.digest not in sequence.patches for span in needed):
                self._await_patches(sequence)
                return True
            self._schedule_encoder(plan, list(map(sequence.view, needed)))
            if self._unencoded_spans(sequence, end) or budget.remaining("prefill") <= 0:
                return False
        fraction = budget.remaining("prefill") / limits.costs.of_tokens(start, end)
        end = int(min(end, start + max(fraction * (end - start), limits.min_chunk_tokens)))
        if cut := self._span_cut_at(sequence, end):
            end = cut.end
        chunk, states = sequence.next_chunk(end), self._kv_cache.states
        plan.chunks.append(states.with_slots(sequence, chunk) if states else chunk)
        budget.spend("prefill", limits.costs.of_tokens(start, end))
        for span in chunk.spans:
            self._encoder_cache.touch(span)
        return end == sequence.length

    def _end_within_tokens(self, sequence: Sequence, plan: StepPlan) -> int:
        """Returns the end of the longest chunk that the step's tokens allow. It may be empty.

        A two-way span might never fit beside the decodes. So a step's first prefill may take one
        regardless, which exceeds the step's tokens by no more than the decode rows.
        """
        start = sequence.num_computed_tokens
        end = min(sequence.length, start + self._tokens_left(plan))
        if end < sequence.length and not self._limits.chunked_prefill:
            return start
        if not (cut := self._span_cut_at(sequence, end)):
            return end
        if cut.offset > start:
            return cut.offset
        return cut.end if all(chunk.is_decode for chunk in plan.chunks) else start

    def _span_cut_at(self, sequence: Sequence, end: int) -> Span | None:
        """Returns the span whose tokens attend to one another across `end`, if there is one."""
        spans = sequence.spans_within(end, end) if self._bidirectional_spans else None
        return spans[0] if spans else None

    def _tokens_left(self, plan: StepPlan) -> int:
        return self._limits.max_num_batched_tokens - plan.tokens

    def _record_first_schedule(self, sequence: Sequence) -> None:
        sequence.admitted_at, views = time.monotonic(), len(sequence.request.prompt.spans)
        hits = views - len(self._unencoded_spans(sequence, sequence.length))
        self._totals.update(mm_cache_queries=views, mm_cache_hits=hits)

    def _schedule_encoder(self, plan: StepPlan, needed: list[View]) -> None:
        upcoming = (
            sequence.view(span)
            for sequence, span in self._pending_spans()
            if not self._encoder_cache.has(span) and span.digest in sequence.patches
        )
        self._encoder_cache.schedule(plan, needed, upcoming)

    def _unencoded_spans(self, sequence: Sequence, end: int) -> list[Span]:
        spans = sequence.spans_within(sequence.num_computed_tokens, end)
        return [span for span in spans if not self._encoder_cache.has(span)]

    def _pending_spans(self) -> Iterator[tuple[Sequence, Span]]:
        """Yields the image spans that running sequences have not finished prefilling."""
        for sequence in self._running.values():
            for span in sequence.spans_within(sequence.num_computed_tokens, sequence.length):
                yield sequence, span

    def _work_left(self, sequence: Sequence) -> float:
        """Returns the multiply-adds that remain before a sequence's next token."""
        costs, spans = self._limits.costs, self._unencoded_spans(sequence, sequence.length)
        encoding = sum(costs.of_view(span.grid.patches) for span in spans)
        return encoding + costs.of_tokens(sequence.num_computed_tokens, sequence.length)
