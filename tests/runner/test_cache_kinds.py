"""What the runner does for recurrent states, sliding windows, tail layers and host tables."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gemma4_models
import oracle
from chats import picture, user
from gemma4_models import WINDOW
from hybrids import IMAGE_TOKENS, SMALL_IMAGES, hybrid
from rig import GREEDY, Rig
from vlm_server.encoders.geometry import Grid
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.specs import HostTableSpec
from vlm_server.runner.host_table import HostTable
from vlm_server.runner.state_slots import StateSlots
from vlm_server.settings.buckets import Buckets
from vlm_server.text_decoder.positions import text_positions
from vlm_server.types.request import Request, Span
from vlm_server.types.step import PADDING_PAGE, Chunk, StateSave

CHAT = [user("A text that is longer than the window.", picture(200, 120), "What is it? " * 4)]


def chunk(start, token_ids, spans=(), slot=0, saves=()):
    ids, positions = np.array(token_ids, np.int32), text_positions(start, len(token_ids))
    saves = tuple(StateSave(*save) for save in saves)
    return Chunk(0, start, ids, positions, (), list(spans), [], state_slot=slot, state_saves=saves)


def test_saves_become_rows_of_the_batch_and_earlier_ones_are_cleared():
    slots = StateSlots(num_seqs=3, max_saves=4, num_slots=6)
    first, second = chunk(9, [1], slot=1, saves=[(10, 1)]), chunk(16, [1] * 5, slot=2)
    slots.write([first, second._replace(state_saves=(StateSave(18, 5), StateSave(21, 3)))])
    assert slots.initial.tolist() == [1, 2, 0]
    assert slots.saves.tolist() == [[0, 1], [2, 5], [5, 3], [0, 0]]
    slots.write([first])
    assert (slots.initial.tolist(), slots.saves.tolist()) == ([1, 0, 0], [[0, 1], *[[0, 0]] * 3])


@pytest.mark.parametrize(
    ("slot", "saves"),
    [
        *((slot, [(6, 3)]) for slot in (-1, 6, 2)),  # the other sequence saves to slot 2
        *((0, [(6, slot)]) for slot in (-1, 0, 6, 1, 2)),  # and reads slot 1
        *((0, [(end, 3)]) for end in (4, 7)),
        (0, [(6, 3), (5, 4)]),
    ],
)
def test_a_bad_slot_or_row_is_refused(slot, saves):
    other, slots = chunk(0, [1], slot=1, saves=[(1, 2)]), StateSlots(2, 4, num_slots=6)
    slots.write([other, chunk(4, [1, 1], slot=1, saves=[(5, 3), (6, 5)])])
    with pytest.raises(IndexError):
        slots.write([other, chunk(4, [1, 1], slot=slot, saves=saves)])


def test_no_piece_ends_inside_a_span():
    pieces = Buckets((), (10,), (), ()).prefill_pieces
    assert pieces(2, 30, [(0, 5), (8, 18), (18, 20)]) == [(2, 8), (8, 18), (18, 28), (28, 30)]
    for end, span in (30, (8, 19)), (9, (5, 12)):
        with pytest.raises(IndexError):
            pieces(0, end, [span])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_host_table_gives_scaled_rows_and_is_not_mapped(tmp_path, dtype):
    values, files = torch.randn(50, 6).to(dtype), [tmp_path / "a", tmp_path / "b"]
    save_file({"table": -values}, files[0])  # of two copies, the last counts
    save_file({"before": torch.ones(3), "table": values}, files[1])
    spec = HostTableSpec("table", 50, 6, placeholder_row=7, scale=4)
    table, out = HostTable(files, spec), torch.zeros(6, 6)
    image = Span(offset=8, grid=Grid(1, 4, 1), digest=b"")
    table.read([chunk(3, [49]), chunk(10, [99, 99, 0], [image])], out)
    assert torch.equal(out[:4], 4 * values[[49, 7, 7, 0]].float())
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()

    with pytest.raises(IndexError):
        table.read([chunk(0, [50])], out)
    with pytest.raises(ValueError, match=r"table is \[50, 6\], but the config implies \[50, 8\]"):
        HostTable(files, spec._replace(width=8))
    files[1].write_bytes(files[1].read_bytes()[:-1])
    with pytest.raises(OSError, match="cut short"):
        table.read([chunk(0, [49])], out)


@pytest.mark.parametrize(("name", "max_prefill_seqs"), [("tail", 1), ("two-way tail", None)])
def test_shifted_and_narrow_tables_agree_with_transformers(
    tmp_path_factory, name, max_prefill_seqs
):
    model, ops = hybrid(name, tmp_path_factory), ReferenceBackend(torch.float32)
    ops.max_prefill_seqs = max_prefill_seqs
    rig = Rig(model, ops, dtype="float32", prefill_buckets=[IMAGE_TOKENS + 1], **SMALL_IMAGES)
    chats = [CHAT, [user("Hi")]]
    answers = rig.answers(*chats, sampling=replace(GREEDY, max_tokens=20))
    for chat, answer in zip(chats, answers, strict=True):
        assert oracle.gap_after(model, gemma4_models.inputs(model, chat), answer) < 2e-4


def test_the_tail_runs_only_for_sampled_rows_and_scores_a_whole_prompt(tmp_path_factory, caplog):
    model = hybrid("two-way tail", tmp_path_factory)
    rig = Rig(model, dtype="float32", max_num_seqs=8, max_num_batched_tokens=80, **SMALL_IMAGES)
    assert "unused" not in caplog.text
    rig.answer(CHAT)
    runs = rig.runner.graph_stats.buckets
    assert {key: counts for key, counts in runs.items() if "tail" in key} == {("tail", 1): (1, 1)}

    prompt, sampling = rig.prompts.build(CHAT), replace(GREEDY, prompt_logprobs=0, max_tokens=1)
    rig.engine.scheduler.add(Request(9, prompt, sampling, 1, frozenset()))
    scored = []
    while rig.engine.scheduler.has_work:
        scored += (token for output in rig.engine.step() for token in output.prompt_logprobs)
    with torch.no_grad():
        right = oracle.model(model)(**gemma4_models.inputs(model, CHAT)).logits[0].log_softmax(-1)
    expected = [right[row, token].item() for row, token in enumerate(prompt.token_ids[1:])]
    assert [token.logprobs[0][1] for token in scored] == pytest.approx(expected, abs=2e-4)


def test_sliding_layers_hold_no_more_pages_at_ten_windows_than_at_two(tmp_path_factory):
    rig = Rig(hybrid("two-way", tmp_path_factory), max_num_batched_tokens=70, **SMALL_IMAGES)
    names = [group.spec.name for group in rig.deployment.limits.cache_groups]
    assert names == ["sliding window", "full attention"]
    held, launch = {}, rig.runner.launch

    def counting(plan):
        for each in plan.chunks:
            held[each.end] = [sum(n != PADDING_PAGE for n in pages) for pages in each.page_tables]
        return launch(plan)

    rig.runner.launch = counting
    rig.answer([user("Hi")], sampling=replace(GREEDY, max_tokens=11 * WINDOW))
    at_two, at_ten = (max(held[n * WINDOW + k] for k in range(16)) for n in (2, 10))
    assert at_ten[0] <= at_two[0] <= 3
    assert at_ten[1] > 10 * WINDOW / 16
