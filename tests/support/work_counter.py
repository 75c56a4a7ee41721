"""Counts the bytes and the arithmetic of the ops and kernels that a runner launches.

The device's tensors are meta tensors, so a model of any size runs without its weights. What the
host uploads is remembered, because attention's work depends on the lengths in it.
"""

import contextlib
from collections import Counter
from itertools import pairwise

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

FREE = "empty", "new_empty", "empty_like", "_unsafe_view", "wait_tensor"
GATHERS = "index", "index_select", "gather", "embedding"
MULTIPROCESSORS = 132  # an H100's
MMA_ROWS = 16  # the fewest rows that a tensor core's instruction takes


def size_of(*values):
    """Sums the bytes of the tensors among `values`. A broadcast one counts what it stores."""
    tensors = (x for x in tree_leaves(values) if torch.is_tensor(x))
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


class WorkCounter(TorchDispatchMode):
    """An op reads each input and writes each result once. A gather moves only what it picks."""

    def __init__(self):
        super().__init__()
        self.work, self._uploaded, self._is_paused = Counter(), {}, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if not any(torch.is_tensor(x) and x.is_meta for x in tree_leaves((args, out))):
            return out
        if name in ("copy_", "_to_copy"):
            self._remember(out, args[name == "copy_"])
        if self._is_paused or op.is_view or name in FREE:
            return out
        if name in GATHERS:
            self.work["bytes"] += 2 * size_of(out)
        elif name == "index_put_":
            self.work["bytes"] += 2 * size_of(args[2])
        else:
            self.work["bytes"] += size_of(args[name == "copy_" :], out)
        if name == "addmm" and args[0].dim() == 2:  # torch first copies the addend to the result
            self.work["bytes"] += 2 * size_of(out)
        if formula := flop_registry.get(op.overloadpacket):
            self.work["operations"] += formula(*args, out_val=out, **(kwargs or {}))
        return out

    def _remember(self, target, source):
        if target.dtype == source.dtype == torch.int32 and target.is_meta:
            known = self._uploaded.get(source.untyped_storage()._cdata) if source.is_meta else None
            values = known[1] if known else None if source.is_meta else source.flatten().clone()
            # The tensor is kept, so that no other takes its storage's address.
            self._uploaded[target.untyped_storage()._cdata] = target, values

    def values_of(self, tensor):
        """Returns what the host uploaded to a tensor of integers, or to the one that it views."""
        _, values = self._uploaded[tensor.untyped_storage()._cdata]
        view = values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.numpy().astype(np.int64)

    @contextlib.contextmanager
    def paused(self):
        self._is_paused = True
        yield
        self._is_paused = False


class CountingGpu:
    device = torch.device("meta")

    def __init__(self):
        self.static_buffers = {}

    def capture(self, work):
        return work

    def upload(self, placed, host):
        placed.copy_(host)

    def download(self, *tensors):
        return lambda: [torch.ones(x.shape, dtype=x.dtype).tolist() for x in tensors]


def count_triton_kernels(counter, monkeypatch):
    """Makes a launch of a Triton kernel add its work to the counter, and do nothing else."""
    from triton.runtime.jit import KernelInterface

    def launch(kernel, *args, **options):
        given = dict(zip(kernel.arg_names, args, strict=False)) | options
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        with counter.paused():
            counter.work.update(KERNELS[name](given, counter.values_of))

    def launcher(kernel, grid):
        return lambda *args, **options: launch(kernel, *args, **options)

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)


def paged_programs(given, values_of):
    """Yields each attention program of one KV head: its queries, its keys, and if it is a split.

    It follows `_plan` and `_attend` in kernels/cuda/paged_attention.py. A test compares the two.
    """
    from vlm_server.kernels.cuda.paged_attention import MAX_SPLITS, MIN_KEYS_PER_QUERY

    starts, bounds = values_of(given["query_starts"]), values_of(given["key_bounds"])
    group, block_m, block_n = given["GROUP"], given["BLOCK_M"], given["BLOCK_N"]
    sequences = [
        bounds[first:end].repeat(group, 0) for first, end in pairwise(starts) if end > first
    ]
    lengths = [pairs[-1, 1] - pairs[-1, 0] for pairs in sequences]
    total = sum(-(-len(pairs) // block_m) * n for pairs, n in zip(sequences, lengths, strict=True))
    per_split = max(-(-total // given["max_partials"]), MIN_KEYS_PER_QUERY.value * block_m)
    for pairs, length in zip(sequences, lengths, strict=True):
        splits = min(max(length // per_split, 1), MAX_SPLITS.value)
        for block in np.split(pairs, range(block_m, len(pairs), block_m)):
            keys = block[:, 1].max() - block[:, 0].min()
            edges = -(-keys // block_n) * np.arange(splits + 1) // splits * block_n
            yield from ((len(block), n, splits > 1) for n in np.diff(edges.clip(max=keys)))


def _paged_attention(given, values_of):
    queries, keys, is_split = np.array(list(paged_programs(given, values_of))).T
    heads, dim, block_m = given["KV_HEADS"], given["HEAD_DIM"], given["BLOCK_M"]
    starts, bounds = values_of(given["query_starts"]), values_of(given["key_bounds"])
    distinct = sum(np.ptp(bounds[first:end]) for first, end in pairwise(starts) if end > first)
    # While the longest program runs alone, the other multiprocessors' bandwidth is lost.
    imbalance = max(1, MULTIPROCESSORS * keys.max() / (heads * keys.sum()))
    cached = 2 * distinct * given["cache"].itemsize * imbalance
    rows = 2 * starts[-1] * given["GROUP"] * given["queries"].itemsize
    partials = 2 * (queries * is_split).sum() * given["partials"].itemsize  # written, then merged
    per_query = 4 * heads * given["BLOCK_D"] * (keys + -keys % given["BLOCK_N"])
    charged = queries if block_m == MMA_ROWS else block_m
    return {
        "bytes": heads * dim * (cached + rows + partials),
        "operations": (per_query * charged).sum(),
        "empty rows' operations": (per_query * (block_m - charged)).sum(),
    }


def _packed_attention(given, values_of):
    bounds, rows, tile = values_of(given["bounds"]), given["ROWS"], given["KEYS"]
    keys = np.array([np.ptp(block) for block in np.split(bounds, range(rows, len(bounds), rows))])
    width = given["out"].shape[1] // given["DIM"] * (given["MAIN"] + given["REST"])
    operations = 4 * rows * (keys + -keys % tile).sum() * width
    return {"bytes": 4 * size_of(given["out"]), "operations": operations}


def _each_tensor_once(given, values_of):
    return {"bytes": size_of(given)}


def _rotate_and_cache(given, values_of):
    stored = size_of(given["qkv"]) - size_of(given["out"])
    return {"bytes": size_of(given | {"cache": None}) + stored}


def _matvec(given, values_of):
    outputs = given["OUTPUTS"] * (2 if given["GATE"] else 1)
    return {"bytes": size_of(given), "operations": 2 * given["INPUTS"] * outputs}


KERNELS = {
    "paged_attention._attend": _paged_attention,
    "paged_attention._merge": lambda given, values_of: {},  # counted with `_attend`
    "packed_attention._attend": _packed_attention,
    "rotary._rotate_and_cache": _rotate_and_cache,
    "layers._matvec": _matvec,
    "rotary._rotate": _each_tensor_once,
    "layers._normalize": _each_tensor_once,
    "layers._activate": _each_tensor_once,
    "sampling._sample": _each_tensor_once,
}
