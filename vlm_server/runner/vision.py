"""Packs views into buckets and runs the tower's graphs over them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_server.encoders import patches
from vlm_server.encoders.tower import Patches, Tower
from vlm_server.kernels.graph import Graph, Sliced, finished, stretched
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.settings.buckets import Buckets, fit
from vlm_server.settings.limits import Limits
from vlm_server.types.step import View


class Stages(NamedTuple):
    embed: Graph
    block: Graph
    merges: list[Graph]


class VisionGraphs:
    def __init__(self, tower: Tower, limits: Limits, buckets: Buckets) -> None:
        self._tower = tower
        self._buckets, self._sizes = buckets, buckets.vision
        self._step_patches, self._costs = limits.step_patches, limits.costs
        self._stages = {size: self._compile(size) for size in self._sizes}

    def encode(self, views: list[View]) -> dict[bytes, Tensor]:
        """Each view's features by its digest: [mergers, tokens, width]."""
        return finished(self.encode_in_slices(views))

    def encode_in_slices(self, views: list[View]) -> Sliced[dict[bytes, Tensor]]:
        features, done = {}, 0.0
        work = [self._costs.of_view(view.grid.patches) for view in views]
        for pack in self._buckets.packs([view.grid.patches for view in views], self._step_patches):
            share = sum(work[index] for index in pack) / sum(work)
            merged = yield from stretched(self._run([views[index] for index in pack]), done, share)
            first, done = 0, done + share
            for digest, grid, _ in (views[index] for index in pack):
                features[digest] = torch.stack([x[first : first + grid.tokens] for x in merged])
                first += grid.tokens
        return features

    def _run(self, pack: list[View]) -> Sliced[list[Tensor]]:
        tower = self._tower
        rows = sum(view.grid.patches for view in pack)
        size = fit(self._sizes, rows)
        stages, filled, inputs = self._stages[size], (rows, size), self._inputs(pack, size)
        x, rotations = stages.embed(tower.stem, inputs, filled=filled)
        merged, bounds = {}, inputs.bounds
        del inputs
        for depth, block in enumerate(tower.blocks):
            slices = stages.block.in_slices(block, x, rotations, bounds, filled=filled)
            x = yield from stretched(slices, depth / len(tower.blocks), 1 / len(tower.blocks))
            for index, names in enumerate(tower.config.mergers):
                if names.after_block == depth:
                    merged[index] = stages.merges[index](tower.mergers[index], x, filled=filled)
        return [merged[index] for index in sorted(merged)]

    def _inputs(self, pack: list[View], size: int) -> Patches:
        config = self._tower.config
        inputs = self._blank(size)
        first = 0
        for view in pack:
            last = first + view.grid.patches
            arrays = (
                patches.normalise(view.patches, config),
                *patches.position_mix(view.grid, config.position_table_side),
                patches.coordinates(view.grid),
                np.array([first, last]),
            )
            for tensor, array in zip(inputs, arrays, strict=True):
                tensor[first:last] = torch.from_numpy(array)
            first = last
        inputs.bounds[first:] = torch.tensor([first, size])  # the padding is a view of its own
        return inputs

    def _blank(self, size: int) -> Patches:
        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            return lazy_zeros(size, width, dtype=dtype)

        return Patches(
            values=zeros(self._tower.config.values_per_patch, self._tower.ops.activation_dtype),
            table_ids=zeros(4, torch.int32),
            table_shares=zeros(4, torch.float32),
            coordinates=zeros(2, torch.int32),
            bounds=zeros(2, torch.int32),
        )

    def _compile(self, size: int) -> Stages:
        tower, ops, config = self._tower, self._tower.ops, self._tower.config
        inputs = self._blank(size)
        x = torch.empty(size, config.width, dtype=ops.activation_dtype, device="meta")
        rotations = torch.empty(size, config.width // config.heads, device="meta")
        return Stages(
            ops.compile(tower.embed, tower.stem, inputs),
            ops.compile(
                tower.block,
                tower.blocks[0],
                x,
                rotations if config.rope_theta else None,
                inputs.bounds,
            ),
            [ops.compile(tower.merge, merger, x) for merger in tower.mergers],
        )
