"""Divides runs of rows among programs, when only the device knows the runs' lengths.

A run is a sequence's rows, or an expert's. A grid has as many programs as any step can need, and
the surplus ones return at once.
"""

import triton
import triton.language as tl


def max_tiles(num_rows: int, num_runs: int, longest_run: int, tile: int) -> int:
    """Returns the most tiles that the runs can need. Each may end in a partly filled one."""
    if_all_end_partly = (num_rows + min(num_runs, num_rows) * (tile - 1)) // tile
    return min(num_runs * -(-longest_run // tile), if_all_end_partly)


@triton.jit
def find_tile(
    starts: tl.tensor, num_runs: tl.tensor, index: tl.tensor, RUNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Returns the run of tile `index`, the tile's first row, and the run's end.

    `starts` is [num_runs + 1], and RUNS a power of two from `num_runs` up. A surplus tile's first
    row is not before that end.
    """
    runs = tl.arange(0, RUNS)
    begins = tl.load(starts + runs, runs < num_runs, 0)
    ends = tl.load(starts + runs + 1, runs < num_runs, 0)
    is_its_run, within = locate(tl.cdiv(ends - begins, TILE), index)
    return pick(runs, is_its_run), pick(begins, is_its_run) + within * TILE, pick(ends, is_its_run)


@triton.jit
def locate(counts: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Finds item `index` among runs of `counts` items.

    Returns a mask of its run, which is empty for a surplus item, and its index within that run.
    """
    ends = tl.cumsum(counts, 0)
    is_its_run = (ends - counts <= index) & (index < ends)
    return is_its_run, index - pick(ends - counts, is_its_run)


@triton.jit
def pick(values: tl.tensor, is_chosen: tl.tensor) -> tl.tensor:
    """Returns the one chosen value, or 0."""
    return tl.sum(tl.where(is_chosen, values, 0))
