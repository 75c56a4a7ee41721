import pytest
import torch

from vlm_server.kernels.choice import choose_backend
from vlm_server.kernels.cpu import library
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.packing import PLANE_STAGGER, PLANES
from vlm_server.kernels.layers import FloatWeights

X = torch.arange(12.0).view(4, 3)


@pytest.fixture
def ops(variant):
    return CpuBackend(variant, 2)


@pytest.mark.parametrize("stray", [lambda x: x * 2, torch.relu, lambda x: x[0], lambda x: x.sum()])
def test_an_operation_that_would_not_be_replayed_raises(ops, stray):
    with pytest.raises((TypeError, AttributeError)):
        ops.compile(lambda x: ops.add(x, stray(x)), X)


@pytest.mark.parametrize("other", [X[:2], X.int()])
def test_a_graph_takes_no_other_shape_or_type(ops, other):
    with pytest.raises(TypeError, match="compiled for"):
        ops.compile(ops.add, X, X)(X, other)


def test_values_live_until_their_last_use_and_results_outlive_the_replay(ops):
    def fibonacci(x):
        first = previous = current = ops.add(x, x)
        for _ in range(8):
            previous, current = current, ops.add(previous, current)
        return ops.add(first, current)

    graph = ops.compile(fibonacci, X)
    ops.compile(fibonacci, torch.empty(4000, 30))  # moves the arena
    results = graph(X), graph(-X)
    assert torch.equal(results[0], 112 * X)
    assert torch.equal(results[1], -112 * X)


def test_another_processor_gets_the_reference_ops(monkeypatch, caplog):
    monkeypatch.setattr(library, "FEATURES_BY_VARIANT", {"avx2": ("an_unknown_instruction",)})
    assert choose_backend("bfloat16", "auto").name == "the reference ops"
    assert "slower reference ops" in caplog.text
    with pytest.raises(ValueError, match="cannot run the avx2 kernels, only: reference"):
        choose_backend("bfloat16", "avx2")


def test_weights_stay_two_bytes_each(ops, variant):
    gaps = PLANES * PLANE_STAGGER if variant == "amx" else 0
    assert (
        ops.pack_linear(FloatWeights(torch.zeros(256, 256))).weight.nbytes == 2 * 256 * 256 + gaps
    )
