"""Gated DeltaNet's two ops, against transformers' token-by-token recurrence."""

import itertools

import pytest
import torch

from delta_net import CHECKS, HEADS, KEY_DIM, SLOTS, Layer, Piece, tokens
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.reference.backend import ReferenceBackend


@pytest.mark.parametrize("check", CHECKS)
def test_the_reference_ops(check):
    check(Layer(ReferenceBackend(torch.float32)))


@pytest.mark.parametrize("check", CHECKS)
def test_the_cpu_kernels(variant, check):
    check(Layer(CpuBackend(variant, 3)))


def test_the_same_bits_at_any_chunk_size_batch_and_thread_count(variant):
    alone, layer = Layer(CpuBackend(variant, 1)), Layer(CpuBackend(variant, 3))
    x, parts = tokens(60), []
    for start, end in itertools.pairwise([0, 1, 2, 4, 7, 40, 41, 60]):
        # The chunk runs on past `end`, as if those rows were rejected draft tokens.
        piece = Piece(x[start : end + 2], min(start, 1), [(end - start, 1)])
        parts.append(layer.step(Piece(tokens(end)), piece)[1][: end - start])
    assert torch.equal(torch.cat(parts), *alone.step(Piece(x)))


def test_the_cpu_kernels_refuse_a_head_that_is_no_whole_vectors(variant):
    layer = Layer(CpuBackend(variant, 1))
    layer.state = torch.zeros(SLOTS, HEADS, KEY_DIM, 10)
    with pytest.raises(ValueError, match="heads of 32 by 10; use --cpu-kernels reference"):
        layer.step(Piece(tokens(1)))
