"""Ops that split their work by the number of threads, and the balance of their tasks."""

import numpy as np
import pytest
import torch

from cpu_kernels import ints, weights
from vlm_server.kernels.batches import SamplingControls, SamplingTensors
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.balance import Op, TaskRecorder, cost_of, time_with_stealing
from vlm_server.kernels.reference.backend import ReferenceBackend

THREADS = 2, 7, 32
VOCAB = 20_001  # ten of the sampler's blocks, and no whole number of vectors


def call(ops, function, *inputs):
    return ops.compile(function, *inputs)(*inputs)


@pytest.mark.parametrize("weight_format", ["bf16", "w8a8"])
def test_segments_have_the_same_bits_together_on_any_threads_as_alone(variant, weight_format):
    torch.manual_seed(0)
    lengths = [64, 1, 300, 64, 17, 64]
    qkv = torch.randn(sum(lengths), 3 * 2 * 40)
    qkv[70, -1] = 1e6  # one head of one segment falls back to bfloat16

    def attend(ops, qkv, lengths):
        edges = ints([0, *lengths]).cumsum(0)
        bounds = ints(torch.stack([edges[:-1], edges[1:]], 1).repeat_interleave(edges.diff(), 0))
        return call(ops, ops.packed_attention, qkv, 2, None, bounds, weight_format)

    one = CpuBackend(variant, 1)
    alone = torch.cat([attend(one, part, [len(part)]) for part in qkv.split(lengths)])
    for threads in THREADS:
        assert torch.equal(attend(CpuBackend(variant, threads), qkv, lengths), alone)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1}, {"temperature": 2, "top_k": 30, "top_p": 0.8}],
    ids=str,
)
def test_threads_that_share_a_row_sample_as_the_reference_does(variant, options):
    torch.manual_seed(0)
    logits = torch.full((1, VOCAB), -torch.inf)
    # The first, the last and one inner block are empty, and two tokens tie for the highest logit.
    candidates = torch.cat([torch.arange(2048, 6144, 97), torch.arange(8192, 18432, 1023)])
    logits[0, candidates] = torch.randn(len(candidates))
    logits[0, [6143, 8192]] = 3
    controls = [SamplingControls(noise=n / 21, num_logprobs=3, **options) for n in range(1, 21)]

    def sample(ops, controls):
        shape = len(controls), VOCAB
        no_penalties = torch.zeros(shape), torch.zeros(shape, dtype=torch.uint8)
        sampling = SamplingTensors(torch.tensor(controls).float(), *no_penalties, None)
        ids, logprobs = call(ops, ops.sample, logits.repeat(len(controls), 1), sampling)
        return torch.stack([ids[:, 0], logprobs[:, 0]], 1)

    together = sample(CpuBackend(variant, 1), controls)
    torch.testing.assert_close(together, sample(ReferenceBackend(torch.float32), controls))
    for threads in THREADS:
        ops = CpuBackend(variant, threads)
        assert torch.equal(torch.cat([sample(ops, [each]) for each in controls]), together)


def test_a_recorded_op_gives_the_same_result_and_a_cost_for_each_number_of_threads(variant):
    ops, recorder = CpuBackend(variant, 2), TaskRecorder([1, 64])
    layer, x = ops.pack_linear(weights(64, 256)), torch.randn(1, 256)
    graph = ops.compile(ops.linear, x, layer)
    expected = graph(x, layer)
    with ops.timing(recorder):
        for _ in range(6):
            assert torch.equal(graph(x, layer), expected)
    one, many = recorder.results()
    assert (one.op.name, one.threads, one.calls, many.threads) == ("linear", 1, 6, 64)
    assert one.cost.path == pytest.approx(one.cost.work)
    # The layer has at most eight panels, so most of 64 threads would be idle.
    assert many.cost.work / 8 <= many.cost.path < many.cost.work
    assert many.cost.hand_overs == 6


@pytest.mark.parametrize(
    ("tasks", "threads", "expected"),
    [
        ([1, 1, 1], 2, 2),
        ([5, 1], 64, 5),
        ([4, 4, 1, 1], 2, 6),  # thread 1 steals the second task at time 2
        # Of threads 1 to 7, only 4, 6 and 7 may steal from thread 0. Its fifth task has to wait.
        ([10] * 5 + [0] * 35, 8, 20),
        # Thread 0 steals from any queue. With it, threads 1, 2, 3 and 7 share the tasks of 3.
        ([0] * 15 + [10] * 5 + [0] * 20, 8, 10),
    ],
)
def test_the_simulated_threads_steal_as_the_pools_do(tasks, threads, expected):
    assert time_with_stealing(tasks, threads) == expected


def test_setup_and_serial_time_count_once_as_work_and_fully_on_the_path():
    two_runs = [4, 3, 10, 10, 10, 10, 2, 0, 5, 7]
    assert cost_of(np.array([*two_runs, 100.0]), threads=4) == (155, 120, 2)


def test_an_interrupted_task_does_not_count():
    recorder, op = TaskRecorder([2]), Op("stage", "linear", 1, 0)
    for second in 10, 9000, 10:
        recorder.add(op, (0, 1), np.array([2, 0, 10, second]), 10 + second)
    assert [each.cost for each in recorder.results()] == [(60, 30, 3)]
