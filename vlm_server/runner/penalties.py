"""Turns penalties, logit biases and token masks into the sampler's `bias` and `seen`, on a CPU."""

from collections.abc import Iterable

import numpy as np
import torch

from vlm_server.kernels.memory import lazy_zeros
from vlm_server.runner.head_buffers import HeadBuffers
from vlm_server.types.step import SamplingRow

MASKS_BY_BYTE = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class HostPenalties:
    """Writes `bias` and `seen` in place, for a back end that reads the host's memory."""

    def __init__(self, buffers: HeadBuffers, vocab: int) -> None:
        self._buffers, self._vocab = buffers, vocab
        self.bias = lazy_zeros(len(buffers.controls), vocab, dtype=torch.float32)
        self.seen = lazy_zeros(len(buffers.controls), vocab, dtype=torch.uint8)
        self._bias, self._seen = self.bias.numpy(), self.seen.numpy()

    def write(self, rows: dict[int, SamplingRow]) -> None:
        """Sets `bias` and `seen` for these rows of the head."""
        for index, row in rows.items():
            bias, seen, params = self._bias[index], self._seen[index], row.sampling
            bias[:] = seen[:] = 0
            if row.token_bitmask is not None:
                bits = np.frombuffer(row.token_bitmask, np.uint8)
                bias[:] = MASKS_BY_BYTE.take(bits, 0).ravel()[: self._vocab]
            if row.history and params.has_penalties:
                _, tokens, prompt_length, source = row.history
                if source is not None:
                    tokens = np.append(tokens[:-1], int(self._buffers.sampled_ids[source, 0]))
                seen[tokens] = 1
                ids, counts = np.unique(tokens[prompt_length:], return_counts=True)
                bias[ids] -= params.presence_penalty + params.frequency_penalty * counts
            if params.logit_bias:
                bias[list(params.logit_bias)] += list(params.logit_bias.values())
            bias[in_vocabulary(row.banned_token_ids, self._vocab)] = -np.inf


def in_vocabulary(token_ids: Iterable[int], vocab: int) -> list[int]:
    return [token_id for token_id in token_ids if 0 <= token_id < vocab]
