"""Ops that split their work by the number of threads give the same bits on any number."""

import pytest
import torch

from cpu_kernels import ints, norm, weights
from vlm_server.kernels.batches import SamplingControls, SamplingTensors
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.layers import Experts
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


@pytest.mark.parametrize("weight_format", ["bf16", "w16a16", "w4a8"])
def test_experts_have_the_same_bits_however_threads_divide_them(variant, weight_format):
    torch.manual_seed(0)
    count, width, hidden = 6, 128, 64
    up, down = weights(2 * count * hidden, width, False), weights(count * width, hidden, False)
    router, before, x = weights(count, width), norm(width, False), torch.randn(40, width)

    def results(threads):
        ops = CpuBackend(variant, threads)
        tables = ops.pack_table(up, True, weight_format), ops.pack_table(down, False, weight_format)
        layer = Experts(before, ops.pack_linear(router), *tables, 3)
        return [call(ops, ops.experts, x[:rows], layer, x[:rows]) for rows in (1, 3, 40)]

    *_, expected = results(1)
    for threads in THREADS:
        assert all(torch.equal(some, expected[: len(some)]) for some in results(threads))
