"""Each Triton kernel against the reference in float32."""

import pytest
import torch

from cuda_ops import REFERENCE, TOLERANCES, agree, assert_near, each_tensor, layer, norm, values
from gpu import REAL, count_loads, open_gpu
from ragged import CASES, PAGE_SIZE, attend_row_by_row, causal, ragged_batch
from vlm_server.kernels.backend import NO_TOKEN
from vlm_server.kernels.batches import SamplingControls, SamplingTensors
from vlm_server.kernels.cuda import paged_attention
from vlm_server.kernels.cuda.backend import CudaBackend
from vlm_server.kernels.layers import Mlp, Norm

FP8 = torch.float8_e4m3fn


@pytest.fixture(params=TOLERANCES, ids=str)
def ops(request, monkeypatch):
    torch.manual_seed(0)
    return CudaBackend(request.param, open_gpu(monkeypatch), lambda: None)


@pytest.fixture
def exact_ops(monkeypatch):
    torch.manual_seed(0)
    return CudaBackend(torch.float32, open_gpu(monkeypatch), lambda: None)


def clamped(linear):
    return linear._replace(clamps=torch.tensor([-0.5, 0.75, -0.375, 0.25]))


def angles(rows, head_dim):
    turns = 10 * torch.randn(rows, head_dim // 2)
    return torch.cat([turns.cos(), turns.sin()], 1)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("norm_width", "norm_bias", "bias", "residual"),
    [
        (0, False, False, False),
        (0, False, False, True),
        (1100, False, True, True),
        (1100, True, True, False),
        (275, False, False, False),
    ],
)
def test_linear(ops, rows, norm_width, norm_bias, bias, residual):
    x = values(ops, rows, 1100) + 1
    input_norm = norm(ops, norm_width, norm_bias) if norm_width else None
    added = values(ops, rows, 10) if residual else None
    agree(ops, "linear", x, layer(ops, 1100, 10, bias), input_norm, added)


@pytest.mark.parametrize(
    ("activation", "rows", "width", "bias"),
    [
        ("gated_silu", 1, 22, False),
        ("gated_silu", 1, 22, True),
        ("gated_silu", 3, 1030, False),
        ("gated_gelu_tanh", 1, 22, False),
        ("gated_gelu_tanh", 3, 1030, False),
        ("gelu", 2, 1030, True),
        ("gelu_tanh", 2, 1030, True),
        ("quick_gelu", 2, 1030, True),
    ],
)
def test_mlp(ops, activation, rows, width, bias):
    gated = activation.startswith("gated")
    up, down = layer(ops, 24, width * (1 + gated), bias), layer(ops, width, 24, bias)
    x = values(ops, rows, 24)
    agree(ops, "mlp", x, Mlp(norm(ops, 24, not gated), up, down, activation), x)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("has_own_gate", [False, True])
def test_mlp_with_clamps(ops, rows, has_own_gate):
    up, down = clamped(layer(ops, 24, 22 if has_own_gate else 44, False)), layer(ops, 22, 24, False)
    gate = layer(ops, 24, 22, False) if has_own_gate else None
    mlp = Mlp(norm(ops, 24), up, clamped(down), "gated_gelu_tanh", gate)
    agree(ops, "mlp", values(ops, rows, 24), mlp)


def test_a_trailing_norm(ops):
    agree(ops, "normalize", values(ops, 3, 72), norm(ops, 24), values(ops, 3, 72), 0.7)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_float32_norm_weight(ops, rows):
    input_norm = Norm(1 + torch.randn(24), None, 1e-2)
    agree(ops, "linear", values(ops, rows, 24), layer(ops, 24, 10, False), input_norm)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotary_dim", "norms"),
    [(8, 2, 128, 128, 2), (9, 3, 80, 80, 0), (6, 1, 256, 64, 2), (2, 1, 512, 512, 3)],
)
def test_rotate_and_cache(ops, heads, kv_heads, dim, rotary_dim, norms):
    qkv, cache = values(ops, 3, (heads + 2 * kv_heads) * dim), values(ops, 4, 2, kv_heads, 16, dim)
    head_norms = tuple(norm(ops, dim, eps=n + 1e-2) for n in range(norms)) or None
    slots, rotations = torch.tensor([47, 16, 63], dtype=torch.int32), angles(3, rotary_dim)
    ours, theirs = agree(ops, "rotate_and_cache", qkv, head_norms, rotations, cache, slots)
    assert_near(ops, ours[3], theirs[3])


def check_paged_attention(ops, paged, heads, kv_heads, dim):
    queries = values(ops, len(paged.slots), heads * dim)
    cache = values(ops, paged.page_table.numel(), 2, kv_heads, PAGE_SIZE, dim)
    got = ops.paged_attention(*each_tensor(ops.place, (queries, cache, paged)), 0.1)
    right = attend_row_by_row(queries, cache, paged, 0.1)
    assert_near(ops, got[: len(right)], right)


@pytest.mark.parametrize("case", CASES)
def test_paged_attention(ops, case):
    """A token's three heads can straddle two blocks."""
    sequences, guarantees = CASES[case]
    check_paged_attention(ops, ragged_batch(sequences, padding=3, **guarantees), 3, 1, 64)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(8, 2, 128), (9, 3, 80)])
@pytest.mark.parametrize("tokens", [1, 6])
def test_paged_attention_without_splits(ops, tokens, heads, kv_heads, dim):
    paged = ragged_batch([causal(5, 5 + tokens), causal(31, 32)], 2, max_query_len=tokens)
    check_paged_attention(ops, paged, heads, kv_heads, dim)


LONG_AND_SHORT = {
    "decode": ([causal(9, 10), causal(1199, 1200), [], causal(300, 301)], 1),
    "draft tokens": ([causal(700, 707), causal(0, 2), [(n - 600, n) for n in (900, 901)]], 7),
    "a decode row beside prompts": ([causal(1100, 1101), causal(0, 9), causal(1050, 1075)], None),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", LONG_AND_SHORT)
def test_paged_attention_splits_long_sequences(ops, case, monkeypatch):
    monkeypatch.setattr(paged_attention, "MERGE_TILE", 4 * 32)  # so that a merge takes several
    sequences, max_query_len = LONG_AND_SHORT[case]
    paged = ragged_batch(sequences, 75, padding=2, max_query_len=max_query_len)
    check_paged_attention(ops, paged, 6, 2, 24)


@pytest.mark.skipif(REAL, reason="counts the interpreter's loads")
@pytest.mark.parametrize("window", [None, 100])
def test_programs_share_the_keys_evenly_and_read_each_once(exact_ops, monkeypatch, window):
    monkeypatch.setattr(paged_attention, "DECODE_PROGRAMS", 16)
    lengths = [200] * 7 + [4000]
    bounds = [(n - window if window else 0, n) for n in lengths]
    paged = ragged_batch([[each] for each in bounds], 250, padding=8, max_query_len=1)
    cache = torch.zeros(2000, 2, 1, PAGE_SIZE, 16)
    loads = count_loads(monkeypatch, cache)
    exact_ops.paged_attention(torch.zeros(16, 16), cache, paged, 1.0)
    assert loads.total() == 2 * 16 * sum(end - start for start, end in bounds)
    assert max(loads.values()) <= 2 * loads.total() / 16


@pytest.mark.parametrize("dim", [256, 512])
def test_paged_attention_with_wide_heads(ops, dim):
    window = [(n - 20, n + 1) for n in range(30, 50)]
    check_paged_attention(ops, ragged_batch([window, causal(31, 32)], 4), 2, 1, dim)


def four_tokens_in_page_one():
    return ragged_batch([causal(0, 4)], 1)._replace(page_table=torch.ones(1, 1).int())


@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_fp8_cache_is_clamped_written_and_read(ops, as_bytes):
    ops.has_fp8 &= not as_bytes
    qkv, rotations = values(ops, 5, 4 * 32), angles(5, 32)
    qkv[0, -1], slots = 1000, torch.arange(16, 21, dtype=torch.int32)
    ours, theirs = (each.new_kv_cache(2, 1, 16, 32, FP8) for each in (ops, REFERENCE))
    ops.rotate_and_cache(ops.place(qkv), None, ops.place(rotations), ours, ops.place(slots))
    REFERENCE.rotate_and_cache(qkv.float(), None, rotations, theirs, slots)
    torch.testing.assert_close(ours.cpu().view(FP8).float(), theirs.float(), rtol=0, atol=0)
    queries, paged = values(ops, 4, 64), four_tokens_in_page_one()
    got = ops.paged_attention(ops.place(queries), ours, each_tensor(ops.place, paged), 0.2)
    assert_near(ops, got, REFERENCE.paged_attention(queries.float(), theirs, paged, 0.2))


def test_a_gpu_without_fp8_rounds_as_torch_does(exact_ops):
    """Stores every FP8 value, each midpoint between two, and the floats next to those."""
    exact_ops.has_fp8 = False
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    middles = torch.cat([(exact[1:] + exact[:-1]) / 2, exact[:1], exact[:1]])
    near = [middles.nextafter(torch.tensor(towards)) for towards in (0.0, 500.0)]
    v = torch.cat([exact, exact[:1], middles, *near]) * torch.tensor([[1], [-1]])
    cache = exact_ops.new_kv_cache(1, 1, 2, 512, FP8)
    inputs = v.repeat(1, 3), angles(2, 512), torch.arange(2, dtype=torch.int32)
    qkv, rotations, slots = each_tensor(exact_ops.place, inputs)
    exact_ops.rotate_and_cache(qkv, None, rotations, cache, slots)
    assert torch.equal(cache[0, 1, 0].cpu().view(FP8).float(), v.to(FP8).float())


def test_nan_reaches_its_own_sequence_and_not_the_pages_next_owner(ops):
    cache = ops.zeros(2, 2, 1, 16, 32, dtype=ops.dtype)
    paged = each_tensor(ops.place, four_tokens_in_page_one())

    def attend(qkv, slots):
        turns, slots = ops.place(angles(4, 32)), ops.place(torch.tensor(slots, dtype=torch.int32))
        queries = ops.rotate_and_cache(ops.place(qkv), None, turns, cache, slots)
        return ops.paged_attention(queries, cache, paged, 0.2)

    spoilt = values(ops, 4, 96)
    spoilt[2] = torch.nan
    assert attend(spoilt, [16, 17, 18, 19]).isnan().any(1).tolist() == [False, False, True, True]
    assert attend(values(ops, 4, 96), [16, 17, 0, 0])[:2].isfinite().all()


@pytest.mark.parametrize(
    ("dim", "rotated", "normed"), [(72, True, False), (64, False, False), (8, True, True)]
)
def test_packed_attention(ops, dim, rotated, normed):
    runs = [(0, 4), (4, 150), (150, 164)]
    bounds = torch.tensor([run for run in runs for _ in range(*run)], dtype=torch.int32)
    rotations = angles(164, dim) if rotated else None
    norms = tuple(norm(ops, dim) for _ in "qkv") if normed else None
    qkv = values(ops, 164, 3 * 2 * dim)
    agree(ops, "packed_attention", qkv, 2, rotations, bounds, "bf16", norms)


def sample(ops, logits, controls, bias=None, seen=None):
    """Returns our ids and log-probabilities, and then the reference's."""
    logits = logits.expand(len(controls), -1)
    bias = torch.zeros(logits.shape) if bias is None else bias.expand_as(logits)
    seen = torch.zeros(logits.shape) if seen is None else seen.expand_as(logits)
    sampling = SamplingTensors(
        torch.tensor(controls, dtype=torch.float32), bias, seen.to(torch.uint8)
    )
    ours = ops.sample(*each_tensor(ops.place, (logits, sampling)))
    return *(tensor.cpu() for tensor in ours), *REFERENCE.sample(logits, sampling)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {},
        {"temperature": 0.3, "min_p": 0.02},
        {"top_k": 20},
        {"top_k": 5000},  # more than there are lanes
        {"top_p": 0.7},
        {"top_p": 0},
        {"temperature": 9, "top_p": 0.95},  # more mass than the lanes' best tokens have
        {"temperature": 2, "top_k": 30, "top_p": 0.8},
        {"temperature": 2, "top_p": 0.9, "min_p": 0.3},
        {"repetition_penalty": 1.7, "has_penalties": 1, "top_k": 9},
    ],
    ids=str,
)
def test_the_same_noise_draws_the_same_token(exact_ops, options):
    control, logits = SamplingControls(**{"temperature": 1} | options), 3 * torch.randn(9001)
    logits[[7, 7 + 4096]] = logits.max()  # a tie, in one lane
    bias = control.has_penalties * torch.randn(9001)
    seen = control.has_penalties * (torch.rand(9001) < 0.5)
    controls = [control._replace(noise=noise) for noise in (0, 0.37, 0.81, 0.997)]
    ids, _, right, _ = sample(exact_ops, logits, controls, bias, seen)
    assert ids[:, 0].tolist() == right[:, 0].tolist()


def test_logprobs_of_drawn_forced_and_likeliest_tokens(ops):
    logits, bias = values(ops, 5000, scale=3), torch.zeros(5000)
    bias[logits.argmax()] = -torch.inf
    controls = [
        SamplingControls(has_penalties=1, num_logprobs=21, forced_token=n) for n in (-1, 4999)
    ]
    ids, logprobs, right_ids, right = sample(ops, logits, controls, bias)
    assert ids[:, 0].tolist() == right_ids[:, 0].tolist()
    assert len(set(ids[0, 1:].tolist())) == 20
    torch.testing.assert_close(logprobs, right)
    torch.testing.assert_close(logprobs, logits.float().log_softmax(0)[ids])


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_logits_that_are_not_numbers_give_no_token(exact_ops, fault):
    logits = torch.randn(100).index_fill(0, torch.tensor(60), fault)
    controls = [SamplingControls(), SamplingControls(temperature=1, top_p=0.5, num_logprobs=3)]
    assert sample(exact_ops, logits, controls)[0][:, 0].tolist() == [NO_TOKEN] * 2
