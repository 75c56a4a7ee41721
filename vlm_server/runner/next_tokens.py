"""The buffers that give a draft head the token after each row of a decoder graph."""

import numpy as np
import torch

from vlm_server.kernels.shard import TensorSlice
from vlm_server.text_decoder.batch import NextTokens
from vlm_server.text_decoder.positions import MROPE_AXES
from vlm_server.types.step import Chunk


class NextTokenBuffers:
    """The host arrays of `NextTokens`. Without M-RoPE, a token's position is its index."""

    def __init__(self, num_rows: int, vocab: TensorSlice, has_mrope: bool) -> None:
        self._vocab, self._has_mrope = vocab, has_mrope
        self._ids = np.zeros((num_rows, 1), np.int32)
        self._mask = np.zeros((num_rows, 1), np.float32)
        self._positions = np.zeros((num_rows, MROPE_AXES), np.int32)
        self.tensors = NextTokens(*map(torch.from_numpy, (self._ids, self._mask, self._positions)))

    def write(self, chunks: list[Chunk]) -> None:
        """Writes 0 for a token that is not sampled yet. The draft graph recomputes that row."""
        row = 0
        for chunk in chunks:
            end = row + len(chunk.token_ids)
            self._ids[row : end - 1, 0] = chunk.token_ids[1:]
            self._ids[end - 1] = chunk.next_token or 0
            self._positions[row:end] = (
                chunk.positions if self._has_mrope else np.arange(chunk.start, chunk.end)[:, None]
            )
            row = end
        ids = self._ids[:row]
        ids -= self._vocab.start
        self._mask[:row] = is_local = (ids >= 0) & (ids < self._vocab.length)
        ids *= is_local
