"""Packs views into buckets and runs the tower's graphs over them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_server.encoders import patches
from vlm_server.encoders.geometry import Grid
from vlm_server.encoders.tower import Patches, Tower
from vlm_server.kernels.graph import Graph, Resumable, scale_progress
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.settings.buckets import Buckets, smallest_bucket
from vlm_server.settings.limits import Limits
from vlm_server.types.step import View


class Stages(NamedTuple):
    embed: Graph
    block: Graph
    merges: list[Graph]  # the embeddings', and one for all of deepstack


class VisionGraphs:
    def __init__(self, tower: Tower, limits: Limits, buckets: Buckets, dtype: torch.dtype) -> None:
        """`dtype` is the features'."""
        self._tower, self._dtype = tower, dtype
        self._buckets, self._sizes = buckets, buckets.vision
        self._encoder_batch_patches, self._costs = limits.encoder_batch_patches, limits.costs
        most = self._sizes[-1]
        self._room = Patches(
            values=lazy_zeros(most, tower.config.values_per_patch, dtype=torch.float32),
            table_ids=lazy_zeros(most, 4, dtype=torch.int32),
            table_shares=lazy_zeros(most, 4, dtype=torch.float32),
            coordinates=lazy_zeros(most, 2, dtype=torch.int32),
            bounds=lazy_zeros(most, 2, dtype=torch.int32),
        )
        self._places = lru_cache(1)(self._find_places)  # tiles and frames share their grid
        self._stages = {size: self._compile(size) for size in self._sizes}

    def encode(
        self, views: list[View], sizes: Sequence[int] = ()
    ) -> Resumable[dict[bytes, Tensor]]:
        """Each view's features by its digest: [mergers, tokens, width].

        With `sizes` it runs just those buckets, some larger than they need be or with nothing in.
        """
        features, done = {}, 0.0
        indices = self._buckets.pack_views(
            [view.grid.patches for view in views], self._encoder_batch_patches
        )
        packs = [[views[index] for index in pack] for pack in indices]
        packs += [[] for _ in sizes[len(packs) :]]
        counts = [[size] for size in sizes] or [[view.grid.patches for view in p] for p in packs]
        work = [sum(map(self._costs.of_view, own)) for own in counts]
        for pack, own, own_work in zip(packs, counts, work, strict=True):
            share, size = own_work / sum(work), smallest_bucket(self._sizes, sum(own))
            merged = yield from scale_progress(self._run(pack, size), done, share)
            first, done = 0, done + share
            for digest, grid, _ in pack:
                features[digest] = merged[0].new_empty(len(merged), grid.tokens, merged[0].shape[1])
                for own, packed in zip(features[digest], merged, strict=True):
                    own.copy_(packed[first : first + grid.tokens])
                first += grid.tokens
        return features

    def _run(self, pack: list[View], size: int) -> Resumable[list[Tensor]]:
        tower = self._tower
        rows = sum(view.grid.patches for view in pack)
        stages, filled, inputs = self._stages[size], (rows, size), self._inputs(pack, size)
        x, rotations = stages.embed(tower.stem, inputs, filled=filled)
        merged = {}
        for depth, block in enumerate(tower.blocks):
            slices = stages.block.run_resumable(block, x, rotations, inputs.bounds, filled=filled)
            x = yield from scale_progress(slices, depth / len(tower.blocks), 1 / len(tower.blocks))
            for index, names in enumerate(tower.config.mergers):
                if names.after_block == depth:
                    merge = stages.merges[min(index, 1)]
                    merged[index] = merge(tower.mergers[index], x, filled=filled)
        return [merged[index].to(self._dtype) for index in sorted(merged)]

    def _inputs(self, pack: list[View], size: int) -> Patches:
        inputs, first = Patches(*(tensor[:size] for tensor in self._room)), 0
        values, *others = (tensor.numpy() for tensor in inputs)
        for view in pack:
            last = first + view.grid.patches
            patches.normalize(view.patches, self._tower.config, values[first:last])
            for room, array in zip(others, (*self._places(view.grid), [first, last]), strict=True):
                room[first:last] = array
            first = last
        others[-1][first:] = first, size  # the padding is a view of its own
        return Patches(*map(self._tower.ops.place, self._typed(inputs)))

    def _typed(self, inputs: Patches) -> Patches:
        return inputs._replace(values=inputs.values.to(self._tower.ops.activation_dtype))

    def _find_places(self, grid: Grid) -> tuple[NDArray[Any], ...]:
        side = self._tower.config.position_table_side
        return *patches.position_mix(grid, side), patches.coordinates(grid)

    def _compile(self, size: int) -> Stages:
        tower, ops, config = self._tower, self._tower.ops, self._tower.config
        inputs = self._typed(Patches(*(tensor[:size].to("meta") for tensor in self._room)))
        x = torch.empty(size, config.hidden_size, dtype=ops.activation_dtype, device="meta")
        rotations = torch.empty(size, config.hidden_size // config.num_heads, device="meta")
        block_inputs = x, rotations if config.rope_theta else None, inputs.bounds
        return Stages(
            ops.compile(tower.embed, tower.stem, inputs),
            self._shared(tower.block, tower.blocks, *block_inputs),
            [
                self._shared(tower.merge, own, x)
                for own in (tower.mergers[:1], tower.mergers[1:])
                if own
            ],
        )

    def _shared(self, stage: Callable[..., Any], weights: list[Any], *inputs: Any) -> Graph:
        graph = self._tower.ops.compile(stage, weights[0], *inputs)
        for others in weights[1:]:
            graph.prepare_for(others, *inputs)
        return graph
