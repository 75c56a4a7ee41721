"""Turns hidden states into tokens with the head's graphs."""

import struct
from collections.abc import Callable, Iterable

import numpy as np
import torch

from vlm_server.kernels.backend import SamplingControls, SamplingTensors
from vlm_server.kernels.graph import BoundGraph
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.runner.text import HiddenRows
from vlm_server.settings.buckets import Buckets, smallest_bucket
from vlm_server.text_decoder.decoder import Decoder
from vlm_server.types.request import SampledToken
from vlm_server.types.step import SamplingRow

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
PENALTY_RANGE = (1e-10, 1e10)  # likewise
CONTROLS_ROW = struct.Struct(f"{len(SamplingControls._fields)}f")
MASKS_BY_BYTE = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


Draws = Callable[[], list[SampledToken]]  # waits for the device


class HeadGraphs:
    def __init__(self, decoder: Decoder, buckets: Buckets, graph_stats: GraphStats) -> None:
        self._ops = ops = decoder.ops
        self._graph_stats, self._sizes = graph_stats, buckets.decode
        most, self._vocab = buckets.decode[-1], decoder.config.vocab_size
        self._hidden = ops.zeros(most, decoder.head.inputs, dtype=ops.activation_dtype)
        # A row without penalties leaves `bias` and `seen` all zero, and so costs nothing.
        self._host = SamplingTensors(
            controls=torch.tensor([SamplingControls()] * most, dtype=torch.float32),
            bias=lazy_zeros(most, self._vocab, dtype=torch.float32),
            seen=lazy_zeros(most, self._vocab, dtype=torch.uint8),
        )
        controls, self._bias, self._seen = (tensor.numpy() for tensor in self._host)
        self._controls, self._copy_in = controls.data, ops.row_copier(self._hidden)
        self._placed = SamplingTensors(*map(ops.place, self._host))
        # A CPU's decoder leaves the caches cold, whereas a device's can run meanwhile.
        self._fills_early = ops.device.type == "cpu"
        self._penalised: set[int] = set()
        self._graphs: dict[int, BoundGraph] = {}
        for size in self._sizes:
            inputs = (
                self._hidden[:size],
                SamplingTensors(*(tensor[:size] for tensor in self._placed)),
            )
            self._graphs[size] = ops.compile(decoder.next_tokens, *inputs).bind(*inputs)
        self.sampled_ids = torch.empty(0)  # the last graph's ids, on the device

    def launch(self, states: Iterable[HiddenRows], draws: list[SamplingRow]) -> list[Draws]:
        """`states` have a row for each draw. Each is read before the next is asked for."""
        most, launched, filled = self._sizes[-1], list[Draws](), 0
        controls = self._fill(draws[:most]) if self._fills_early else []
        for hidden, first, end in states:
            while (count := min(end - first, most - filled)) > 0:
                self._copy_in(filled, hidden, first, count)
                first, filled = first + count, filled + count
                if filled in (most, len(draws)):
                    launched.append(self._run(controls or self._fill(draws[:filled])))
                    draws, filled, controls = draws[filled:], 0, []
        return launched

    def _run(self, controls: list[SamplingControls]) -> Draws:
        count, size = len(controls), smallest_bucket(self._sizes, len(controls))
        self._graph_stats.count("head", size, count)
        with self._graph_stats.span("head"):
            self.sampled_ids, logprobs = self._graphs[size]((count, size))
        if any(control.num_logprobs for control in controls):
            values = self._ops.download(self.sampled_ids, logprobs)
            return lambda: list(map(_sampled, controls, *values()))
        tokens = self._ops.download(self.sampled_ids)
        return lambda: [SampledToken(ids[0]) for ids in tokens()[0][:count]]

    def _fill(self, draws: list[SamplingRow]) -> list[SamplingControls]:
        if not draws:
            return []
        stale = self._penalised
        for row in stale:
            self._bias[row] = self._seen[row] = 0
        controls = [self._prepare(row, draw) for row, draw in enumerate(draws)]
        for row, control in enumerate(controls):
            CONTROLS_ROW.pack_into(self._controls, row * CONTROLS_ROW.size, *control)
        self._penalised = {row for row, control in enumerate(controls) if control.has_penalties}
        self._ops.upload(self._placed.controls, self._host.controls)
        for row in stale | self._penalised:
            self._ops.upload(self._placed.bias[row], self._host.bias[row])
            self._ops.upload(self._placed.seen[row], self._host.seen[row])
        return controls

    def _prepare(self, row: int, draw: SamplingRow) -> SamplingControls:
        """Writes the row's penalties, and gives its controls."""
        params = draw.sampling
        wanted = 0 if draw.logprobs is None else 1 + draw.logprobs
        if draw.forced_token is not None:
            return SamplingControls(num_logprobs=wanted, forced_token=draw.forced_token)
        bias, barred = self._bias, [n for n in draw.banned_token_ids if 0 <= n < self._vocab]
        if draw.token_bitmask is not None:
            bits = np.frombuffer(draw.token_bitmask, np.uint8)
            bias[row] = MASKS_BY_BYTE.take(bits, 0).ravel()[: self._vocab]
        if draw.history is not None:
            self._seen[row, draw.history] = 1
            ids, times = np.unique(draw.history[draw.prompt_length :], return_counts=True)
            bias[row, ids] -= params.presence_penalty + params.frequency_penalty * times
        if params.logit_bias:
            bias[row, list(params.logit_bias)] += list(params.logit_bias.values())
        if barred:
            bias[row, barred] = -np.inf
        greedy = params.temperature < GREEDY_BELOW or params.top_k == 1
        return SamplingControls(
            temperature=0 if greedy else params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._vocab else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            noise=draw.noise,
            repetition_penalty=min(
                max(params.repetition_penalty, PENALTY_RANGE[0]), PENALTY_RANGE[1]
            ),
            has_penalties=bool(
                params.has_penalties or params.logit_bias or barred or draw.token_bitmask
            ),
            num_logprobs=wanted,
        )


def _sampled(control: SamplingControls, ids: list[int], logprobs: list[float]) -> SampledToken:
    wanted = int(control.num_logprobs)
    return SampledToken(ids[0], tuple(zip(ids[:wanted], logprobs[:wanted], strict=True)))
