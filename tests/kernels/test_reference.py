import pytest
import torch
from transformers.activations import ACT2FN

from vlm_server.kernels.backend import FloatWeights, Mlp, Norm
from vlm_server.kernels.reference.backend import ReferenceBackend


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", [slice(None), 40, 70], ids=["row", "key", "value"])
def test_nan_reaches_later_tokens_and_not_the_pages_next_owner(dtype, place):
    def attend(qkv, slots):
        unturned = torch.cat([torch.ones(4, 16), torch.zeros(4, 16)], 1)
        queries = ops.rotate_and_cache(qkv, None, unturned, cache, torch.tensor(slots).int())
        return ops.paged_attention(queries, cache, torch.ones(1, 1).int(), torch.zeros(1).int())

    ops, cache = ReferenceBackend(dtype), torch.zeros(2, 2, 1, 16, 32, dtype=dtype)
    clean = torch.randn(4, 96, generator=torch.Generator().manual_seed(0)).to(dtype)
    right, spoilt = attend(clean, [16, 17, 18, 19]), clean.clone()
    spoilt[2, place] = torch.nan
    assert attend(spoilt, [16, 17, 18, 19]).isnan().any(1).tolist() == [False, False, True, True]
    assert attend(clean, [16, 17, 0, 0])[:2].equal(right[:2])


def test_quick_gelu_agrees_with_transformers():
    ops, x = ReferenceBackend(torch.float32), torch.linspace(-3, 3, 32)[None]
    identity, norm = (
        ops.pack_linear(FloatWeights(torch.eye(32))),
        Norm(x.square().mean().sqrt().expand(32), None, 0),
    )
    got = ops.mlp(x, Mlp(norm, identity, identity, "quick_gelu"))
    torch.testing.assert_close(got, ACT2FN["quick_gelu"](x))
