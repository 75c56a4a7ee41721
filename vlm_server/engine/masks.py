"""Compiles grammars, and computes their token masks on threads beside the engine's steps.

A mask can take a hundred times as long as a step. Its sequence is then left out of the steps until
the mask is ready, while the other sequences continue.
"""

import bisect
import contextlib
import json
import os
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

# A grammar's mean time per mask selects one of three threads, so that fast grammars do not queue
# behind slow ones.
THREAD_CUTOFF_SECONDS = (0.002, 0.01)
# This much of a grammar's total time is left out of its mean: the first masks also build the lexer.
GRACE_SECONDS = 0.01
# The nice value of the thread for slow grammars. When it shares a core with a thread that runs the
# model, it gets about a tenth of that core.
SLOW_NICENESS = 10


class Mask(NamedTuple):
    allowed: bytes | None  # one bit per token, lowest first; None once a triggered grammar ends
    failed: bool = False


def tokenizer_definition(tokenizer: Tokenizer, vocab_size: int) -> str:
    """Returns the tokenizer as JSON for llguidance.

    Added tokens with ids beyond the model's vocabulary are removed, since llguidance refuses them.
    """
    if max(tokenizer.get_added_tokens_decoder(), default=0) < vocab_size:
        return tokenizer.to_str()
    definition = json.loads(tokenizer.to_str())
    known = [token for token in definition["added_tokens"] if token["id"] < vocab_size]
    return json.dumps(definition | {"added_tokens": known})


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, vocab_size: int, end_ids: Collection[int]) -> None:
        ends = sorted(token_id for token_id in end_ids if token_id < vocab_size)
        self._definition = tokenizer_json, vocab_size, ends or None
        self._building = threading.Lock()
        self._threads = (
            ThreadPoolExecutor(1, "fast-masks"),
            ThreadPoolExecutor(1, "masks"),
            ThreadPoolExecutor(1, "slow-masks", _lower_priority),
        )

    @cached_property
    def _tokenizer(self) -> LLTokenizer | None:
        """Built for the first grammar, because it is slow and large, and many servers get none."""
        try:
            return LLTokenizer(*self._definition)
        except ValueError:  # llguidance refuses it; requests without a grammar still work
            return None

    def compile(self, grammar: str) -> "GrammarMatcher | None":
        """Compiles a grammar with the GIL released. Returns None for an unsupported tokenizer."""
        with self._building:
            tokenizer = self._tokenizer
        if tokenizer is None:
            return None
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        return GrammarMatcher(matcher, tokenizer, self._threads)


class GrammarMatcher:
    """One sequence's position in a grammar. Only one of its masks is computed at a time."""

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, threads: Sequence[ThreadPoolExecutor]
    ) -> None:
        self.matcher, self.tokenizer = matcher, tokenizer
        self._threads = threads
        self._seconds, self._masks = 0.0, 0
        self._copy_seconds, self._copies = 0.0, 0

    @property
    def is_slow(self) -> bool:
        return self._thread_index == len(THREAD_CUTOFF_SECONDS)

    @property
    def _thread_index(self) -> int:
        return bisect.bisect(
            THREAD_CUTOFF_SECONDS, (self._seconds - GRACE_SECONDS) / max(1, self._masks)
        )

    def mask_after(self, token_ids: list[int], restarts: bool) -> Future[Mask]:
        """Consumes the tokens and computes the next mask, on a mask thread.

        With `restarts`, a complete match resets the grammar and gives a mask that allows
        everything.
        """
        return self._threads[self._thread_index].submit(self._advance, token_ids, restarts)

    def draft_masks(
        self, unread: list[int], drafts: list[int], allowed: bytes, restarts: bool, deadline: float
    ) -> list[Future[Mask]]:
        """Returns the mask after each draft token, for as many as get one by `deadline`.

        The drafts follow `unread`, after which the mask is `allowed`. The work is done on a copy of
        the matcher, so a wrong draft or a late mask leaves no trace. Only a fast grammar gets any.
        """
        if self._thread_index or not _allows(allowed, drafts[0]) or time.monotonic() >= deadline:
            return []
        # The copy holds up every sequence's step, and a large lexer makes it slow.
        if self._copy_seconds - GRACE_SECONDS > self._copies * THREAD_CUTOFF_SECONDS[0]:
            return []
        copy_began = time.thread_time()
        matcher, masks = self.matcher.deep_copy(), list[Future[Mask]]()
        self._copy_seconds += time.thread_time() - copy_began
        self._copies += 1

        def walk() -> None:
            mask = allowed
            matcher.consume_tokens(unread)
            for token_id in drafts:
                if not _allows(mask, token_id) or time.monotonic() >= deadline:
                    return
                began = time.thread_time()
                matcher.consume_tokens([token_id])
                if restarts and matcher.is_accepting():
                    return
                mask = matcher.compute_bitmask()
                self._count_mask(began)
                if matcher.is_error():
                    return
                (done := Future[Mask]()).set_result(Mask(mask))
                masks.append(done)

        wait([self._threads[0].submit(walk)], deadline - time.monotonic())
        return masks[:]

    def _advance(self, token_ids: list[int], restarts: bool) -> Mask:
        began, matcher = time.thread_time(), self.matcher
        if token_ids:
            matcher.consume_tokens(token_ids)
        if restarts and matcher.is_accepting():
            matcher.reset()
            return Mask(None)
        allowed = matcher.compute_bitmask()
        self._count_mask(began)
        return Mask(allowed, matcher.is_error())

    def _count_mask(self, began: float) -> None:
        self._seconds += time.thread_time() - began
        self._masks += 1


def _allows(bitmask: bytes, token_id: int) -> bool:
    return token_id // 8 < len(bitmask) and bool(bitmask[token_id // 8] >> token_id % 8 & 1)


def _lower_priority() -> None:
    with contextlib.suppress(PermissionError):  # the process already has a lower priority
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), SLOW_NICENESS)
