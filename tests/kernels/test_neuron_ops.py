"""The Neuron back end's ops, with stand-ins for the device and the kernels."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.activations import ACT2FN

import trainium
from ragged import CASES, PAGE_SIZE, attend_row_by_row, causal, ragged_batch
from vlm_server.kernels.layers import Experts, FloatWeights, LowRank, Mlp, Norm
from vlm_server.kernels.neuron.limits import NkiLimits
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.settings.devices import NKI_SWITCHES
from vlm_server.settings.neuron import FP8_FLAG

FP8 = torch.float8_e4m3fn


@pytest.fixture
def backend(monkeypatch):
    trainium.use_fake_sdk(monkeypatch)
    from vlm_server.kernels.neuron.backend import NeuronBackend

    torch.manual_seed(0)
    return lambda kernels=NKI_SWITCHES, cores=2: NeuronBackend(
        NkiLimits(frozenset(kernels), "bfloat16", cores), lambda: None
    )


@pytest.fixture
def ops(backend):
    return backend()


def with_kernels(op, *inputs):
    """Returns an op's result, and how often it called each NKI kernel."""
    from torch_neuronx.nki_hop import CALLS

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.nki.launch.default:
                counts[CALLS[args[1]].kernel] += 1
            return op(*args, **(kwargs or {}))

    counts = Counter()
    with Counting():
        return op(*inputs), counts


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu"])
def test_the_mlp_kernel_applies_the_layers_activation(ops, activation):
    identity = ops.pack_linear(FloatWeights(torch.eye(256)))
    norm = Norm(torch.full([256], 2.0).bfloat16(), None, 0)
    x = torch.tensor([[1.0, -1.0] * 128] * 2).bfloat16()
    got = ops.mlp(x, Mlp(norm, identity, identity, activation))
    name = activation.replace("gelu_tanh", "gelu_pytorch_tanh")
    assert torch.equal(got, ACT2FN[name](2 * x.float()).bfloat16())


@pytest.mark.parametrize("clamps", [None, torch.tensor([-1, 0.5, -0.25, 0.5])])
def test_geglu_with_a_float32_norm_takes_the_kernels_unless_it_clamps(ops, clamps):
    up, down = (FloatWeights(torch.randn(n, 256).bfloat16() / 16) for n in (512, 256))
    x, norm = torch.randn(2, 256).bfloat16(), Norm(1 + torch.randn(256) / 4, None, 1e-6)

    def both_ops(ops):
        first, second = ops.pack_linear(up, gated=True), ops.pack_linear(down)
        mlp = Mlp(norm, first._replace(clamps=clamps), second, "gated_gelu_tanh")
        qkv = ops.qkv(x.to(ops.dtype), second._replace(clamps=clamps), norm)
        return torch.cat([qkv, ops.mlp(x.to(ops.dtype), mlp)]).float()

    got, kernels = with_kernels(both_ops, ops)
    assert kernels == ({"qkv": 1, "mlp": 1} if clamps is None else {})
    torch.testing.assert_close(got, both_ops(ReferenceBackend(torch.float32)), atol=0.03, rtol=0)


@pytest.mark.parametrize("is_layer_norm", [True, False])
def test_the_kernels_fuse_a_norm_and_biases(ops, is_layer_norm):
    x, weight, bias = torch.randn(4, 256), 1 + torch.randn(256) / 4, torch.randn(256) / 4
    up, down = (FloatWeights(torch.randn(n, 256) / 16, torch.randn(n) / 4) for n in (512, 256))

    def both_ops(ops):
        norm = Norm(weight.to(ops.dtype), bias.to(ops.dtype) if is_layer_norm else None, 1e-6)
        first, second = ops.pack_linear(up, gated=True), ops.pack_linear(down)
        mlp, rows = Mlp(norm, first, second, "gated_silu"), x.to(ops.dtype)
        return torch.cat([ops.qkv(rows, second, norm), ops.mlp(rows, mlp)]).float()

    got, kernels = with_kernels(both_ops, ops)
    assert kernels == {"qkv": 1, "mlp": 1}
    torch.testing.assert_close(got, both_ops(ReferenceBackend(torch.float32)), atol=0.03, rtol=0)


@pytest.mark.parametrize("adapted", ["up", "down"])
def test_an_adapter_is_applied_where_a_kernel_would_fit(ops, adapted):
    layers = {"up": FloatWeights(torch.randn(256, 256) / 16)}
    layers["down"] = FloatWeights(torch.randn(256, 256) / 16)
    x, update = torch.randn(2, 256), LowRank(torch.randn(4, 256) / 16, torch.randn(256, 4) / 2)

    def both_ops(ops):
        packed = {name: ops.pack_linear(weights) for name, weights in layers.items()}
        lora = ops.pack_lora([update], False, torch.tensor([1, 0], dtype=torch.int32))
        packed[adapted] = packed[adapted]._replace(lora=lora)
        norm = Norm(torch.ones(256, dtype=ops.dtype), None, 1e-6)
        mlp, rows = Mlp(norm, *packed.values(), "gelu"), x.to(ops.dtype)

        def both(rows):
            return torch.cat([ops.qkv(rows, packed[adapted], norm), ops.mlp(rows, mlp)]).float()

        return ops.compile(both, rows)(rows)

    got = both_ops(ops)
    torch.testing.assert_close(got, both_ops(ReferenceBackend(torch.float32)), atol=0.05, rtol=0)


@pytest.mark.parametrize("switches", [["attention"], []])
def test_a_vision_bucket_is_padded_for_the_attention_kernel(backend, switches):
    qkv = torch.randn(135, 96).bfloat16()
    bounds = torch.tensor([(0, 99)] * 99 + [(99, 135)] * 36, dtype=torch.int32)
    got, kernels = with_kernels(backend(switches).packed_attention, qkv, 2, None, bounds)
    right = ReferenceBackend(torch.float32).packed_attention(qkv.float(), 2, None, bounds)
    assert kernels["attention_cte"] == len(switches)
    torch.testing.assert_close(got.float(), right, atol=0.02, rtol=0)


def filled_caches(ops, pages, kv_heads, dim, dtype=torch.bfloat16):
    """Returns the back end's cache and the reference's, after the same writes."""
    slots = torch.arange(pages * PAGE_SIZE, dtype=torch.int32)
    qkv = torch.randn(len(slots), 3 * kv_heads * dim).bfloat16()
    unturned, caches = torch.tensor([[1.0, 0.0]]), []
    for each in ops, ReferenceBackend(torch.bfloat16):
        caches.append(each.new_kv_cache(pages, kv_heads, PAGE_SIZE, dim, dtype))
        each.rotate_and_cache(qkv, None, unturned, caches[-1], slots)
    return caches


def check_attention(ops, paged, heads, kv_heads, dim, dtype=torch.bfloat16):
    cache, reference = filled_caches(ops, paged.page_table.numel(), kv_heads, dim, dtype)
    queries = torch.randn(len(paged.slots), heads * dim).bfloat16()
    got, kernels = with_kernels(ops.paged_attention, queries, cache, paged, dim**-0.5)
    right = attend_row_by_row(queries, reference, paged, dim**-0.5)
    torch.testing.assert_close(got[: len(right)].float(), right, atol=0.02, rtol=0)
    return kernels


@pytest.mark.parametrize("switches", [NKI_SWITCHES, []])
@pytest.mark.parametrize("case", CASES)
def test_paged_attention(backend, case, switches):
    sequences, guarantees = CASES[case]
    paged = ragged_batch(sequences, padding=3, **guarantees)
    kernels = check_attention(backend(switches), paged, 6, 2, 32)
    assert kernels == ({"decode_attention": 1} if switches and paged.max_query_len else {})


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "cores", "calls"),
    [
        (2, 1, 128, torch.bfloat16, 1, 1),
        (3, 1, 256, FP8, 2, 1),
        (2, 1, 512, torch.bfloat16, 2, 1),
        (60, 2, 16, FP8, 2, 3),
        (2, 1, 192, FP8, 2, 0),
    ],
)
def test_decode_attention_in_windows(backend, heads, kv_heads, dim, dtype, cores, calls):
    windows = [[(0, 1)], [(7, 8)], [(20, 33)], [(15, 48)], [(0, 64)]]
    paged = ragged_batch(windows, table_width=4, max_query_len=1)
    kernels = check_attention(backend(cores=cores), paged, heads, kv_heads, dim, dtype)
    assert kernels["decode_attention"] == calls


def test_decode_attention_at_the_end_of_a_table_that_needs_no_padding(ops):
    paged = ragged_batch([causal(2047, 2048)], table_width=128, max_query_len=1, is_causal=True)
    assert check_attention(ops, paged, 2, 1, 32) == {"decode_attention": 1}


@pytest.mark.parametrize("is_causal", [True, False])
def test_only_a_causal_prompt_takes_the_prefill_kernel(ops, is_causal):
    bounds = causal(40, 140) if is_causal else [(n, n + 50) for n in range(100)]
    paged = ragged_batch([bounds], padding=28, is_causal=is_causal)
    assert check_attention(ops, paged, 4, 2, 32, FP8)["attention_cte"] == is_causal


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_nan_spoils_no_earlier_row_and_an_fp8_cache_saturates_at_240(ops, monkeypatch, dtype):
    monkeypatch.setenv("NEURON_CC_FLAGS", FP8_FLAG)
    cache, unturned = ops.new_kv_cache(1, 1, PAGE_SIZE, 32, dtype), torch.tensor([[1.0, 0.0]])
    paged = ragged_batch([causal(0, 3)], table_width=1, max_query_len=3)
    paged = paged._replace(slots=torch.arange(3, dtype=torch.int32))

    def layer(qkv, paged):
        queries = ops.rotate_and_cache(qkv, None, unturned, cache, paged.slots)
        return ops.paged_attention(queries, cache, paged, 1.0)

    qkv = torch.tensor([[300.0], [300.0], [torch.nan]]).repeat(1, 96).bfloat16()
    got = ops.compile(layer, qkv, paged)(qkv, paged)
    assert (got[:2] == (240 if dtype == FP8 else 300)).all()
    assert dtype == FP8 or got[2].isnan().all()


def experts_of(ops, count, hidden_size, inner_size, top_k):
    torch.manual_seed(1)
    shapes = (count, hidden_size), (2 * count * inner_size, hidden_size)
    router, up = (FloatWeights(torch.randn(x).bfloat16() / hidden_size**0.5) for x in shapes)
    down = FloatWeights(torch.randn(count * hidden_size, inner_size).bfloat16() / inner_size**0.5)
    norm = Norm(torch.ones(hidden_size, dtype=ops.dtype), None, 1e-6)
    packed = ops.pack_linear(router), *ops.pack_experts(up, down, "bf16")
    return Experts(norm, *packed, top_k, expert_scales=torch.rand(count) + 0.5)


@pytest.mark.parametrize(
    ("rows", "hidden_size", "expected"),
    [
        (1, 256, {"experts": 1}),
        (16, 256, {"experts": 1}),
        (200, 512, {"experts": 2}),
        (700, 512, {"experts_in_blocks": 1}),
        (16, 128, {}),
    ],
)
def test_experts(ops, rows, hidden_size, expected):
    x, reference = torch.randn(rows, hidden_size).bfloat16(), ReferenceBackend(torch.bfloat16)
    x[: rows // 2] = x[0]  # so that an expert fills more than a block
    got, kernels = with_kernels(ops.experts, x, experts_of(ops, 8, hidden_size, 128, 2), x)
    right = reference.experts(x, experts_of(reference, 8, hidden_size, 128, 2), x)
    assert kernels == expected
    torch.testing.assert_close(got, right, atol=0.07, rtol=0)


def test_rows_of_nan_spoil_no_other_rows_experts(ops):
    x, layer = torch.randn(700, 512).bfloat16(), experts_of(ops, 8, 512, 128, 2)
    graph = ops.compile(ops.experts, x, layer)
    clean, x[:600] = graph(x, layer), torch.nan
    got = graph(x, layer)
    assert got[:600].isnan().all()
    torch.testing.assert_close(got[600:], clean[600:], atol=0.01, rtol=0)
