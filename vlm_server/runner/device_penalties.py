"""Keeps each request's token counts and logit bias on an accelerator.

A penalty graph adds a step's new tokens to the counts, and writes the sampler's `bias` and `seen`.
It can take a token that the host has not read yet, so penalties do not stop async scheduling.
"""

import itertools
import math
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.runner.head_buffers import NO_SOURCE, HeadBuffers, sampled_tokens
from vlm_server.runner.packed_inputs import Packed, PackedInputs
from vlm_server.runner.penalties import in_vocabulary
from vlm_server.settings.buckets import smallest_bucket
from vlm_server.types.step import History, SamplingRow

SPARE_SLOT = 0  # no request has it: its logit bias stays zero, and its counts are ignored
IN_PROMPT = 0.5  # added to the count of a prompt's token, which only the repetition penalty sees
UNUSED = -1  # a token id that matches no token
WORD_BITS = 32


class Entries(NamedTuple):
    """A penalty graph's inputs, with an entry for each row of the head that needs it."""

    rows: Tensor  # [entries]: the row of the head
    slots: Tensor  # [entries]: the slot of the request's counts and logit bias
    masks: Tensor  # [entries]: the row of `Tables.masks`
    saves: Tensor  # [entries]: the slot that gets the new counts; the spare one for a draft's row
    new_tokens: Tensor  # [entries, width]: the tokens that the slot has not counted, or UNUSED
    sources: Tensor  # [entries, width]: the row of `sampled_ids` that has such a token, if any
    penalties: Tensor  # [entries, 2] float32: presence and frequency


class Tables(NamedTuple):
    counts: Tensor  # [slots, vocab] float32: how often the output has each token
    logit_bias: Tensor  # [slots, vocab] float32
    masks: Tensor  # [rows, words] int32: a bit for each token that may be sampled, lowest first
    bit_values: Tensor  # [WORD_BITS] int32


class Counted(NamedTuple):
    slot: int
    length: int  # the slot holds the counts of this many of the sequence's first tokens


class DevicePenalties:
    """A request's rows of the tables are uploaded once, and a token mask whenever it changes."""

    def __init__(
        self,
        ops: Backend,
        buffers: HeadBuffers,
        vocab: int,
        sizes: tuple[int, ...],
        draft_lengths: tuple[int, ...],
        graph_stats: GraphStats,
    ) -> None:
        """Compiles graphs for each of `sizes` and `draft_lengths`. Both must be ascending."""
        self._ops, self._vocab, self._sizes, self._graph_stats = ops, vocab, sizes, graph_stats
        capacity, self._num_words = sizes[-1], math.ceil(vocab / WORD_BITS)
        self.bias = ops.zeros(capacity, vocab, dtype=torch.float32)
        self.seen = ops.zeros(capacity, vocab, dtype=torch.uint8)
        self._tables = Tables(
            ops.zeros(1 + capacity, vocab, dtype=torch.float32),
            ops.zeros(1 + capacity, vocab, dtype=torch.float32),
            ops.place(torch.full((capacity, self._num_words), -1, dtype=torch.int32)),
            ops.place((1 << torch.arange(WORD_BITS)).int()),
        )
        self._counted = OrderedDict[int, Counted]()  # by request id, least recently used first
        self._masks: list[tuple[bytes | None, tuple[int, ...]]] = [(None, ())] * capacity
        # For a request's first row, the counts lack the accepted drafts and one token. For its
        # last row they also lack the new drafts.
        self._max_behind = 1 + draft_lengths[-1]
        self._widths = tuple(1 + 2 * length for length in draft_lengths)
        shapes = (), (), (), (), self._widths[-1:], self._widths[-1:]
        integers = (torch.zeros(capacity, *shape, dtype=torch.int32) for shape in shapes)
        host = Entries._make([*integers, torch.zeros(capacity, 2)])
        self._columns = [tensor.numpy() for tensor in host]
        self._graphs = {}
        for width, size in itertools.product(self._widths, sizes):
            narrow = host._replace(
                new_tokens=host.new_tokens[:, :width], sources=host.sources[:, :width]
            )
            entries = PackedInputs(ops, Entries(*(tensor[:size] for tensor in narrow)))
            inputs = entries.packed, self._tables, buffers.sampled_ids, self.bias, self.seen
            graph = ops.compile(apply_penalties, *inputs).bind(*inputs)
            self._graphs[size, width] = entries, graph

    def write(self, rows: dict[int, SamplingRow]) -> None:
        """Starts the graph that sets `bias` and `seen` for these rows of the head."""
        indices, slots, masks, saves, new_tokens, sources, penalties = self._columns
        new_tokens[:], sources[:] = UNUSED, NO_SOURCE
        before: dict[int, Counted] = {}  # each request's slot, as the graph will find it
        width = 0
        for at, (index, row) in enumerate(rows.items()):
            indices[at], masks[at], slots[at], saves[at] = index, at, SPARE_SLOT, SPARE_SLOT
            penalties[at] = row.sampling.presence_penalty, row.sampling.frequency_penalty
            self._set_mask(at, row)
            if not (history := row.history):
                continue
            if history.request_id not in before:  # any further rows follow draft tokens
                before[history.request_id] = self._advance(history, row)
                saves[at] = before[history.request_id].slot
            slots[at], length = before[history.request_id]
            behind = len(history.tokens) - length
            width = max(width, behind)
            new_tokens[at, :behind] = history.tokens[length:]
            if history.source_chunk is not None:
                sources[at, behind - 1] = history.source_chunk
        count, size = len(rows), smallest_bucket(self._sizes, len(rows))
        for column in self._columns:  # padding repeats the last entry, and writes the same values
            column[count:size] = column[count - 1]
        entries, graph = self._graphs[size, smallest_bucket(self._widths, width)]
        entries.upload()
        self._graph_stats.count("penalty", size, count)
        with self._graph_stats.span("penalty"):
            graph((count, size))

    def _advance(self, history: History, row: SamplingRow) -> Counted:
        """Returns a request's slot, and the length that it has counted before this step.

        If the graph cannot add the missing tokens, the counts are computed here and uploaded.
        """
        request_id, tokens, prompt_length, source = history
        known = len(tokens) - (source is not None)
        if not (counted := self._counted.pop(request_id, None)):
            is_full = len(self._counted) == self._sizes[-1]
            slot = self._counted.popitem(last=False)[1].slot if is_full else len(self._counted) + 1
            counted = Counted(slot, 0)
        if not max(prompt_length, len(tokens) - self._max_behind) <= counted.length <= known:
            counted = Counted(counted.slot, known)
            counts = np.bincount(tokens[prompt_length:known], minlength=self._vocab).astype("f")
            counts[tokens[:prompt_length]] += IN_PROMPT
            bias, given = np.zeros_like(counts), row.sampling.logit_bias or {}
            bias[list(given)] = list(given.values())
            self._ops.upload(self._tables.counts[counted.slot], torch.from_numpy(counts))
            self._ops.upload(self._tables.logit_bias[counted.slot], torch.from_numpy(bias))
        self._counted[request_id] = Counted(counted.slot, len(tokens))
        return counted

    def _set_mask(self, at: int, row: SamplingRow) -> None:
        if (mask := (row.token_bitmask, row.banned_token_ids)) == self._masks[at]:
            return
        self._masks[at], allowed = mask, np.ones(self._num_words * WORD_BITS, np.uint8)
        if row.token_bitmask is not None:
            bits = np.frombuffer(row.token_bitmask, np.uint8)
            allowed = np.unpackbits(bits, count=len(allowed), bitorder="little")
        allowed[in_vocabulary(row.banned_token_ids, self._vocab)] = 0
        words = np.packbits(allowed, bitorder="little").view(np.int32)
        self._ops.upload(self._tables.masks[at], torch.from_numpy(words))


def apply_penalties(
    packed: Packed, tables: Tables, sampled_ids: Tensor, bias: Tensor, seen: Tensor
) -> None:
    entries, vocab = packed.unpack(), bias.shape[1]
    on_device = sampled_tokens(sampled_ids, entries.sources)
    new_tokens = torch.where(entries.sources == NO_SOURCE, entries.new_tokens, on_device)
    ids = torch.arange(vocab, dtype=torch.int32, device=bias.device)
    counts = tables.counts.index_select(0, entries.slots)
    for column in range(new_tokens.shape[1]):
        counts = counts + (new_tokens[:, column, None] == ids).float()
    tables.counts.index_put_((entries.saves,), counts)

    in_output, (presence, frequency) = counts.floor(), entries.penalties.T[..., None]
    penalty = torch.where(in_output > 0, presence + frequency * in_output, 0)
    words = tables.masks.index_select(0, entries.masks)
    allowed = ((words[..., None] & tables.bit_values) != 0).flatten(1)[:, :vocab]
    total = tables.logit_bias.index_select(0, entries.slots) - penalty
    bias.index_put_((entries.rows,), torch.where(allowed, total, float("-inf")))
    seen.index_put_((entries.rows,), (counts > 0).to(seen.dtype))
