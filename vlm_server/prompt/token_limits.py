"""Turns `allowed_token_ids` and `bad_words` into the form that the engine applies."""

from collections.abc import Iterable, Iterator

import numpy as np

from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.types.errors import RequestError
from vlm_server.types.request import TokenLimits
from vlm_server.types.sampling import SamplingParams


def token_limits(sampling: SamplingParams, tokenizer: GuardedTokenizer, vocab: int) -> TokenLimits:
    bitmask, bad_words = None, tuple(_spellings(sampling.bad_words or (), tokenizer))
    if (ids := sampling.allowed_token_ids) is not None:
        if not 0 <= min(ids) <= max(ids) < vocab:
            raise RequestError(f"token ids must be from 0 to {vocab - 1}", "allowed_token_ids")
        if {word[0] for word in bad_words if len(word) == 1}.issuperset(ids):
            raise RequestError("bans every token in allowed_token_ids", "bad_words")
        allowed = np.zeros(vocab, np.uint8)
        allowed[list(ids)] = 1
        bitmask = np.packbits(allowed, bitorder="little").tobytes()
    return TokenLimits(bitmask, bad_words)


def _spellings(words: Iterable[str], tokenizer: GuardedTokenizer) -> Iterator[tuple[int, ...]]:
    """Yields each word's tokens, and those after a space if that only changes the first token.

    This is vLLM's rule. A word may be a special token, since banning one injects nothing.
    """
    for word in words:
        text = tokenizer.trust(word.lstrip())
        bare, spaced = (tuple(tokenizer.encode(gap + text, "bad_words")) for gap in ("", " "))
        if not bare:
            raise RequestError("each needs more than white space", "bad_words")
        yield bare
        if len(spaced) == len(bare) and spaced[0] != bare[0]:
            yield spaced
