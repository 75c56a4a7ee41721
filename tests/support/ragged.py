"""Builds ragged batches for tests of `paged_attention`, and computes their results row by row."""

import itertools

import torch

from vlm_server.kernels.batches import PagedBatch

PAGE_SIZE = 16


def causal(start, end):
    """Returns the key bounds of the tokens from `start` to `end`."""
    return [(0, index + 1) for index in range(start, end)]


# Each case lists the key bounds of each sequence's rows, and the graph's static guarantees.
CASES = {
    "decode": ([causal(n, n + 1) for n in (0, 63, 64, 191)], {"max_query_len": 1}),
    "draft tokens": ([causal(30, 34), causal(5, 6), causal(70, 72), []], {"max_query_len": 4}),
    "one prompt": ([causal(0, 50)], {}),
    "after a prefix": ([causal(100, 140)], {}),
    "prompts and decode rows": (
        [causal(40, 41), [], causal(0, 37), causal(14, 32), causal(0, 1), []],
        {"max_total_pages": 12},
    ),
    "windows": (
        [[(n - 20, n + 1) for n in range(130, 160)], [(3, 9)]],
        {"max_total_pages": 12},
    ),
    "a two-way span": ([causal(0, 3), [*causal(9, 12), *[(0, 20)] * 8, (0, 21)]], {}),
}


def ragged_batch(sequences, table_width=12, padding=0, **guarantees):
    """Gives each sequence its own shuffled pages. Padding rows get bounds that fit no sequence."""
    bounds = [*itertools.chain(*sequences), *[(0, table_width * PAGE_SIZE)] * padding]
    table = torch.randperm(len(sequences) * table_width).view(-1, table_width)
    query_starts = torch.tensor([0, *itertools.accumulate(map(len, sequences))])
    tensors = torch.zeros(len(bounds)), table, query_starts, torch.tensor(bounds)
    return PagedBatch(*(tensor.int() for tensor in tensors), **guarantees)


def attend_row_by_row(queries, cache, paged, scale):
    """Returns the real rows' results in float32, for a cache in the reference's layout."""
    results = []
    for pages, rows in zip(paged.page_table, itertools.pairwise(paged.query_starts), strict=True):
        k, v = torch.cat(list(cache[pages].float()), 2)  # each [kv_heads, context, head_dim]
        for row in range(*rows):
            keys = slice(*paged.key_bounds[row])
            q = queries[row].float().view(len(k), -1, k.shape[2])
            results.append(((scale * q @ k[:, keys].mT).softmax(2) @ v[:, keys]).flatten())
    return torch.stack(results)
