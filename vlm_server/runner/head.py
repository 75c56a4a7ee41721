"""Turns hidden states into tokens with the head's graphs."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.backend import Controls, Sampling
from vlm_server.kernels.graph import Bound
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.runner.tally import Tally
from vlm_server.settings.buckets import Buckets, fit
from vlm_server.text_decoder.decoder import Decoder
from vlm_server.types.request import Sampled
from vlm_server.types.step import Draw

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
PENALTY_RANGE = (1e-10, 1e10)  # likewise
MASKS_BY_BYTE = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class HeadGraphs:
    def __init__(self, decoder: Decoder, buckets: Buckets, tally: Tally) -> None:
        self._tally = tally
        self._sizes = buckets.decode
        most, self._vocab = buckets.decode[-1], decoder.config.vocab_size
        hidden = torch.zeros(most, decoder.head.inputs, dtype=decoder.ops.activation_dtype)
        # Between steps `bias` and `seen` are all zero, so a row without penalties costs nothing.
        sampling = Sampling(
            controls=torch.tensor([Controls()] * most, dtype=torch.float32),
            bias=lazy_zeros(most, self._vocab, dtype=torch.float32),
            seen=lazy_zeros(most, self._vocab, dtype=torch.uint8),
        )
        self._controls, self._bias, self._seen = (tensor.numpy() for tensor in sampling)
        self._graphs: dict[int, tuple[Tensor, Bound]] = {}
        for size in self._sizes:
            inputs = hidden[:size], Sampling(*(tensor[:size] for tensor in sampling))
            graph = decoder.ops.compile(decoder.next_tokens, *inputs)
            self._graphs[size] = inputs[0], graph.bound(*inputs)

    def sample(self, hidden: Tensor, draws: list[Draw]) -> Iterator[Sampled]:
        most = self._sizes[-1]
        for first in range(0, len(draws), most):
            rows = slice(first, first + most)
            yield from self._run(hidden[rows] if len(draws) > most else hidden, draws[rows])

    def _run(self, hidden: Tensor, draws: list[Draw]) -> list[Sampled]:
        count, size = len(draws), fit(self._sizes, len(draws))
        self._tally.count("head", size, count)
        room, graph = self._graphs[size]
        (room if count == size else room[:count]).copy_(hidden)
        controls = [self._prepare(row, draw) for row, draw in enumerate(draws)]
        self._controls[:count] = controls
        ids, logprobs = graph((count, size))

        results = []
        for row, (control, row_ids, row_logprobs) in enumerate(
            zip(controls, ids.tolist(), logprobs.tolist(), strict=False)
        ):
            if control.has_penalties:
                self._bias[row] = self._seen[row] = 0
            wanted = int(control.wanted_logprobs)
            pairs = zip(row_ids[:wanted], row_logprobs[:wanted], strict=True)
            results.append(Sampled(row_ids[0], tuple(pairs)))
        return results

    def _prepare(self, row: int, draw: Draw) -> Controls:
        """Writes the row's penalties, and gives its controls."""
        params = draw.sampling
        wanted = 0 if draw.logprobs is None else 1 + draw.logprobs
        if draw.forced_token is not None:
            return Controls(wanted_logprobs=wanted, forced_token=draw.forced_token)
        bias, barred = self._bias[row], [n for n in draw.barred_ids if 0 <= n < self._vocab]
        if draw.allowed is not None:
            bits = np.frombuffer(draw.allowed, np.uint8)
            bias[:] = MASKS_BY_BYTE.take(bits, 0).ravel()[: self._vocab]
        if draw.history is not None:
            self._seen[row, draw.history] = 1
            ids, times = np.unique(draw.history[draw.prompt_length :], return_counts=True)
            bias[ids] -= params.presence_penalty + params.frequency_penalty * times
        if params.logit_bias:
            bias[list(params.logit_bias)] += list(params.logit_bias.values())
        if barred:
            bias[barred] = -np.inf
        greedy = params.temperature < GREEDY_BELOW or params.top_k == 1
        return Controls(
            temperature=0 if greedy else params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._vocab else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            noise=draw.noise,
            repetition_penalty=min(
                max(params.repetition_penalty, PENALTY_RANGE[0]), PENALTY_RANGE[1]
            ),
            has_penalties=bool(params.has_penalties or params.logit_bias or barred or draw.allowed),
            wanted_logprobs=wanted,
        )
