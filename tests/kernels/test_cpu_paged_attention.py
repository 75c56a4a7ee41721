"""The native kernels' KV cache and paged attention, against float64 and the reference ops."""

import itertools

import pytest
import torch

from cpu_kernels import ROUNDED, check, ints, norm, paged_batch, rotations
from vlm_server.kernels.cpu.backend import CpuBackend

FP8 = torch.float8_e4m3fn
CONTEXT = 1584  # a multiple of both page sizes, and more than three splits


def causal(start, end, window=CONTEXT):
    return [(max(0, token + 1 - window), token + 1) for token in range(start, end)]


# Each batch lists the key bounds of each sequence's rows.
BATCHES = {
    "decode": [causal(n, n + 1) for n in (0, 15, 255, 256, CONTEXT - 1)],
    "draft tokens": [causal(253, 259), causal(3, 4), causal(700, 704)],
    "decode rows and prompts": [causal(600, 601), causal(0, 16), causal(200, 300), causal(9, 10)],
    "empty sequences": [[], causal(0, 5), [], [], causal(300, 302), []],
    "windows": [causal(240, 320, 40), causal(700, 701, 100), causal(500, 530, 1)],
    "two-way span": [[*causal(240, 245), *[(0, 275)] * 30, *causal(275, 280)]],
    "any order": [[(600, 610), (0, 3), (255, 257), (512, CONTEXT), (256, 512), (17, 18)]],
}
each_batch = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)


class FilledCache:
    """A KV cache that holds random keys and values for some sequences, in shuffled pages."""

    def __init__(self, ops, sequences, kv_heads=2, head_dim=32, page_size=16, dtype=torch.bfloat16):
        torch.manual_seed(0)
        pages = sequences * CONTEXT // page_size
        self.ops, self.page_table = ops, ints(1 + torch.randperm(pages)).view(sequences, -1)
        self.cache = ops.new_kv_cache(1 + pages, kv_heads, page_size, head_dim, dtype)
        self.cache.fill_(torch.nan)  # page 0 stays so
        self.kv = torch.randn(sequences, CONTEXT, 2, kv_heads, head_dim).to(dtype).float()
        slots = ints(self.page_table[:, :, None] * page_size + torch.arange(page_size)).flatten()
        qkv = torch.cat([torch.zeros(len(slots), head_dim), self.kv.view(len(slots), -1)], 1)
        no_rotation = (torch.arange(head_dim) < head_dim // 2).float().repeat(len(slots), 1)
        inputs = qkv, None, no_rotation, self.cache, slots
        ops.compile(ops.rotate_and_cache, *inputs)(*inputs)

    def attend(self, queries, batch, scale=0.2, filled=(1, 1)):
        """Rows of `queries` beyond the batch's are padding, with bounds that must not be read."""
        bounds = [pair for sequence in batch for pair in sequence]
        bounds += [(1 << 29, 1 << 30)] * (len(queries) - len(bounds))
        starts = itertools.accumulate(map(len, batch), initial=0)
        paged = paged_batch(self.page_table, ints([*starts]), ints(bounds))
        inputs = queries, self.cache, paged, scale
        return self.ops.compile(self.ops.paged_attention, *inputs)(*inputs, filled=filled)

    def expected(self, queries, batch, scale=0.2):
        results = []
        for query, (sequence, (first, end)) in zip(queries, rows_of(batch), strict=True):
            keys, values = self.kv[sequence, first:end].double().permute(1, 2, 0, 3)
            heads = query.double().view(len(keys), -1, keys.shape[-1])
            results.append(((scale * heads @ keys.mT).softmax(-1) @ values).flatten())
        return torch.stack(results).float()


def rows_of(batch):
    return [(index, bounds) for index, sequence in enumerate(batch) for bounds in sequence]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=ROUNDED * expected.abs().max().item())


@each_batch
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "dtype"),
    [(6, 2, 64, 16, torch.bfloat16), (5, 1, 48, 48, torch.bfloat16), (2, 2, 32, 16, FP8)],
)
def test_each_row_attends_to_its_own_keys(
    variant, batch, heads, kv_heads, head_dim, page_size, dtype
):
    cache = FilledCache(CpuBackend(variant, 3), len(batch), kv_heads, head_dim, page_size, dtype)
    queries = torch.randn(len(rows_of(batch)), heads * head_dim)
    assert_close(cache.attend(queries, batch), cache.expected(queries, batch))


@each_batch
@pytest.mark.parametrize("scale", [0.2, 8.0], ids=["flat", "sharp"])
def test_a_row_has_the_same_bits_alone_and_in_a_ragged_batch(variant, batch, scale):
    cache = FilledCache(CpuBackend(variant, 2), len(batch))
    queries = torch.randn(len(rows_of(batch)), 6 * 32)
    together = cache.attend(queries, batch, scale)
    for row, (sequence, bounds) in enumerate(rows_of(batch)):
        alone = [[bounds] if index == sequence else [] for index in range(len(batch))]
        assert torch.equal(cache.attend(queries[row : row + 1], alone, scale)[0], together[row])


@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "dtype"),
    [(1, 512, torch.bfloat16), (1, 512, FP8), (3, 256, torch.bfloat16)],
)
def test_wide_heads_with_a_window_and_a_two_way_span(variant, kv_heads, head_dim, dtype):
    cache = FilledCache(CpuBackend(variant, 3), 1, kv_heads, head_dim, dtype=dtype)
    span = [(first, 530) for first, _ in causal(505, 530, 300)]
    batch = [[*causal(500, 505, 300), *span, *causal(530, 535, 300)]]
    queries = torch.randn(35, 4 * kv_heads * head_dim) / head_dim**0.5
    assert_close(cache.attend(queries, batch, 1.0), cache.expected(queries, batch, 1.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("scale", [0.2, 8.0], ids=["flat", "sharp"])
def test_threads_that_share_a_heads_keys_give_the_same_bits(variant, dtype, scale):
    batch = [[*causal(510, 514), (600, 700)], [], causal(815, 816, 400), causal(9, 10)]
    one, many = (FilledCache(CpuBackend(variant, n), 4, 1, dtype=dtype) for n in (1, 5))
    queries = torch.randn(7, 4 * 32).bfloat16().float()
    shared = many.attend(queries, batch, scale)
    assert torch.equal(shared, one.attend(queries, batch, scale))
    assert_close(shared, many.expected(queries, batch, scale))


@each_batch
def test_any_number_of_threads_gives_the_same_bits(variant, batch):
    one, *others = (FilledCache(CpuBackend(variant, n), len(batch), 3) for n in (1, 2, 7, 32))
    queries = torch.randn(len(rows_of(batch)), 9 * 32)
    for cache in others:
        assert torch.equal(cache.attend(queries, batch), one.attend(queries, batch))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (2, 2, 128), (5, 1, 48)])
@pytest.mark.parametrize("page_size", [16, 48])
@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_cached_attention_in_chunks(
    backends, heads, kv_heads, head_dim, page_size, normalised, fp8
):
    norms = (norm(head_dim, False), norm(head_dim, False)) if normalised else None
    table = ints(torch.randperm(60)).view(2, 30)
    caches = {
        ops: ops.new_kv_cache(60, kv_heads, page_size, head_dim, FP8 if fp8 else ops.dtype)
        for ops in backends
    }
    caches[backends[0]].fill_(torch.nan)  # what a page's last owner left must not matter

    def make(ops):
        def attend(qkv, rope, paged):
            queries = ops.rotate_and_cache(qkv, norms, rope, caches[ops], paged.slots)
            return ops.paged_attention(queries, caches[ops], paged, head_dim**-0.5)

        return attend

    start = 0
    for tokens in (1, 20, 1, 260, 1, 1):
        places = torch.arange(start, start + tokens)
        slots = ints(table[:, places // page_size] * page_size + places % page_size).flatten()
        qkv = torch.randn(2 * tokens, (heads + 2 * kv_heads) * head_dim)
        rope = rotations(2 * tokens, head_dim)
        bounds = ints([[0, place + 1] for place in places.tolist()] * 2)
        paged = paged_batch(table, ints([0, tokens, 2 * tokens]), bounds, slots)
        check(backends, make, qkv, rope, paged, error=ROUNDED)
        start += tokens


def test_an_fp8_cache_gives_back_what_torch_would_round_to(variant):
    ops, exact = CpuBackend(variant, 2), torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties, huge = (exact[1:] + exact[:-1]) / 2, torch.tensor([449, 1e9, torch.inf])
    values = torch.cat([exact, ties, huge, ties * 1.001, ties * 0.999, torch.zeros(4)])
    values = torch.cat([values, -values]).view(-1, 64)
    cache, pages = ops.new_kv_cache(16, 1, 16, 64, FP8), ints(torch.arange(16))

    def attend(qkv, rope, paged):  # each row attends only to itself
        queries = ops.rotate_and_cache(qkv, None, rope, cache, paged.slots)
        return ops.paged_attention(queries, cache, paged, 1.0)

    qkv = torch.cat([torch.zeros(16, 128), values], 1)
    paged = paged_batch(pages[:, None].clone(), ints(range(17)), ints([[0, 1]] * 16), 16 * pages)
    inputs = qkv, rotations(16, 64), paged
    assert torch.equal(
        ops.compile(attend, *inputs)(*inputs), values.clamp(-448, 448).to(FP8).float()
    )


@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(256, 64), (512, 512), (32, 8)])
def test_caching_with_a_value_norm_and_partial_rotation(backends, head_dim, rotary_dim):
    norms = tuple(norm(head_dim, False) for _ in range(3))

    def make(ops):
        cache = ops.new_kv_cache(3, 2, 16, head_dim, ops.dtype)

        def attend(qkv, rope, paged):
            queries = ops.rotate_and_cache(qkv, norms, rope, cache, paged.slots)
            return ops.paged_attention(queries, cache, paged, head_dim**-0.5)

        return attend

    paged = paged_batch(ints([[0, 1, 2]]), ints([0, 40]), ints(causal(0, 40)), ints(range(40)))
    qkv = 3 * torch.randn(40, 8 * head_dim)
    check(backends, make, qkv, rotations(40, rotary_dim), paged, error=ROUNDED)


def test_pages_outside_the_key_bounds_are_not_read(variant):
    cache, batch = FilledCache(CpuBackend(variant, 2), 1), [causal(400, 430, 100)]
    cache.page_table[:, : 301 // 16] = cache.page_table[:, 429 // 16 + 1 :] = 0
    queries = torch.randn(30, 64)
    assert_close(cache.attend(queries, batch), cache.expected(queries, batch))


def test_padding_rows_are_skipped(variant):
    cache, batch = FilledCache(CpuBackend(variant, 2), 2), [causal(5, 8), causal(40, 42)]
    queries = torch.randn(8, 64)
    expected = cache.expected(queries[:5], batch)
    assert_close(cache.attend(queries, batch)[:5], expected)
    batch[1][1] = 1 << 29, 1 << 30  # inside a sequence, but beyond the filled rows
    assert_close(cache.attend(queries, batch, filled=(4, 8))[:4], expected[:4])
    cache.attend(queries, [[], []])


def test_a_batch_that_the_kernel_would_misread_is_refused(variant):
    cache, queries = FilledCache(CpuBackend(variant, 1), 2), torch.randn(1, 64)
    with pytest.raises(ValueError, match="do not fit"):
        cache.attend(queries, [causal(0, 1)])
    with pytest.raises(ValueError, match="do not fit"):
        cache.attend(queries, [causal(0, 1), causal(0, 1)])
    with pytest.raises(ValueError, match="attention scale"):
        cache.attend(queries, [causal(0, 1), []], scale=0.0)
