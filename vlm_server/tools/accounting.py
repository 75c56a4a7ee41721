"""Counts the patches, tokens and buckets that an image takes."""

from typing import Any

from vlm_server.encoders.geometry import Layout
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.buckets import smallest_bucket


def layout_cost(deployment: Deployment, layout: Layout) -> dict[str, Any]:
    """Returns the cost of an image sent alone. Text and other images would share its buckets."""
    limits, buckets = deployment.limits, deployment.buckets
    patches, tokens = [grid.patches for grid in layout.grids], sum(g.tokens for g in layout.grids)
    vision = [size for size, _ in buckets.vision_runs(patches, limits.encoder_batch_patches)]
    prefill = [
        smallest_bucket(buckets.prefill, end - start)
        for first in range(0, tokens, limits.max_num_batched_tokens)
        for start, end in buckets.prefill_pieces(
            first, min(tokens, first + limits.max_num_batched_tokens)
        )
    ]
    return {
        "resized": layout.size,
        "views": len(patches),
        "patches": sum(patches),
        "tokens": tokens,
        "vision_buckets": vision,
        "vision_padding": 1 - sum(patches) / sum(vision),
        "prefill_buckets": prefill,
        "prefill_padding": 1 - tokens / sum(prefill),
    }
