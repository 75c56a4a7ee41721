"""Packs views into buckets and runs the tower's graphs over them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_server.encoders import patches
from vlm_server.encoders.tower import Patches, Tower
from vlm_server.kernels.graph import Graph
from vlm_server.settings.buckets import Buckets, fit
from vlm_server.settings.limits import Limits
from vlm_server.types.request import Span


class Stages(NamedTuple):
    embed: Graph
    block: Graph
    merges: list[Graph]


class VisionGraphs:
    def __init__(self, tower: Tower, limits: Limits, buckets: Buckets) -> None:
        self._tower = tower
        self._sizes = buckets.vision
        self._pack_size = min(limits.step_patches, buckets.vision[-1])
        self._stages = {size: self._compile(size) for size in self._sizes}

    def encode(self, spans: list[Span]) -> Iterator[tuple[bytes, list[Tensor]]]:
        """Each view's digest and features: [tokens, width] from each merger."""
        for pack in _packs(spans, self._pack_size):
            merged = self._run(pack)
            first = 0
            for span in pack:
                last = first + span.grid.tokens
                yield span.digest, [features[first:last].clone() for features in merged]
                first = last

    def _run(self, pack: list[Span]) -> list[Tensor]:
        tower = self._tower
        rows = sum(span.grid.patches for span in pack)
        size = fit(self._sizes, rows)
        stages, filled, inputs = self._stages[size], (rows, size), self._inputs(pack, size)
        x, rotations = stages.embed(tower.stem, inputs, filled=filled)
        merged = {}
        for depth, block in enumerate(tower.blocks):
            x = stages.block(block, x, rotations, inputs.bounds, filled=filled)
            for index, names in enumerate(tower.config.mergers):
                if names.after_block == depth:
                    merged[index] = stages.merges[index](tower.mergers[index], x, filled=filled)
        return [merged[index] for index in sorted(merged)]

    def _inputs(self, pack: list[Span], size: int) -> Patches:
        config = self._tower.config
        inputs = self._blank(size, "cpu")
        first = 0
        for span in pack:
            last = first + span.grid.patches
            arrays = (
                patches.normalise(span.patches, config),
                *patches.position_mix(span.grid, config.position_table_side),
                patches.coordinates(span.grid),
                np.array([first, last]),
            )
            for tensor, array in zip(inputs, arrays, strict=True):
                tensor[first:last] = torch.from_numpy(array)
            first = last
        inputs.bounds[first:] = torch.tensor([first, size])  # the padding is a view of its own
        return inputs

    def _blank(self, size: int, device: str) -> Patches:
        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(size, width, dtype=dtype, device=device)

        return Patches(
            values=zeros(self._tower.config.values_per_patch, self._tower.ops.activation_dtype),
            table_ids=zeros(4, torch.int32),
            table_shares=zeros(4, torch.float32),
            coordinates=zeros(2, torch.int32),
            bounds=zeros(2, torch.int32),
        )

    def _compile(self, size: int) -> Stages:
        tower, ops, config = self._tower, self._tower.ops, self._tower.config
        inputs = self._blank(size, "meta")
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


def _packs(spans: list[Span], pack_size: int) -> list[list[Span]]:
    """First fit, largest first. A view above `pack_size` goes alone."""
    packs: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: -span.grid.patches):
        for pack in packs:
            if sum(other.grid.patches for other in pack) + span.grid.patches <= pack_size:
                pack.append(span)
                break
        else:
            packs.append([span])
    return packs
