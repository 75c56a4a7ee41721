"""Which tokens a request may draw next: its thought's budget, and its grammar after the thought."""

from concurrent.futures import Future

from vlm_server.engine.masks import GrammarMatcher, Mask
from vlm_server.types.request import ReasoningSpec

THINK_CLOSE = b"</think>"


class Constraints:
    """With a `trigger`, text is free, and the grammar holds only after each use of that tag."""

    def __init__(
        self,
        reasoning: ReasoningSpec | None,
        grammar: GrammarMatcher | None,
        trigger: bytes | None = None,
    ) -> None:
        self._reasoning, self._grammar, self._trigger = reasoning, grammar, trigger
        self._tail = b""  # of the text in which a tag is looked for
        self._thinking = bool(reasoning and reasoning.is_open)
        self._thought_tokens = 0
        # A token that may come next although the grammar does not have it.
        self._optional = reasoning.open_id if reasoning and not reasoning.is_open else None
        # The tokens that the grammar has yet to read, or None while it waits for its trigger.
        self._unread: list[int] | None = None if trigger else []
        self._mask: Future[Mask] | None = None

    @property
    def failed(self) -> bool:
        return self._mask is not None and self._mask.done() and self._mask.result().failed

    @property
    def is_slow(self) -> bool:
        return self._grammar is not None and self._grammar.is_slow

    @property
    def must_not_stop(self) -> bool:
        """An end in mid-thought would escape the grammar."""
        return self._thinking and self._grammar is not None and not self._trigger

    def forced_token(self) -> int | None:
        if self._reasoning and self._thinking and self._thought_tokens == self._reasoning.budget:
            return self._reasoning.close_id
        return None

    def mask(self) -> Future[Mask] | None:
        """Starts to compute the next token's mask, if it needs one and that has not begun."""
        if self._grammar is None or self._thinking or self._unread is None:
            return None
        if self._mask is None:
            self._mask = self._grammar.mask_after(self._unread, restarts=bool(self._trigger))
        return self._mask

    def token_bitmask(self) -> bytes | None:
        """A bit for each token, lowest first. None allows all. It waits for the mask."""
        if (mask := self.mask()) is None or (allowed := mask.result().allowed) is None:
            return None
        bits = bytearray(allowed)
        if self._optional is not None:
            bits[self._optional // 8] |= 1 << self._optional % 8
        return bytes(bits)

    def accept(self, token_id: int) -> bool:
        """Says whether the token is part of a sentence of the grammar."""
        optional, self._optional = self._optional, None
        if self._reasoning and self._thinking:
            self._thought_tokens += 1
            closes = token_id == self._reasoning.close_id
            if closes or self._text_after(THINK_CLOSE, token_id) is not None:
                self._thinking, self._optional, self._tail = False, self._reasoning.gap_id, b""
        elif self._reasoning and token_id == optional:
            self._thinking = token_id == self._reasoning.open_id
        elif (mask := self.mask()) and mask.result().allowed is not None:
            self._unread, self._mask = [token_id], None
            return True
        elif self._grammar and self._trigger:
            rest, self._mask = self._text_after(self._trigger, token_id), None
            self._unread = None if rest is None else self._grammar.tokenizer.tokenize_bytes(rest)
        return False

    def _text_after(self, tag: bytes, token_id: int) -> bytes | None:
        """If the token completes the tag, gives the rest of it.

        The output parser reads text, so a tag that is spelled in ordinary tokens counts too.
        """
        if self._grammar is None:
            return None
        text = self._tail + self._grammar.tokenizer.decode_bytes([token_id])
        _, found, rest = text.partition(tag)
        self._tail = b"" if found else text[-len(tag) :]
        return rest if found else None
