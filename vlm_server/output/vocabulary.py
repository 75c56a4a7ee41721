"""The bytes that each token stands for."""

from tokenizers import Tokenizer, decoders

from vlm_server.types.errors import StartError


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer.decoder, decoders.ByteLevel):
            raise StartError("only byte-level tokenizers are supported")
        self._model = tokenizer.model
        added = tokenizer.get_added_tokens_decoder()
        self._added = {token_id: token.content.encode() for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        # Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards.
        unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        self._to_latin1 = dict(enumerate(unprintable, 0x100))

    def bytes_of(self, token_id: int) -> bytes:
        """A head can have more rows than the tokenizer has tokens. Those stand for nothing."""
        if token_id in self._added:
            return self._added[token_id]
        spelling: str = self._model.id_to_token(token_id) or ""
        return spelling.translate(self._to_latin1).encode("latin-1")
