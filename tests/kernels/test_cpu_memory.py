"""Where the native back end puts what it allocates."""

from collections import Counter

import pytest
import torch

from vlm_server.kernels.memory import HUGE_PAGE


def test_layers_caches_reach_fresh_huge_pages_at_different_tokens(backends):
    ops = backends[0]
    caches = [ops.new_kv_cache(400, 3, 16, 64, ops.dtype) for _ in range(30)]
    tenths = Counter(cache.data_ptr() % HUGE_PAGE * 10 // HUGE_PAGE for cache in caches)
    assert max(tenths.values()) <= 4


def test_a_large_result_takes_the_place_of_one_that_is_gone(backends):
    ops, x = backends[0], torch.ones(1024, 1024)
    graph = ops.compile(ops.add, x, x)
    graph(x, x)
    padded = graph(0 * x, 0 * x, filled=(1, 2))
    assert padded[:512].eq(0).all()
    assert padded[512:].eq(2).all()  # fresh pages would be zero


def test_a_view_keeps_a_large_result_from_being_overwritten(backends):
    ops, x = backends[0], torch.ones(1024, 1024)
    graph = ops.compile(ops.add, x, x)
    rows = [graph(x, count * x)[-1] for count in range(4)]
    assert [row.unique().item() for row in rows] == [1, 2, 3, 4]


def test_a_larger_result_outgrows_the_buffer_of_a_smaller(backends):
    ops = backends[0]
    for rows in (1024, 3072, 512):
        x = torch.randn(rows, 1024)
        assert torch.equal(ops.compile(ops.add, x, x)(x, x), 2 * x)


def test_a_bound_graph_does_not_keep_the_buffer_of_a_larger_result(backends):
    ops, picture, prompt = backends[0], torch.ones(4096, 1024), torch.ones(512, 1024)
    encode = ops.compile(ops.add, picture, picture)
    buffer = encode(picture, picture).data_ptr()
    kept = ops.compile(ops.add, prompt, prompt).bind(prompt, prompt)((1, 1))
    assert kept.data_ptr() != buffer
    assert encode(picture, picture).data_ptr() == buffer
    assert kept.eq(2).all()


def test_rows_are_copied_within_both_tensors(backends):
    to, rows = torch.zeros(4, 3), torch.arange(15.0).view(5, 3)
    copy = backends[0].row_copier(to)
    copy(1, rows, 3, 2)
    assert to[:, 0].tolist() == [0, 9, 12, 0]
    for at, first, count in (3, 0, 2), (0, 4, 2), (-1, 0, 1), (0, -1, 1), (0, 0, -1):
        with pytest.raises(IndexError):
            copy(at, rows, first, count)
    for other in rows.int(), rows.view(3, 5):
        with pytest.raises(TypeError):
            copy(0, other, 0, 1)
