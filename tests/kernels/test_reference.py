import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.activations import ACT2FN

from ragged import CASES, PAGE_SIZE, attend_row_by_row, causal, ragged_batch
from vlm_server.kernels.layers import FloatWeights, Mlp, Norm
from vlm_server.kernels.reference.backend import ReferenceBackend


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", [slice(None), 40, 70], ids=["row", "key", "value"])
def test_nan_reaches_later_tokens_and_not_the_pages_next_owner(dtype, place):
    def attend(qkv, slots):
        unturned = torch.cat([torch.ones(4, 16), torch.zeros(4, 16)], 1)
        queries = ops.rotate_and_cache(qkv, None, unturned, cache, torch.tensor(slots).int())
        return ops.paged_attention(queries, cache, paged, 0.2)

    ops, cache = ReferenceBackend(dtype), torch.zeros(2, 2, 1, 16, 32, dtype=dtype)
    paged = ragged_batch([causal(0, 4)], 1)._replace(page_table=torch.ones(1, 1).int())
    clean = torch.randn(4, 96, generator=torch.Generator().manual_seed(0)).to(dtype)
    right, spoilt = attend(clean, [16, 17, 18, 19]), clean.clone()
    spoilt[2, place] = torch.nan
    assert attend(spoilt, [16, 17, 18, 19]).isnan().any(1).tolist() == [False, False, True, True]
    assert attend(clean, [16, 17, 0, 0])[:2].equal(right[:2])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("with_guarantees", [True, False])
def test_paged_attention_takes_ragged_batches(case, with_guarantees):
    sequences, guarantees = CASES[case]
    paged = ragged_batch(sequences, padding=3, **guarantees if with_guarantees else {})
    queries = torch.randn(len(paged.slots), 6 * 32)
    cache = torch.randn(paged.page_table.numel(), 2, 2, PAGE_SIZE, 32)
    got = ReferenceBackend(torch.float32).paged_attention(queries, cache, paged, 0.3)
    torch.testing.assert_close(got[:-3], attend_row_by_row(queries, cache, paged, 0.3))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, 1e38])
@pytest.mark.parametrize("column", [40, 70], ids=["key", "value"])
def test_a_fault_stays_in_its_sequence_of_a_shared_prefill(fault, column):
    ops, cache = ReferenceBackend(torch.float32), torch.zeros(4, 2, 1, PAGE_SIZE, 32)
    paged = ragged_batch([causal(0, 2)] * 2, 2, max_total_pages=2)
    slots = (paged.page_table[:, :1] * PAGE_SIZE + torch.arange(2)).flatten()
    qkv, rotations = torch.full([4, 96], 3.0), torch.full([4, 32], 0.7)
    qkv[0, column] = fault
    queries = ops.rotate_and_cache(qkv, None, rotations, cache, slots)
    got = ops.paged_attention(queries, cache, paged, 1.0)
    assert got.isfinite().all(1).tolist() == [False, False, True, True]


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not op.is_view:
            self.size = max(self.size, result.numel())
        return result


def largest_intermediate(sequences, **guarantees):
    paged = ragged_batch(sequences, 64, **guarantees)
    queries, cache = torch.ones(len(paged.slots), 32), torch.ones(32 * 64, 2, 1, PAGE_SIZE, 32)
    with LargestTensor() as largest:
        ReferenceBackend(torch.float32).paged_attention(queries, cache, paged, 1.0)
    return largest.size


def test_many_prompts_take_no_more_memory_than_one_as_long():
    many = largest_intermediate([causal(0, 16)] * 32, max_total_pages=64)
    assert many <= largest_intermediate([causal(0, 512)])


def test_draft_tokens_do_not_gather_their_context_again():
    with_drafts = largest_intermediate([causal(9, 13)] * 8, max_query_len=4)
    assert with_drafts <= largest_intermediate([causal(9, 10)] * 8, max_query_len=1)


def test_quick_gelu_agrees_with_transformers():
    ops, x = ReferenceBackend(torch.float32), torch.linspace(-3, 3, 32)[None]
    identity, norm = (
        ops.pack_linear(FloatWeights(torch.eye(32))),
        Norm(x.square().mean().sqrt().expand(32), None, 0),
    )
    got = ops.mlp(x, Mlp(norm, identity, identity, "quick_gelu"))
    torch.testing.assert_close(got, ACT2FN["quick_gelu"](x))
