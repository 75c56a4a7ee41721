"""Adds the tokens that a checkpoint lists outside tokenizer.json, as transformers does."""

import logging
from typing import Any

from tokenizers import AddedToken, Tokenizer

from vlm_server.families.checkpoint import Checkpoint

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

log = logging.getLogger(__name__)


def add_listed_tokens(tokenizer: Tokenizer, checkpoint: Checkpoint) -> None:
    """Adds the tokens in transformers' order, which matters as each takes the next free id."""
    named, unnamed = checkpoint.special_tokens()
    specials = [_token(entry, special=True) for entry in (*named.values(), *unnamed)]
    present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    numbered = _numbered(checkpoint, {token.content for token in specials}, set(present))
    changed = [token for _, token in numbered if repr(token) != repr(present.get(token.content))]
    known = present.keys() | {token.content for token in changed}
    changed += [token for token in specials if token.content not in known]
    if not changed:
        return
    always_special = {_token(entry).content for entry in named.values()}
    for token in changed:
        token.special = token.special or token.content in always_special
    tokenizer.add_tokens(changed)
    if moved := [(t.content, n) for n, t in numbered if tokenizer.token_to_id(t.content) != n]:
        content, listed = moved[0]
        log.warning(
            "%d added tokens do not get their listed ids, as in transformers: %r is %s, not %d",
            *(len(moved), content, tokenizer.token_to_id(content), listed),
        )


def _numbered(
    checkpoint: Checkpoint, special: set[str], present: set[str]
) -> list[tuple[int, AddedToken]]:
    """Lists tokens with their ids, from `added_tokens_decoder` or else from added_tokens.json."""
    listed = checkpoint.json("tokenizer_config.json", optional=True).get("added_tokens_decoder")
    if listed is None:
        older = checkpoint.json("added_tokens.json", optional=True)
        listed = {
            token_id: {"content": content, "special": content in special}
            for content, token_id in older.items()
            if content not in present
        }
    return [(int(token_id), _token(listed[token_id])) for token_id in sorted(listed, key=int)]


def _token(entry: str | dict[str, Any], **flags: bool) -> AddedToken:
    fields: dict[str, Any] = {"content": entry} if isinstance(entry, str) else entry
    given = {flag: fields[flag] for flag in FLAGS if flag in fields}
    return AddedToken(fields["content"], **given | flags)
