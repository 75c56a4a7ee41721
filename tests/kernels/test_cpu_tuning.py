"""Which tuning a processor gets, and that no tuning changes a result."""

import platform
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from cpu_kernels import KINDS, ints, norm, paged_batch, stored, weights
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.library import SOURCES, Library
from vlm_server.kernels.cpu.tuning import Processor, Tuning, choose_tuning
from vlm_server.kernels.layers import Mlp

ZEN_3 = ZEN_4 = Processor("AuthenticAMD", 0x19)
ZEN_5, INTEL = Processor("AuthenticAMD", 0x1A), Processor("GenuineIntel", 6)
ROWS = 1, 2, 3, 4, 5, 6, 7, 12, 13  # each matmul kernel's range, at tile heights of 6 and of 12
ALL_OFF = Tuning(*[False] * len(Tuning._fields))
# Each switch is on alone. Non-temporal rows need three streams, and the defaults combine the rest.
FORCED = {name: ALL_OFF._replace(**{name: True}) for name in Tuning._fields}
FORCED["non_temporal_row"] = FORCED["non_temporal_row"]._replace(three_streams=True)
FORCED |= {"defaults": Tuning(), "all on": Tuning(*[True] * len(Tuning._fields))}
FORCED["defaults, non-temporal"] = Tuning(non_temporal_row=True)


@pytest.mark.parametrize(
    ("variant", "processor", "threads", "expected"),
    [
        ("avx2", ZEN_3, 4, Tuning(non_temporal_row=True)),
        ("avx2", ZEN_3, 5, Tuning()),
        ("avx2", ZEN_5, 2, Tuning(non_temporal_row=True)),
        ("avx2", INTEL, 2, Tuning()),
        ("avx512_vnni", INTEL, 2, Tuning(three_streams=False)),
        ("avx512_bf16", ZEN_4, 4, Tuning(non_temporal_row=True)),
        ("avx512_bf16", ZEN_5, 5, Tuning()),
        ("avx512_bf16", ZEN_5, 4, Tuning(non_temporal_tile=True, non_temporal_row=True)),
        ("avx512_bf16", Processor("GenuineIntel", 0x1A), 2, Tuning(three_streams=False)),
        ("neon", Processor("ARM", 0), 2, Tuning()),
        ("neon_bf16", Processor("ARM", 0), 64, Tuning()),
    ],
)
def test_the_tuning_follows_the_processor_and_the_threads(variant, processor, threads, expected):
    assert choose_tuning(variant, processor, threads) == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has CPUID")
def test_the_library_identifies_the_processor_as_linux_does(variant):
    facts = dict(re.findall(r"(?m)^(.*?)\t+: (.*)$", Path("/proc/cpuinfo").read_text()))
    processor = Processor(facts["vendor_id"], int(facts["cpu family"]))
    library = Library(variant, 2)
    assert library.processor == processor
    assert library.tuning == choose_tuning(variant, processor, 2)


def test_python_and_cpp_list_the_same_switches():
    assert tuple(re.findall(r"bool (\w+);", (SOURCES / "tuning.h").read_text())) == Tuning._fields


def mlp_results(ops, draw, weight_format="bf16"):
    # Two threads take `up` in three streams, and the last task has fewer than three panels.
    up, down = draw(2 * 368, 200), draw(200, 368)
    layers = (ops.pack_linear(each, each is up, weight_format) for each in (up, down))
    layer, x = Mlp(norm(200, False), *layers, "gated_silu"), torch.randn(max(ROWS), 200)
    graph = ops.compile(ops.mlp, x, layer, x)
    return [graph(x, layer, x, filled=(rows, len(x)))[:rows] for rows in ROWS]


def decode_result(ops):
    cache, page_table = ops.new_kv_cache(64, 2, 16, 32, ops.dtype), ints(range(64)).view(2, -1)
    paged = paged_batch(page_table, ints([0, 1, 4]), ints([[0, n] for n in (500, 299, 300, 301)]))
    qkv, rotations, queries = torch.randn(1024, 6 * 32), torch.randn(1024, 32), torch.randn(4, 64)

    def attend(qkv, rotations, slots, queries, paged):
        ops.rotate_and_cache(qkv, None, rotations, cache, slots)
        return ops.paged_attention(queries, cache, paged, 0.2)

    inputs = qkv, rotations, ints(range(1024)), queries, paged
    return ops.compile(attend, *inputs)(*inputs)


def results(variant, tuning):
    torch.manual_seed(0)
    ops = CpuBackend(variant, 2, tuning)
    outputs = [decode_result(ops)]
    for weight_format in "bf16", "w16a16", "w8a16", "w8a8":
        outputs += mlp_results(ops, weights, weight_format)
    for kind in KINDS:
        outputs += mlp_results(ops, partial(stored, kind))
    return outputs


@pytest.mark.parametrize("tuning", FORCED.values(), ids=FORCED)
def test_no_tuning_changes_a_bit(variant, tuning):
    for tuned, plain in zip(results(variant, tuning), results(variant, ALL_OFF), strict=True):
        assert torch.equal(tuned, plain)
