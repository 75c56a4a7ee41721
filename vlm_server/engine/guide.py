"""Which tokens a request may draw next: its thought's budget, and its grammar after the thought."""

from collections.abc import Collection
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from vlm_server.types.request import Thought

THINK_CLOSE = b"</think>"


class Grammar(NamedTuple):
    matcher: LLMatcher
    tokenizer: LLTokenizer


class Grammars:
    def __init__(self, tokenizer_json: str, vocab_size: int, end_ids: Collection[int]) -> None:
        ends = sorted(token_id for token_id in end_ids if token_id < vocab_size)
        try:
            self._tokenizer: LLTokenizer | None = LLTokenizer(
                tokenizer_json, vocab_size, ends or None
            )
        except ValueError:  # such a model still serves every request without a grammar
            self._tokenizer = None

    def compile(self, grammar: str) -> Grammar | None:
        """It lets go of the GIL meanwhile."""
        if self._tokenizer is None:
            return None
        return Grammar(LLMatcher(self._tokenizer, grammar, log_level=0), self._tokenizer)


class Guide:
    def __init__(self, thought: Thought | None, grammar: Grammar | None) -> None:
        self._thought = thought
        self._matcher = grammar.matcher if grammar else None
        self._tokenizer = grammar.tokenizer if grammar else None
        self._tail = b""  # of the thought
        self._thinking = bool(thought and thought.is_open)
        self._thought_tokens = 0
        # A token that may come next although the grammar does not have it.
        self._optional = thought.open_id if thought and not thought.is_open else None

    @property
    def failed(self) -> bool:
        return self._matcher is not None and self._matcher.is_error()

    @property
    def owes_an_answer(self) -> bool:
        """An end in mid-thought would escape the grammar."""
        return self._thinking and self._matcher is not None

    def forced_token(self) -> int | None:
        if self._thought and self._thinking and self._thought_tokens == self._thought.budget:
            return self._thought.close_id
        return None

    def allowed(self) -> bytes | None:
        """A bit for each token, lowest first. None allows all."""
        if self._matcher is None or self._thinking:
            return None
        bits = bytearray(self._matcher.compute_bitmask())
        if self._optional is not None:
            bits[self._optional // 8] |= 1 << self._optional % 8
        return bytes(bits)

    def accept(self, token_id: int) -> None:
        optional, self._optional = self._optional, None
        if self._thought and self._thinking:
            self._thought_tokens += 1
            if token_id == self._thought.close_id or self._spells_the_close(token_id):
                self._thinking, self._optional = False, self._thought.gap_id
        elif self._thought and token_id == optional:
            self._thinking = token_id == self._thought.open_id
        elif self._matcher:
            self._matcher.consume_token(token_id)

    def _spells_the_close(self, token_id: int) -> bool:
        """Whoever reads the answer takes the tag in ordinary tokens for the tag."""
        if self._tokenizer:
            self._tail = self._tail[-len(THINK_CLOSE) :] + self._tokenizer.decode_bytes([token_id])
        return THINK_CLOSE in self._tail
