"""Maps token ids to their bytes, for incremental detokenization."""

import re
from collections.abc import Iterable

from tokenizers import Tokenizer, decoders

from vlm_server.types.errors import StartError

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        if not self._byte_level and SPACE_MARK not in repr(tokenizer.decoder):
            raise StartError("only byte-level and SentencePiece tokenizers are supported")
        self._model, self._decoder = tokenizer.model, tokenizer.decoder
        added = tokenizer.get_added_tokens_decoder()
        self._added = {token_id: token.content.encode() for token_id, token in added.items()}
        self._added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        spaces = (
            ["\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"]
            if self._byte_level
            else [SPACE_MARK, "<0x20>"]
        )
        self.space_ids = tuple(n for n in map(self._model.token_to_id, spaces) if n is not None)
        # Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards.
        unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        self._to_latin1 = dict(enumerate(unprintable, 0x100))

    def bytes_of(self, token_id: int) -> bytes:
        """Returns a token's bytes, which are empty for an id that only pads the vocabulary."""
        if self._byte_level and token_id in self._added:
            return self._added[token_id]
        spelling = self.spelling(token_id)
        if self._byte_level:
            return spelling.translate(self._to_latin1).encode("latin-1")
        if byte := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace(SPACE_MARK, " ").encode()

    def added_id(self, spelling: str) -> int | None:
        return self._added_ids.get(spelling)

    def added_ids(self, spellings: Iterable[str]) -> dict[str, int]:
        """Returns the id of each of the spellings that is an added token."""
        return {text: self._added_ids[text] for text in spellings if text in self._added_ids}

    def spelling(self, token_id: int) -> str:
        if token_id in self._added:
            return self._added[token_id].decode()
        return self._model.id_to_token(token_id) or ""

    def decoded(self, token_ids: Iterable[int]) -> str:
        """Decodes a complete text. Unlike `text_of`, it drops SentencePiece's leading space."""
        if self._byte_level:
            return self.text_of(token_ids)
        return str(self._decoder.decode(list(map(self.spelling, token_ids))))

    def text_of(self, token_ids: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, token_ids)).decode(errors="replace")
