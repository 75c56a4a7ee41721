"""The scheduler: admission, preemption, continuous batching and chunked prefill.

A sequence has a length and a number of computed tokens. Each step computes some of the missing
tokens, within `max_num_batched_tokens` and the prefill budget. Decodes go before prefills.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent import futures
from itertools import takewhile

from vlm_server.engine.drafter import Drafter, proposers_for
from vlm_server.engine.kv_cache_manager import KVCacheManager
from vlm_server.engine.masks import GrammarMatcher
from vlm_server.engine.prefill_budget import PrefillBudget
from vlm_server.engine.prefill_scheduler import PrefillScheduler
from vlm_server.engine.sequence import Sequence
from vlm_server.settings.limits import Limits
from vlm_server.types.request import EngineOutput, ImagePatches, Request, SampledToken
from vlm_server.types.step import Chunk, StepPlan

MASK_WAIT_SECONDS = 0.005


class Scheduler:
    """Admits requests first come, first served. Each queue is a dict keyed by request id."""

    def __init__(self, limits: Limits, clock: Callable[[], float] | None = None) -> None:
        self.limits = limits
        self.kv_cache = KVCacheManager(limits)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}
        # Sequences that are set aside until the front end sends their image patches.
        self.awaiting_patches: dict[int, Sequence] = {}
        # Sequences that are set aside until their slow clients have read the queued outputs.
        self.paused: dict[int, Sequence] = {}
        self.totals: Counter[str] = Counter()  # the counters behind the metrics
        self._budget = PrefillBudget(limits, clock)
        self._prefills = PrefillScheduler(
            limits, self.kv_cache, self._budget, self.running, self.totals, self._await_patches
        )
        self._drafter = Drafter(limits, clock)

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def is_decode_only(self) -> bool:
        """Whether the next step is sure to hold only decodes, and so to be short."""
        may_admit = self.waiting and len(self.running) < self.limits.max_num_seqs
        all_decoding = all(each.is_decoding for each in self.running.values())
        return bool(self.running) and all_decoding and not may_admit

    def add(self, request: Request, grammar: GrammarMatcher | None = None) -> None:
        sequence = Sequence(request, grammar, self.limits.page_size, self.limits.has_draft_head)
        sequence.proposers[:0] = proposers_for(request, self.limits)
        self.waiting[request.id] = sequence

    def add_patches(self, message: ImagePatches) -> None:
        """Gives a request the image patches that it waits for, and puts it first in the queue."""
        if sequence := self.awaiting_patches.pop(message.request_id, None):
            sequence.patches |= message.patches
            self._requeue_first(sequence)

    def pause(self, request_id: int) -> None:
        """Takes a request out of the batch and frees its pages, until it is resumed."""
        if sequence := self.running.get(request_id) or self.waiting.get(request_id):
            self.remove(request_id)
            self.paused[request_id] = sequence

    def resume(self, request_id: int) -> None:
        """Queues a paused request last, so that recomputing its KV cache delays no waiting one."""
        if sequence := self.paused.pop(request_id, None):
            self.waiting[request_id] = sequence

    def remove(self, request_id: int) -> None:
        """Ends a request at any stage. It does nothing if the request has already ended."""
        self.waiting.pop(request_id, None)
        self.awaiting_patches.pop(request_id, None)
        self.paused.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            self.kv_cache.release(sequence)

    def schedule(self) -> StepPlan:
        self._grow_or_preempt()
        self._admit()
        plan = StepPlan()
        running = _with_masks_ready(list(self.running.values()))
        prefills = [each for each in running if not each.is_decoding]
        decodes = [each for each in running if each.is_decoding]
        self._schedule_decodes(plan, decodes, prefills_wait=bool(prefills))
        self._budget.begin_step(plan.chunks, len(prefills))
        self._prefills.schedule(plan, prefills)
        if self.limits.has_draft_head:
            plan.chunks = list(map(self._with_draft_end, plan.chunks))
        return plan

    def schedule_async(self, plan: StepPlan) -> StepPlan | None:
        """Returns the step after `plan`, if it can be scheduled before `plan`'s tokens are read."""
        if not (self.limits.async_scheduling and self.is_decode_only):
            return None
        indices = {chunk.request_id: index for index, chunk in enumerate(plan.chunks)}
        running = self.running.values()
        if not all(each.allows_async and each.request.id in indices for each in running):
            return None
        if any(chunk.num_draft_tokens for chunk in plan.chunks):
            return None
        if self._drafter.would_draft(running, self._max_decode_rows(prefills_wait=False)):
            return None
        continuing = [each for each in running if each.max_lookahead]
        if not (continuing and all(self.kv_cache.grow(each, 1) for each in continuing)):
            return None
        chunks = [each.async_chunk(indices[each.request.id]) for each in continuing]
        if states := self.kv_cache.states:
            chunks = list(map(states.with_slots, continuing, chunks))
        return StepPlan(chunks=chunks)

    def record(self, plan: StepPlan, results: list[list[SampledToken]]) -> list[EngineOutput]:
        """Updates the sequences with a step's sampled tokens, and returns the new tokens."""
        self._budget.end_step()
        self._drafter.end_step(plan)
        outputs = []
        for chunk, sampled in zip(plan.chunks, results, strict=True):
            if not (sequence := self.running.get(chunk.request_id)):
                continue  # the request ended after async scheduling had launched this step
            drafts: list[SampledToken] = []
            if chunk.draft_end:
                count = len(chunk.sampling_rows)
                sampled, drafts = sampled[:count], sampled[count:]
            if chunk.num_draft_tokens:  # a draft's row without a token does not fail the request
                sampled = [sampled[0], *takewhile(lambda each: each.token_id >= 0, sampled[1:])]
            if any(each.token_id < 0 for each in sampled):
                outputs += self._fail_or_retry(sequence)
                continue
            outputs += (new := sequence.update(chunk, sampled))
            self.kv_cache.commit(sequence, chunk)
            if sequence.head_proposer:
                sequence.head_proposer.record([each.token_id for each in drafts], sequence.length)
            if drafted := chunk.num_draft_tokens:
                self.totals.update(drafts=1, draft_tokens=drafted, accepted_tokens=len(new) - 1)
            if new and new[0].is_first:
                queries = sequence.prompt_length * self.limits.prefix_caching
                hits = new[0].cached_tokens
                self.totals.update(prefix_cache_queries=queries, prefix_cache_hits=hits)
            if new and new[-1].finish_reason:
                self.remove(chunk.request_id)
        return outputs

    def _fail_or_retry(self, sequence: Sequence) -> list[EngineOutput]:
        """Handles a sequence for which no token could be sampled, as when its logits are NaN.

        All the sequence's pages and snapshots leave the prefix cache: attention can spread a NaN
        to earlier tokens despite the causal mask, because 0 x NaN is NaN. If the sequence had
        prefix-cache hits, the NaN may come from another request, so it is retried without the
        cache. Otherwise it fails. If its options have banned every token, its pages stay cached.
        """
        if sequence.has_no_allowed_token:
            self.remove(sequence.request.id)
            return [sequence.failure("all_banned")]
        self.kv_cache.uncache(sequence)
        self.remove(sequence.request.id)
        if not (sequence.uses_prefix_cache and sequence.had_prefix_hit):
            return [sequence.failure("no_token")]
        sequence.uses_prefix_cache = False
        self._requeue_first(sequence)
        return []

    def _grow_or_preempt(self) -> None:
        """Gives each running sequence the pages that it needs, preempting the youngest if need be.

        The oldest sequence always fits, because each pool holds `Limits.pages_per_sequence`.
        """
        for request_id, sequence in list(self.running.items()):
            while request_id in self.running and not self.kv_cache.grow(sequence):
                _, youngest = self.running.popitem()
                self.kv_cache.release(youngest)
                self._requeue_first(youngest)
                self.totals["preemptions"] += 1

    def _requeue_first(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence
        self.waiting.move_to_end(sequence.request.id, last=False)

    def _await_patches(self, sequence: Sequence) -> None:
        self.remove(sequence.request.id)
        self.awaiting_patches[sequence.request.id] = sequence

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.limits.max_num_seqs:
            request_id, sequence = next(iter(self.waiting.items()))
            if not self.kv_cache.admit(sequence):
                return
            self.running[request_id] = self.waiting.pop(request_id)

    def _schedule_decodes(
        self, plan: StepPlan, decodes: list[Sequence], prefills_wait: bool
    ) -> None:
        """Adds one token of each sequence, and draft tokens in the rows that are left."""
        max_rows, states = self._max_decode_rows(prefills_wait), self.kv_cache.states
        drafts = self._drafter.begin_step(decodes, max_rows, prefills_wait)
        mask_deadline = time.monotonic() + MASK_WAIT_SECONDS if drafts else 0
        for sequence in decodes[: self.limits.max_num_batched_tokens]:
            num_drafts = 0
            if draft := drafts.get(sequence):
                draft = draft.first(states.pool.num_available()) if states else draft
                if draft.tokens and self.kv_cache.grow(sequence, len(draft.tokens)):
                    num_drafts = sequence.set_draft(draft, mask_deadline)
            chunk = sequence.next_chunk(sequence.length + num_drafts, is_decode=True)
            plan.chunks.append(states.with_slots(sequence, chunk) if states else chunk)

    def _with_draft_end(self, chunk: Chunk) -> Chunk:
        """Lets the draft head propose as many tokens as the next step has rows for.

        It always drafts one, because that row completes its cache. Further ones need pages.
        """
        sequence = self.running[chunk.request_id]
        if chunk.end < sequence.length:
            return chunk
        free_rows = self._max_decode_rows(prefills_wait=False) - len(self.running)
        count = min(self.limits.num_speculative_tokens, free_rows)
        lookahead = min(chunk.num_draft_tokens + count - 1, sequence.max_lookahead - 2)
        if lookahead > chunk.num_draft_tokens and self.kv_cache.grow(sequence, lookahead):
            return chunk._replace(draft_end=sequence.length + lookahead)
        return chunk._replace(draft_end=chunk.end)

    def _max_decode_rows(self, prefills_wait: bool) -> int:
        tokens = self.limits.max_num_batched_tokens
        return min(self.limits.max_decode_rows, tokens // 2 if prefills_wait else tokens)


def _with_masks_ready(running: list[Sequence]) -> list[Sequence]:
    """Waits briefly for grammars' token masks, and leaves out the sequences whose mask is late."""
    masks = {
        each: mask for each in running if each.request.grammar and (mask := each.constraints.mask())
    }
    if not masks:
        return running
    not_slow = [mask for each, mask in masks.items() if not each.constraints.is_slow]
    futures.wait(not_slow, MASK_WAIT_SECONDS)
    if len(masks) == len(running):  # without this wait the engine would spin on empty steps
        futures.wait(masks.values(), MASK_WAIT_SECONDS, futures.FIRST_COMPLETED)
    return [each for each in running if each not in masks or masks[each].done()]
