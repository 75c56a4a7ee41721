"""Packs views into buckets, and runs a family's vision encoder over each pack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vlm_server.encoders.encoder import Encoder, Pack
from vlm_server.encoders.patches import normalize
from vlm_server.kernels.graph import Resumable, scale_progress
from vlm_server.kernels.memory import lazy_zeros
from vlm_server.settings.buckets import Buckets, smallest_bucket
from vlm_server.settings.limits import Limits
from vlm_server.types.step import View


class VisionGraphs:
    def __init__(
        self, encoder: Encoder[Any, Any], limits: Limits, buckets: Buckets, dtype: torch.dtype
    ) -> None:
        """Compiles the encoder for every bucket. `dtype` is the type of the returned features."""
        self._encoder, self._dtype, self._buckets = encoder, dtype, buckets
        self._encoder_batch_patches, self._costs = limits.encoder_batch_patches, limits.costs
        shape = buckets.vision[-1], encoder.config.values_per_patch
        self._host_pixels = lazy_zeros(*shape, dtype=torch.float32)
        self._graphs = {size: encoder.compile(size) for size in buckets.vision}

    def encode(
        self, views: list[View], sizes: Sequence[int] = ()
    ) -> Resumable[dict[bytes, Tensor]]:
        """Returns each view's features, [num_feature_maps, tokens, hidden], by its digest.

        If `sizes` is given, one graph of each of those sizes is run, even if the views need fewer
        or smaller graphs. This keeps the encoders of all ranks in lockstep.
        """
        patches = [view.grid.patches for view in views]
        groups = self._buckets.pack_views(patches, self._encoder_batch_patches)
        groups += [[] for _ in sizes[len(groups) :]]
        counts = [[size] for size in sizes] or [[patches[n] for n in group] for group in groups]
        costs = [sum(map(self._costs.of_view, each)) for each in counts]
        features: dict[bytes, Tensor] = {}
        done = 0.0
        for group, group_counts, cost in zip(groups, counts, costs, strict=True):
            size = smallest_bucket(self._buckets.vision, sum(group_counts))
            fraction = cost / sum(costs)
            work = self._encode_pack([views[n] for n in group], size)
            features |= yield from scale_progress(work, done, fraction)
            done += fraction
        return features

    def _encode_pack(self, views: list[View], size: int) -> Resumable[dict[bytes, Tensor]]:
        pack = Pack([view.grid for view in views], self._pixels(views, size))
        results = yield from self._encoder.forward(self._graphs[size], pack)
        maps = [result.to(self._dtype) for result in results]
        features, first = {}, 0
        for digest, grid, _ in views:
            features[digest] = maps[0].new_empty(len(maps), grid.tokens, maps[0].shape[1])
            for target, packed in zip(features[digest], maps, strict=True):
                target.copy_(packed[first : first + grid.tokens])
            first += grid.tokens
        return features

    def _pixels(self, views: list[View], size: int) -> Tensor:
        encoder, pixels, first = self._encoder, self._host_pixels[:size], 0
        for _, grid, patches in views:
            rows = pixels.numpy()[first : first + grid.patches]
            normalize(encoder.reorder_patches(grid, patches), encoder.config, rows)
            first += grid.patches
        return encoder.ops.place(pixels.to(encoder.ops.activation_dtype))
