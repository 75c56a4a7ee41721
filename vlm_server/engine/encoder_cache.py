"""Which views' features the runner holds."""

from collections import OrderedDict

from vlm_server.types.request import Span


class EncoderCache:
    """Features in use may exceed the capacity, so a prompt never waits for room here."""

    def __init__(self, capacity_tokens: int) -> None:
        self._room = capacity_tokens
        self._tokens: OrderedDict[bytes, int] = OrderedDict()  # the longest unused first

    def __contains__(self, span: Span) -> bool:
        return span.digest in self._tokens

    def use(self, span: Span) -> None:
        if span not in self:
            self._tokens[span.digest] = span.grid.tokens
            self._room -= span.grid.tokens
        self._tokens.move_to_end(span.digest)

    def trim(self, in_use: set[bytes]) -> list[bytes]:
        """Forgets entries until the rest fit, and gives their digests."""
        evicted = []
        for digest, tokens in self._tokens.items():
            if self._room >= 0:
                break
            if digest not in in_use:
                evicted.append(digest)
                self._room += tokens
        for digest in evicted:
            del self._tokens[digest]
        return evicted
