"""Constrained decoding for one sequence: its reasoning budget, and its grammar."""

import copy
from concurrent.futures import Future

from vlm_server.engine.masks import GrammarMatcher, Mask
from vlm_server.types.request import ReasoningSpec


class Constraints:
    """Tracks which tokens a sequence may sample next.

    The grammar applies once the reasoning has ended. With a `trigger`, it applies only from each
    occurrence of that tag until the grammar is fully matched; all other output is unconstrained.
    """

    def __init__(
        self,
        reasoning: ReasoningSpec | None,
        grammar: GrammarMatcher | None,
        trigger: bytes | None = None,
    ) -> None:
        self._reasoning, self._grammar, self._trigger = reasoning, grammar, trigger
        self._tail = b""  # the last bytes generated, to find a tag that spans several tokens
        self._recent_ids: tuple[int, ...] = ()  # the last token ids, if no grammar decodes them
        self._in_reasoning = bool(reasoning and reasoning.is_open)
        self._reasoning_tokens = 0
        # A token that is allowed next although the grammar lacks it: the tag that opens the
        # reasoning, or the white space after the closing tag.
        self._extra_allowed_id = reasoning.open_id if reasoning and not reasoning.is_open else None
        # The tokens that the matcher has not consumed yet, or None while waiting for the trigger.
        self._unread: list[int] | None = None if trigger else []
        self._mask: Future[Mask] | None = None
        self._draft_masks: list[tuple[int, Future[Mask]]] = []  # each token, and the mask after it

    @property
    def failed(self) -> bool:
        return self._mask is not None and self._mask.done() and self._mask.result().failed

    @property
    def is_slow(self) -> bool:
        return self._grammar is not None and self._grammar.is_slow

    @property
    def must_not_stop(self) -> bool:
        """Whether stop tokens are banned, because the output must still match the grammar."""
        return self._in_reasoning and self._grammar is not None and not self._trigger

    @property
    def _applies_grammar(self) -> bool:
        return not (self._grammar is None or self._in_reasoning or self._unread is None)

    def forced_token(self) -> int | None:
        """Returns the token that closes the reasoning, once its budget is used up."""
        if (
            self._reasoning
            and self._in_reasoning
            and self._reasoning_tokens == self._reasoning.budget
        ):
            return self._reasoning.close_id
        return None

    def mask(self) -> Future[Mask] | None:
        """Returns a future of the next token's mask, or None if the grammar does not apply now.

        The first call for each token starts computing the mask.
        """
        if self._grammar is None or self._in_reasoning or self._unread is None:
            return None
        if self._mask is None:
            self._mask = self._grammar.mask_after(self._unread, restarts=bool(self._trigger))
            self._unread = []
        return self._mask

    def token_bitmask(self) -> bytes | None:
        """Waits for the mask and returns one bit per token, lowest first. None allows all."""
        if (mask := self.mask()) is None or (allowed := mask.result().allowed) is None:
            return None
        bits = bytearray(allowed)
        if self._extra_allowed_id is not None:
            bits[self._extra_allowed_id // 8] |= 1 << self._extra_allowed_id % 8
        return bytes(bits)

    def after_drafts(self, drafts: list[int], deadline: float) -> list["Constraints"]:
        """Returns what the constraints would be after each draft token.

        The list ends before a token that the constraints refuse, that starts or ends the grammar,
        or whose mask is not ready by the monotonic time `deadline`.
        """
        if self._grammar and (mask := self.mask()) and (allowed := mask.result().allowed):
            if mask.result().failed or self._extra_allowed_id is not None:
                return []
            unread, restarts = self._unread or [], bool(self._trigger)
            masks = self._grammar.draft_masks(unread, drafts, allowed, restarts, deadline)
            self._draft_masks = list(zip(drafts, masks, strict=False))
            drafts = drafts[: len(masks)]
        states = [self]
        for token_id in drafts:
            if states[-1].forced_token() not in (None, token_id):
                break
            (state := copy.copy(states[-1])).accept(token_id)
            if state._applies_grammar and state._mask is None:
                break
            states.append(state)
        return states[1:]

    def accept(self, token_id: int) -> bool:
        """Records a sampled token, and returns whether the grammar constrained it."""
        extra_allowed_id, self._extra_allowed_id = self._extra_allowed_id, None
        if self._reasoning and self._in_reasoning:
            self._accept_in_reasoning(self._reasoning, token_id)
        elif self._reasoning and token_id == extra_allowed_id:
            self._in_reasoning = token_id == self._reasoning.open_id
        elif (mask := self.mask()) and mask.result().allowed is not None:
            self._unread, self._mask = [*(self._unread or ()), token_id], None
            drafted, self._draft_masks = self._draft_masks, []
            if drafted and drafted[0][0] == token_id:
                self._mask, self._draft_masks = drafted[0][1], drafted[1:]
            return True
        elif self._grammar and self._trigger:
            _, found, rest = self._recent_text(token_id, self._trigger).partition(self._trigger)
            self._unread, self._mask = None, None
            if found:
                self._unread, self._tail = self._grammar.tokenizer.tokenize_bytes(rest), b""
        return False

    def _accept_in_reasoning(self, reasoning: ReasoningSpec, token_id: int) -> None:
        self._reasoning_tokens += 1
        text = self._recent_text(token_id, reasoning.close_tag + reasoning.call_start)
        if token_id == reasoning.close_id or reasoning.close_tag in text:
            self._in_reasoning, self._extra_allowed_id, self._tail = False, reasoning.gap_id, b""
        elif not (start_ids := reasoning.call_start_ids):
            return
        elif self._grammar is None:  # the reasoning budget must not cut the tool call short
            self._recent_ids = (*self._recent_ids, token_id)[-len(start_ids) :]
            self._in_reasoning = self._recent_ids != start_ids
        elif reasoning.call_start in text:
            # The grammar catches up with the part of the call that has been written.
            tokenize = self._grammar.tokenizer.tokenize_bytes
            rest = text.partition(reasoning.call_start)[2]
            if self._trigger:
                self._unread = tokenize(reasoning.call_start.removeprefix(self._trigger) + rest)
            else:
                self._unread = [*start_ids, *tokenize(rest)]
            self._in_reasoning, self._tail, self._mask = False, b"", None

    def _recent_text(self, token_id: int, tags: bytes) -> bytes:
        """Returns the token's bytes, after enough of the earlier ones to hold any of `tags`.

        The output parser reads text, so a tag that is spelled in ordinary tokens counts too.
        """
        if self._grammar is None:
            return b""
        text = self._tail + self._grammar.tokenizer.decode_bytes([token_id])
        self._tail = text[-len(tags) :]
        return text
