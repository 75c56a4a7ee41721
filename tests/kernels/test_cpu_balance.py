"""The recording of tasks, and the simulation of threads that share them."""

import numpy as np
import pytest
import torch

from cpu_kernels import weights
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.balance import Op, TaskRecorder, cost_of, time_with_stealing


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
