"""The Triton sampler's forced tokens, which prompt logprobs and reasoning budgets rest on."""

import pytest
import torch

from gpu import open_gpu
from vlm_server.kernels.backend import NO_TOKEN
from vlm_server.kernels.batches import SamplingControls, SamplingTensors
from vlm_server.kernels.cuda.backend import CudaBackend

VOCAB = 5000  # more than the kernel's lanes


@pytest.fixture
def sample(monkeypatch):
    ops = CudaBackend(torch.float32, open_gpu(monkeypatch), lambda: None)

    def run(logits, controls):
        shape = len(controls), VOCAB
        # What other rows left in `bias` and `seen` must be ignored.
        stale = torch.full(shape, -torch.inf), torch.ones(shape, dtype=torch.uint8)
        tensors = map(ops.place, (torch.tensor(controls, dtype=torch.float32), *stale))
        results = ops.sample(ops.place(logits), SamplingTensors(*tensors))
        return [x.cpu() for x in results]

    return run


def test_a_forced_token_replaces_any_draw_and_gets_its_own_logprob(sample):
    logits = 3 * torch.randn(4, VOCAB, generator=torch.Generator().manual_seed(0))
    forced, right = [0, VOCAB - 1, int(logits[2].argmin()), -1], logits.log_softmax(-1)
    rules = {}, {"temperature": 1, "top_k": 2}, {"temperature": 2, "top_p": 0.1}, {}
    controls = [
        SamplingControls(num_logprobs=3, forced_token=token, **rule)
        for token, rule in zip(forced, rules, strict=True)
    ]
    ids, logprobs = sample(logits, controls)
    assert ids[:, 0].tolist() == [*forced[:3], logits[3].argmax()]
    assert ids[:, 1:3].tolist() == right.topk(2).indices.tolist()
    torch.testing.assert_close(logprobs[:, :3], right.gather(1, ids[:, :3]))


def test_a_forced_token_does_not_hide_nan(sample):
    logits = torch.zeros(1, VOCAB).index_fill(1, torch.tensor(4500), torch.nan)
    assert sample(logits, [SamplingControls(forced_token=7)])[0][0, 0] == NO_TOKEN
