"""Each step narrows the gap between a sequence's tokens and its computed tokens, within budgets."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from concurrent import futures

from vlm_server.engine.encoder_cache import EncoderCache
from vlm_server.engine.masks import GrammarMatcher
from vlm_server.engine.page_pool import PagePool
from vlm_server.engine.prefill_budget import PrefillBudget
from vlm_server.engine.sequence import Sequence
from vlm_server.engine.speculation import NgramProposer, Proposer
from vlm_server.settings.limits import Limits
from vlm_server.types.request import EngineOutput, ImagePatches, Request, SampledToken, Span
from vlm_server.types.step import StepPlan, View

MASK_WAIT_SECONDS = 0.005


class Scheduler:
    """Requests are let in as they came. The queues are by request id, oldest first."""

    def __init__(self, limits: Limits, clock: Callable[[], float] | None = None) -> None:
        self.limits = limits
        self.pool = PagePool(limits)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}
        self.lacking_pixels: dict[int, Sequence] = {}  # set aside until the front end sends them
        self.paused: dict[int, Sequence] = {}  # until their readers catch up
        self.totals: Counter[str] = Counter()
        self._pace = PrefillBudget(limits, clock)
        self._encoding = EncoderCache(limits, self._pace)
        self._drafter: Proposer = NgramProposer(*limits.ngram_range)
        self._may_overtake = True

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def only_answers(self) -> bool:
        """Whether the next step is sure to be quick."""
        may_admit = self.waiting and len(self.running) < self.limits.max_num_seqs
        answering = all(each.is_answering for each in self.running.values())
        return bool(self.running) and answering and not may_admit

    def add(self, request: Request, grammar: GrammarMatcher | None = None) -> None:
        self.waiting[request.id] = Sequence(request, grammar)

    def supply(self, pixels: ImagePatches) -> None:
        if sequence := self.lacking_pixels.pop(pixels.request_id, None):
            sequence.patches |= pixels.patches
            self._put_first(sequence)

    def pause(self, request_id: int) -> None:
        if sequence := self.running.get(request_id) or self.waiting.get(request_id):
            self.remove(request_id)
            self.paused[request_id] = sequence

    def resume(self, request_id: int) -> None:
        """It queues up again, or a slow reader could keep others waiting for its prefills."""
        if sequence := self.paused.pop(request_id, None):
            self.waiting[request_id] = sequence

    def remove(self, request_id: int) -> None:
        """Ends a request at any stage. One that has ended already is passed over."""
        self.waiting.pop(request_id, None)
        self.lacking_pixels.pop(request_id, None)
        self.paused.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            self.pool.release(sequence)

    def schedule(self) -> StepPlan:
        self._make_room()
        self._admit()
        plan = StepPlan()
        running = _with_masks_ready(list(self.running.values()))
        prompts = [each for each in running if not each.is_answering]
        answers = [each for each in running if each.is_answering]
        self._plan_answers(plan, answers, prompts_wait=bool(prompts))
        self._pace.begin_step(plan.chunks, len(prompts))
        self._plan_prompts(plan, prompts)
        plan.evict = self._encoding.trim(in_use={span.digest for _, span in self._spans_ahead()})
        return plan

    def schedule_after(self, plan: StepPlan) -> StepPlan | None:
        """The next step, where it can be known before this one's tokens are."""
        if not (self.limits.async_scheduling and self.only_answers):
            return None
        places = {chunk.request_id: place for place, chunk in enumerate(plan.chunks)}
        running = self.running.values()
        if not all(each.may_run_ahead and each.request.id in places for each in running):
            return None
        going_on = [each for each in running if each.room_for_guesses]
        if not (going_on and all(self.pool.grow(each, 1) for each in going_on)):
            return None
        return StepPlan(chunks=[each.chunk_ahead(places[each.request.id]) for each in going_on])

    def record(self, plan: StepPlan, results: list[list[SampledToken]]) -> list[EngineOutput]:
        self._pace.end_step()
        news = []
        for chunk, sampled in zip(plan.chunks, results, strict=True):
            if not (sequence := self.running.get(chunk.request_id)):
                continue  # it ended while this step ran ahead
            if any(each.token_id < 0 for each in sampled):
                news += self._fail(sequence)
                continue
            news += (own := sequence.take(chunk, sampled))
            self.pool.publish(sequence, chunk.start)
            if chunk.num_draft_tokens:
                self.totals.update(
                    draft_tokens=chunk.num_draft_tokens, accepted_tokens=len(own) - 1
                )
            if own and own[0].is_first:
                asked = sequence.prompt_length * self.limits.prefix_caching
                self.totals.update(
                    prefix_cache_queries=asked, prefix_cache_hits=own[0].cached_tokens
                )
            if own and own[-1].finish_reason:
                self.remove(chunk.request_id)
        return news

    def _fail(self, sequence: Sequence) -> list[EngineOutput]:
        """NaN can leak into the pages before the token that caused it, since zero times NaN is NaN.

        So none of them stays cached, and a sequence that took cached pages tries again without.
        """
        self.pool.forget(sequence)
        self.remove(sequence.request.id)
        if not (sequence.takes_cached_pages and sequence.took_cached_pages):
            return [sequence.failure()]
        sequence.takes_cached_pages = False
        self._put_first(sequence)
        return []

    def _make_room(self) -> None:
        """The youngest give way. The oldest always fits, since the pool holds a full context."""
        for request_id, sequence in list(self.running.items()):
            while request_id in self.running and not self.pool.grow(sequence):
                _, youngest = self.running.popitem()
                self.pool.release(youngest)
                self._put_first(youngest)
                self.totals["preemptions"] += 1

    def _put_first(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence
        self.waiting.move_to_end(sequence.request.id, last=False)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.limits.max_num_seqs:
            request_id, sequence = next(iter(self.waiting.items()))
            if not self.pool.admit(sequence):
                return
            self.running[request_id] = self.waiting.pop(request_id)

    def _plan_answers(self, plan: StepPlan, answers: list[Sequence], prompts_wait: bool) -> None:
        limits = self.limits
        tokens = (
            limits.max_num_batched_tokens // 2 if prompts_wait else limits.max_num_batched_tokens
        )
        spare_rows = min(limits.max_decode_rows, tokens) - len(answers)
        for sequence in answers[: limits.max_num_batched_tokens]:
            most = min(limits.num_speculative_tokens, spare_rows, sequence.room_for_guesses)
            guessed = 0
            if most > 0 and self.pool.grow(sequence, most):
                draft = self._drafter.guess(sequence.request.id, sequence.tokens, most)
                guessed = sequence.suppose(draft)
            plan.chunks.append(sequence.next_chunk(sequence.length + guessed, is_decode=True))
            spare_rows -= guessed

    def _plan_prompts(self, plan: StepPlan, prompts: list[Sequence]) -> None:
        """Much shorter ones go before the oldest, which still gets half of every other step."""
        if not prompts:
            return
        oldest, order = prompts[0], prompts
        if self._may_overtake and self.limits.chunked_prefill and len(prompts) > 1:
            work = {sequence: self._work_left(sequence) for sequence in prompts}
            order = sorted(prompts, key=lambda each: min(work[each], work[oldest] / 2))
        self._may_overtake = False
        all_tokens, all_room = (
            self.limits.max_num_batched_tokens - plan.tokens,
            self._pace.room("prefill"),
        )
        for sequence in order:
            tokens, room = (
                self.limits.max_num_batched_tokens - plan.tokens,
                self._pace.room("prefill"),
            )
            if not tokens or room <= 0:
                return
            if sequence is oldest:
                self._may_overtake = 2 * tokens >= all_tokens and 2 * room >= all_room
            if not self._advance(sequence, plan):
                return

    def _advance(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Plans as much of a prompt as the step has room for. Says whether another may follow."""
        limits = self.limits
        self.pool.catch_up(sequence)
        if not sequence.admitted_at:
            self._note_first_turn(sequence)
        start = sequence.computed
        end = min(sequence.length, start + limits.max_num_batched_tokens - plan.tokens)
        if end < sequence.length and not limits.chunked_prefill:
            return False
        if needed := self._unencoded(sequence, end):
            if any(span.digest not in sequence.patches for span in needed):
                self.remove(sequence.request.id)
                self.lacking_pixels[sequence.request.id] = sequence
                return True
            self._encode(plan, list(map(sequence.view, needed)))
            if self._unencoded(sequence, end) or self._pace.room("prefill") <= 0:
                return False
        affordable = self._pace.room("prefill") / limits.costs.of_tokens(start, end) * (end - start)
        end = int(min(end, start + max(affordable, limits.min_chunk_tokens)))
        plan.chunks.append(chunk := sequence.next_chunk(end))
        self._pace.spend("prefill", limits.costs.of_tokens(start, end))
        for span in chunk.spans:
            self._encoding.use(span)
        return end == sequence.length

    def _note_first_turn(self, sequence: Sequence) -> None:
        sequence.admitted_at, views = time.monotonic(), len(sequence.request.prompt.spans)
        hits = views - len(self._unencoded(sequence, sequence.length))
        self.totals.update(mm_cache_queries=views, mm_cache_hits=hits)

    def _encode(self, plan: StepPlan, needed: list[View]) -> None:
        later = (
            sequence.view(span)
            for sequence, span in self._spans_ahead()
            if not self._encoding.has(span) and span.digest in sequence.patches
        )
        self._encoding.advance(plan, needed, later)

    def _unencoded(self, sequence: Sequence, end: int) -> list[Span]:
        spans = sequence.spans_within(sequence.computed, end)
        return [span for span in spans if not self._encoding.has(span)]

    def _spans_ahead(self) -> Iterator[tuple[Sequence, Span]]:
        for sequence in self.running.values():
            for span in sequence.spans_within(sequence.computed, sequence.length):
                yield sequence, span

    def _work_left(self, sequence: Sequence) -> float:
        costs, views = self.limits.costs, self._unencoded(sequence, sequence.length)
        encoding = sum(costs.of_view(span.grid.patches) for span in views)
        return encoding + costs.of_tokens(sequence.computed, sequence.length)


def _with_masks_ready(running: list[Sequence]) -> list[Sequence]:
    """Waits briefly for grammars' masks. A sequence whose mask is late sits the step out."""
    masks = {
        each: mask for each in running if each.request.grammar and (mask := each.constraints.mask())
    }
    if not masks:
        return running
    quick = [mask for each, mask in masks.items() if not each.constraints.is_slow]
    futures.wait(quick, MASK_WAIT_SECONDS)
    if len(masks) == len(running):  # or the engine would spin on empty steps
        futures.wait(masks.values(), MASK_WAIT_SECONDS, futures.FIRST_COMPLETED)
    return [each for each in running if each not in masks or masks[each].done()]
