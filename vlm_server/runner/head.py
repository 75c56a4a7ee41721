"""Runs the LM head and the sampler, which turn hidden states into tokens."""

import struct
from collections.abc import Callable, Iterable

import numpy as np
import torch

from vlm_server.kernels.batches import SamplingControls, SamplingTensors
from vlm_server.kernels.graph import BoundGraph
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.runner.text import HiddenRows
from vlm_server.settings.buckets import Buckets, smallest_bucket
from vlm_server.text_decoder.decoder import Decoder
from vlm_server.types.request import SampledToken
from vlm_server.types.step import SamplingRow

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
PENALTY_RANGE = (1e-10, 1e10)  # a repetition penalty outside it could overflow
CONTROLS_ROW = struct.Struct(f"{len(SamplingControls._fields)}f")
MASKS_BY_BYTE = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


PendingTokens = Callable[[], list[SampledToken]]  # waits for the device, then returns the tokens


class HeadGraphs:
    """One graph of the LM head and the sampler for each decode bucket, with their inputs."""

    def __init__(self, decoder: Decoder, buckets: Buckets, graph_stats: GraphStats) -> None:
        self._ops = ops = decoder.ops
        self._graph_stats, self._sizes = graph_stats, buckets.decode
        capacity, self._vocab = buckets.decode[-1], decoder.config.vocab_size
        self._hidden = ops.zeros(capacity, decoder.config.hidden_size, dtype=ops.activation_dtype)
        # A row's `bias` and `seen` stay zero, and are not uploaded, unless it has penalties, a
        # logit bias, banned tokens or a grammar mask.
        self._host = SamplingTensors(
            controls=torch.tensor([SamplingControls()] * capacity, dtype=torch.float32),
            bias=lazy_zeros(capacity, self._vocab, dtype=torch.float32),
            seen=lazy_zeros(capacity, self._vocab, dtype=torch.uint8),
        )
        controls, self._bias, self._seen = (tensor.numpy() for tensor in self._host)
        self._controls, self._copy_in = controls.data, ops.row_copier(self._hidden)
        self._on_device = SamplingTensors(*map(ops.place, self._host))
        # On the CPU, sampling inputs are written before the decoder runs. Afterwards it would be
        # slower, as reading the weights flushes the processor's caches. On an accelerator the
        # inputs are written while the decoder runs.
        self._writes_early = ops.device.type == "cpu"
        self._penalised: set[int] = set()
        self._graphs: dict[int, BoundGraph] = {}
        for size in self._sizes:
            inputs = (
                self._hidden[:size],
                SamplingTensors(*(tensor[:size] for tensor in self._on_device)),
            )
            self._graphs[size] = ops.compile(decoder.next_tokens, *inputs).bind(*inputs)
        self.sampled_ids = torch.empty(0)  # the token ids of the last run, on the device

    def launch(self, states: Iterable[HiddenRows], rows: list[SamplingRow]) -> list[PendingTokens]:
        """Samples a token for each of `rows`, from the matching rows of `states`.

        Each item of `states` is copied at once, because producing the next may overwrite it.
        """
        capacity, launched, filled = self._sizes[-1], list[PendingTokens](), 0
        controls = self._write_inputs(rows[:capacity]) if self._writes_early else []
        for hidden, first, end in states:
            while (count := min(end - first, capacity - filled)) > 0:
                self._copy_in(filled, hidden, first, count)
                first, filled = first + count, filled + count
                if filled in (capacity, len(rows)):
                    launched.append(self._run(controls or self._write_inputs(rows[:filled])))
                    rows, filled, controls = rows[filled:], 0, []
        return launched

    def _run(self, controls: list[SamplingControls]) -> PendingTokens:
        count, size = len(controls), smallest_bucket(self._sizes, len(controls))
        self._graph_stats.count("head", size, count)
        with self._graph_stats.span("head"):
            self.sampled_ids, logprobs = self._graphs[size]((count, size))
        if any(control.num_logprobs for control in controls):
            values = self._ops.download(self.sampled_ids, logprobs)
            return lambda: list(map(_sampled_token, controls, *values()))
        tokens = self._ops.download(self.sampled_ids)
        return lambda: [SampledToken(ids[0]) for ids in tokens()[0][:count]]

    def _write_inputs(self, rows: list[SamplingRow]) -> list[SamplingControls]:
        if not rows:
            return []
        stale = self._penalised
        for row in stale:
            self._bias[row] = self._seen[row] = 0
        controls = [self._write_row(row, sampling_row) for row, sampling_row in enumerate(rows)]
        for row, control in enumerate(controls):
            CONTROLS_ROW.pack_into(self._controls, row * CONTROLS_ROW.size, *control)
        self._penalised = {row for row, control in enumerate(controls) if control.has_penalties}
        self._ops.upload(self._on_device.controls, self._host.controls)
        for row in stale | self._penalised:
            self._ops.upload(self._on_device.bias[row], self._host.bias[row])
            self._ops.upload(self._on_device.seen[row], self._host.seen[row])
        return controls

    def _write_row(self, row: int, sampling_row: SamplingRow) -> SamplingControls:
        """Writes one row's logit bias and penalties, and returns its controls."""
        params = sampling_row.sampling
        num_logprobs = 0 if sampling_row.logprobs is None else 1 + sampling_row.logprobs
        if sampling_row.forced_token is not None:
            return SamplingControls(
                num_logprobs=num_logprobs, forced_token=sampling_row.forced_token
            )
        bias, banned = (
            self._bias,
            [n for n in sampling_row.banned_token_ids if 0 <= n < self._vocab],
        )
        if sampling_row.token_bitmask is not None:
            bits = np.frombuffer(sampling_row.token_bitmask, np.uint8)
            bias[row] = MASKS_BY_BYTE.take(bits, 0).ravel()[: self._vocab]
        if sampling_row.history is not None:
            self._seen[row, sampling_row.history] = 1
            ids, counts = np.unique(
                sampling_row.history[sampling_row.prompt_length :], return_counts=True
            )
            bias[row, ids] -= params.presence_penalty + params.frequency_penalty * counts
        if params.logit_bias:
            bias[row, list(params.logit_bias)] += list(params.logit_bias.values())
        if banned:
            bias[row, banned] = -np.inf
        greedy = params.temperature < GREEDY_BELOW or params.top_k == 1
        return SamplingControls(
            temperature=0 if greedy else params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._vocab else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            noise=sampling_row.noise,
            repetition_penalty=min(
                max(params.repetition_penalty, PENALTY_RANGE[0]), PENALTY_RANGE[1]
            ),
            has_penalties=bool(
                params.has_penalties or params.logit_bias or banned or sampling_row.token_bitmask
            ),
            num_logprobs=num_logprobs,
        )


def _sampled_token(
    control: SamplingControls, ids: list[int], logprobs: list[float]
) -> SampledToken:
    num_logprobs = int(control.num_logprobs)
    return SampledToken(
        ids[0], tuple(zip(ids[:num_logprobs], logprobs[:num_logprobs], strict=True))
    )
