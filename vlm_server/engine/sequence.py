"""A request's state: so many tokens, so many of them computed."""

import hashlib
import random

import numpy as np
from numpy.typing import NDArray

from vlm_server.text_decoder.positions import text_positions
from vlm_server.types.request import FinishReason, Request, Span
from vlm_server.types.step import Chunk, Draw


class Sequence:
    def __init__(self, request: Request) -> None:
        prompt, seed = request.prompt, request.sampling.seed
        self.request = request
        self.prompt_length = self.length = len(prompt.token_ids)
        self.computed = 0
        self.cached_tokens = 0  # of the prompt, found in the prefix cache
        self.pages: list[int] = []
        self._tokens = np.pad(prompt.token_ids, (0, request.max_tokens))
        answer = text_positions(int(prompt.positions.max()) + 1, request.max_tokens)
        self._positions: NDArray[np.int32] = np.concatenate([prompt.positions, answer])
        self._page_keys: list[bytes] = []
        self._dice = random.Random(None if seed is None else seed % 2**64)

    @property
    def pending(self) -> int:
        return self.length - self.computed

    def spans_within(self, start: int, end: int) -> list[Span]:
        if start >= self.prompt_length:
            return []
        return [
            span for span in self.request.prompt.spans if span.offset < end and span.end > start
        ]

    def next_chunk(self, end: int) -> Chunk:
        start, draw = self.computed, None
        if end == self.length:
            noise = self._dice.random()
            draw = Draw(self.request.sampling, noise, self._tokens[:end], self.prompt_length)
        tokens, positions = self._tokens[start:end], self._positions[start:end]
        spans = self.spans_within(start, end)
        return Chunk(self.request.id, start, tokens, positions, self.pages, spans, draw)

    def append(self, token_id: int) -> FinishReason | None:
        self._tokens[self.length] = token_id
        self.length += 1
        if token_id in self.request.stop_token_ids:
            return "stop"
        return "length" if self.length == len(self._tokens) else None

    def page_key(self, index: int, page_size: int) -> bytes:
        """Names a full page by all that its keys and values depend on."""
        keys = self._page_keys
        while len(keys) <= index:
            start = len(keys) * page_size
            key = hashlib.sha256(keys[-1] if keys else self.request.prompt.salt)
            key.update(self._tokens[start : start + page_size].tobytes())
            # Placeholder tokens are the same for every image.
            for span in self.spans_within(start, start + page_size):
                key.update(span.digest + span.offset.to_bytes(4))
            keys.append(key.digest())
        return keys[index]
