"""Compiles grammars, and computes their token masks beside the engine's steps.

A mask can take a hundred times as long as a step. Its sequence then sits steps out, and the others
go on.
"""

import bisect
import contextlib
import json
import os
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

# A grammar's masks go to one of three threads by their mean time, so none waits behind slower ones.
LANE_SECONDS = (0.002, 0.01)
GRACE_SECONDS = 0.01  # is not counted, since the first masks also build the lexer
SLOW_NICENESS = 10  # a tenth of a core that the kernels' threads want too


class Mask(NamedTuple):
    allowed: bytes | None  # a bit for each token, lowest first; None once the text is free again
    failed: bool = False


def tokenizer_definition(tokenizer: Tokenizer, vocab_size: int) -> str:
    """The tokenizer as JSON, without tokens that the model lacks, which llguidance refuses."""
    if max(tokenizer.get_added_tokens_decoder(), default=0) < vocab_size:
        return tokenizer.to_str()
    definition = json.loads(tokenizer.to_str())
    known = [token for token in definition["added_tokens"] if token["id"] < vocab_size]
    return json.dumps(definition | {"added_tokens": known})


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, vocab_size: int, end_ids: Collection[int]) -> None:
        ends = sorted(token_id for token_id in end_ids if token_id < vocab_size)
        try:
            self._tokenizer: LLTokenizer | None = LLTokenizer(
                tokenizer_json, vocab_size, ends or None
            )
        except ValueError:  # such a model still serves every request without a grammar
            self._tokenizer = None
        self._threads = (
            ThreadPoolExecutor(1, "quick-masks"),
            ThreadPoolExecutor(1, "masks"),
            ThreadPoolExecutor(1, "slow-masks", _lower_priority),
        )

    def compile(self, grammar: str) -> "GrammarMatcher | None":
        """It lets go of the GIL meanwhile."""
        if self._tokenizer is None:
            return None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        return GrammarMatcher(matcher, self._tokenizer, self._threads)


class GrammarMatcher:
    """One sequence's place in a grammar. At most one of its masks is under way at a time."""

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, threads: Sequence[ThreadPoolExecutor]
    ) -> None:
        self.matcher, self.tokenizer = matcher, tokenizer
        self._threads = threads
        self._seconds, self._masks = 0.0, 0

    @property
    def is_slow(self) -> bool:
        return self._lane == len(LANE_SECONDS)

    @property
    def _lane(self) -> int:
        return bisect.bisect(LANE_SECONDS, (self._seconds - GRACE_SECONDS) / max(1, self._masks))

    def mask_after(self, token_ids: list[int], restarts: bool) -> Future[Mask]:
        """With `restarts`, the end of a sentence frees the text and winds the grammar back."""
        return self._threads[self._lane].submit(self._advance, token_ids, restarts)

    def _advance(self, token_ids: list[int], restarts: bool) -> Mask:
        began, matcher = time.thread_time(), self.matcher
        if token_ids:
            matcher.consume_tokens(token_ids)
        if restarts and matcher.is_accepting():
            matcher.reset()
            return Mask(None)
        allowed = matcher.compute_bitmask()
        self._seconds += time.thread_time() - began
        self._masks += 1
        return Mask(allowed, matcher.is_error())


def _lower_priority() -> None:
    with contextlib.suppress(PermissionError):  # the process is nicer than that already
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), SLOW_NICENESS)
