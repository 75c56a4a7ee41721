"""Each step narrows the gap between a sequence's tokens and its computed tokens, within budgets."""

from collections import OrderedDict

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
        self.preemptions = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request) -> None:
        self.waiting[request.id] = Sequence(request)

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
        plan.evict = self.encoder_cache.trim(
            in_use={span.digest for chunk in plan.chunks for span in chunk.spans}
        )
        return plan

    def record(self, plan: StepPlan, results: list[Sampled]) -> list[Progress]:
        for chunk in plan.chunks:
            sequence = self.running[chunk.request_id]
            sequence.computed = chunk.end
            self.pool.publish(sequence, chunk.start)
        progress = []
        drawn = (chunk.request_id for chunk in plan.chunks if chunk.draw)
        for request_id, sampled in zip(drawn, results, strict=True):
            sequence = self.running[request_id]
            if finish_reason := sequence.append(sampled.token_id):
                self.remove(request_id)
            progress.append(Progress(request_id, sampled, sequence.cached_tokens, finish_reason))
        return progress

    def _make_room(self) -> None:
        """The youngest give way. The oldest always fits, since the pool holds a full context."""
        for request_id, sequence in list(self.running.items()):
            while request_id in self.running and not self.pool.grow(sequence):
                youngest_id, youngest = self.running.popitem()
                self.pool.release(youngest)
                self.waiting[youngest_id] = youngest
                self.waiting.move_to_end(youngest_id, last=False)
                self.preemptions += 1

    def _admit(self, budget: int) -> Sequence | None:
        if not self.waiting or not budget or len(self.running) == self.limits.sequences:
            return None
        request_id, sequence = next(iter(self.waiting.items()))
        if not self.limits.chunked_prefill and sequence.length > budget:
            return None
        if not self.pool.admit(sequence):
            return None
        if sequence.length == sequence.prompt_length and not sequence.cached_tokens:
            sequence.cached_tokens = sequence.computed
        self.running[request_id] = self.waiting.pop(request_id)
        return sequence

    def _advance(self, sequence: Sequence, plan: StepPlan, budget: int) -> int:
        """Plans as many of the sequence's tokens as the step has room for, and counts them."""
        start = sequence.computed
        end = min(sequence.length, start + budget)
        for span in sequence.spans_within(start, end) if budget else ():
            if span not in self.encoder_cache:
                if not self._can_encode(span, plan):
                    end = max(start, span.offset)
                    break
                plan.encode.append(span)
            self.encoder_cache.use(span)
        if end > start:
            plan.chunks.append(sequence.next_chunk(end))
        return end - start

    def _can_encode(self, span: Span, plan: StepPlan) -> bool:
        if not plan.encode or not self.limits.chunked_prefill:
            return True
        return sum(view.grid.patches for view in (*plan.encode, span)) <= self.limits.step_patches
