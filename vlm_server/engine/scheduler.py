"""Each step narrows the gap between a sequence's tokens and its computed tokens, within budgets."""

import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import islice

from llguidance import LLMatcher

from vlm_server.engine.encoder_cache import EncoderCache
from vlm_server.engine.pages import PagePool
from vlm_server.engine.sequence import Sequence
from vlm_server.settings.limits import Limits
from vlm_server.types.request import Progress, Request, Sampled, Span
from vlm_server.types.step import StepPlan


class Scheduler:
    """First come, first served. Both queues are by request id, oldest first."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits)
        self.encoder_cache = EncoderCache(limits.encoder_cache_tokens)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}
        self.totals: Counter[str] = Counter()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request, matcher: LLMatcher | None = None) -> None:
        self.waiting[request.id] = Sequence(request, matcher)

    def remove(self, request_id: int) -> None:
        """Ends a request at any stage. One that has ended already is passed over."""
        self.waiting.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            self.pool.release(sequence)

    def schedule(self) -> StepPlan:
        self._make_room()
        plan, budget = StepPlan(), self.limits.step_tokens
        # Answers under way go before prompts, so that a long prompt cannot starve them.
        for sequence in sorted(self.running.values(), key=lambda sequence: sequence.pending > 1):
            budget -= self._advance(sequence, plan, budget)
        while newcomer := self._admit(budget):
            budget -= self._advance(newcomer, plan, budget)
        upcoming = list(self._upcoming_spans())
        self._encode_ahead(upcoming, plan)
        plan.evict = self.encoder_cache.trim(in_use={span.digest for _, span in upcoming})
        return plan

    def record(self, plan: StepPlan, results: list[list[Sampled]]) -> list[Progress]:
        news = []
        for chunk, sampled in zip(plan.chunks, results, strict=True):
            sequence = self.running[chunk.request_id]
            sequence.computed = chunk.end
            self.pool.publish(sequence, chunk.start)
            if progress := sequence.take(sampled):
                news.append(progress)
                if progress.finish_reason:
                    self.remove(chunk.request_id)
        return news

    def _make_room(self) -> None:
        """The youngest give way. The oldest always fits, since the pool holds a full context."""
        for request_id, sequence in list(self.running.items()):
            while request_id in self.running and not self.pool.grow(sequence):
                youngest_id, youngest = self.running.popitem()
                self.pool.release(youngest)
                self.waiting[youngest_id] = youngest
                self.waiting.move_to_end(youngest_id, last=False)
                self.totals["preemptions"] += 1

    def _admit(self, budget: int) -> Sequence | None:
        if not self.waiting or not budget or len(self.running) == self.limits.sequences:
            return None
        request_id, sequence = next(iter(self.waiting.items()))
        if not self.limits.chunked_prefill and sequence.length > budget:
            return None
        if not self.pool.admit(sequence):
            return None
        if not sequence.admitted_at:
            sequence.admitted_at, sequence.cached_tokens = time.monotonic(), sequence.computed
            self._count_hits(sequence)
        self.running[request_id] = self.waiting.pop(request_id)
        return sequence

    def _count_hits(self, sequence: Sequence) -> None:
        spans = sequence.spans_within(0, sequence.length)
        self.totals.update(
            prefix_cache_queries=sequence.length * self.limits.prefix_caching,
            prefix_cache_hits=sequence.computed,
            mm_cache_queries=len(spans),
            mm_cache_hits=sum(s.end <= sequence.computed or s in self.encoder_cache for s in spans),
        )

    def _advance(self, sequence: Sequence, plan: StepPlan, budget: int) -> int:
        """Plans as many of the sequence's tokens as the step has room for, and counts them."""
        start = sequence.computed
        end = min(sequence.length, start + budget)
        for span in sequence.spans_within(start, end) if budget else ():
            if span not in self.encoder_cache:
                if not self._can_encode(span, plan):
                    end = max(start, span.offset)
                    break
                plan.encode.append(sequence.view(span))
            self.encoder_cache.use(span)
        if end > start:
            plan.chunks.append(sequence.next_chunk(end))
        return end - start

    def _can_encode(self, span: Span, plan: StepPlan) -> bool:
        limits = self.limits
        if len(plan.encode) < limits.encoders or not limits.chunked_prefill:
            return True
        patches = span.grid.patches + sum(view.grid.patches for view in plan.encode)
        return patches <= limits.encoders * limits.step_patches

    def _upcoming_spans(self) -> Iterator[tuple[Sequence, Span]]:
        """Those that are still to be computed, as far ahead as spare encoders could work."""
        for sequence in self.running.values():
            for span in sequence.spans_within(sequence.computed, sequence.length):
                yield sequence, span
        for sequence in islice(self.waiting.values(), self.limits.encoders - 1):
            cached = len(self.pool.cached_prefix(sequence)) * self.limits.page_size
            for span in sequence.spans_within(cached, sequence.length):
                yield sequence, span

    def _encode_ahead(self, upcoming: list[tuple[Sequence, Span]], plan: StepPlan) -> None:
        """While one encoder is at work, the others can be too, at no cost in time."""
        for sequence, span in upcoming:
            if 0 < len(plan.encode) < self.limits.encoders and span not in self.encoder_cache:
                plan.encode.append(sequence.view(span))
                self.encoder_cache.use(span)
