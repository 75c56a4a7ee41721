"""The least arithmetic and memory traffic that a model needs, from its layer description.

All figures are for the whole model, however many ranks run it. A multiply-add is two operations.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from vlm_server.kernels.specs import LayerSpec, MatrixSpec
from vlm_server.planning import costs
from vlm_server.planning.costs import BYTES_PER_VALUE, bytes_per_weight, multiply_adds
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.limits import ComputeCosts
from vlm_server.types.errors import StartError


class KvReads(NamedTuple):
    """The bytes of KV cache that some layers' attention reads, their own or other layers'."""

    bytes_by_window: dict[int | None, int]  # per token, summed over the layers with that window

    @classmethod
    def of(cls, layers: Iterable[LayerSpec], kv_dtype: str) -> Self:
        sizes = Counter[int | None]()
        for each in (layer.attention for layer in layers if layer.attention):
            sizes[each.window] += 2 * each.num_kv_heads * each.head_dim * BYTES_PER_VALUE[kv_dtype]
        return cls(sizes)

    def at(self, context: float) -> float:
        by_window = self.bytes_by_window.items()
        return sum(size * min(context, window or context) for window, size in by_window)


@dataclass(frozen=True)
class CostModel:
    layers: ComputeCosts  # the multiply-adds of the vision blocks, and the layers before any tail
    tail: ComputeCosts  # those of the layers that run only for rows of logits
    head_multiply_adds: float  # for each row of logits
    other_token_multiply_adds: float  # for each token, outside the layers and the head
    other_patch_multiply_adds: float  # for each patch, before and after the vision blocks
    recurrent_multiply_adds: int  # for each token, to update states; `layers` includes them
    weight_bytes: float  # read by every decode step
    tail_weight_bytes: float  # the tail layers' part of `weight_bytes`
    vision_weight_bytes: float
    kv_bytes_per_token: int  # stored, summed over the layers
    state_bytes: int  # one sequence's recurrent states
    kv_reads: KvReads  # of the layers before any tail
    tail_kv_reads: KvReads
    image_patches: tuple[int, ...]  # patches in each view (image or tile) of the benchmark's image

    @classmethod
    def of(cls, deployment: Deployment, image_size: tuple[int, int] | None) -> Self:
        decoder, vision = deployment.text_spec(1), deployment.vision_spec(1)
        dtype, kv_dtype = deployment.text.dtype, deployment.kv_dtype
        tail = [layer for layer in decoder.layers if layer.is_tail]
        head = sum(multiply_adds(matrix) for matrix in decoder.others if matrix.role == "head")
        return cls(
            layers=deployment.limits.costs,
            tail=costs.tail_costs(decoder),
            head_multiply_adds=head,
            other_token_multiply_adds=sum(map(multiply_adds, decoder.others)) - head,
            other_patch_multiply_adds=sum(map(multiply_adds, vision.others)),
            recurrent_multiply_adds=sum(x.cache.multiply_adds for x in decoder.layers if x.cache),
            weight_bytes=_bytes_read(decoder.matrices, dtype),
            tail_weight_bytes=sum(_bytes_read(layer.matrices, dtype) for layer in tail),
            vision_weight_bytes=_bytes_read(vision.matrices, deployment.vision.dtype),
            kv_bytes_per_token=costs.kv_bytes_per_token(decoder, kv_dtype),
            state_bytes=costs.state_bytes(decoder),
            kv_reads=KvReads.of((x for x in decoder.layers if not x.is_tail), kv_dtype),
            tail_kv_reads=KvReads.of(tail, kv_dtype),
            image_patches=_patches_of_views(deployment, image_size) if image_size else (),
        )

    @property
    def image_operations(self) -> int:
        return sum(map(self.view_operations, self.image_patches))

    def view_operations(self, patches: int) -> int:
        return 2 * round(self.layers.of_view(patches) + patches * self.other_patch_multiply_adds)

    def text_operations(self, start: int, end: int, logit_rows: int = 1) -> int:
        """Returns the decoder's operations for a sequence's tokens from `start` up to `end`.

        The last `logit_rows` of them also pass the tail layers and the head.
        """
        tokens = self.layers.of_tokens(start, end) + (end - start) * self.other_token_multiply_adds
        logits = self.tail.of_tokens(end - logit_rows, end) + logit_rows * self.head_multiply_adds
        return 2 * round(tokens + logits)

    def kv_bytes_at(self, context: float) -> float:
        """Returns what one decode step reads of the caches of a sequence of `context` tokens."""
        return self.kv_reads.at(context) + self.tail_kv_reads.at(context) + self.state_bytes

    def kv_bytes(self, start: int, end: int) -> float:
        """Returns what decoding the tokens from `start` up to `end` reads of the caches."""
        return sum(map(self.kv_bytes_at, range(start + 1, end + 1)))


def _bytes_read(matrices: Iterable[MatrixSpec], dtype: str) -> float:
    """Returns the bytes of weights that one token's or patch's forward pass reads.

    Lookup tables are left out, and only the experts that a token is routed to count.
    """
    return sum(
        matrix.outputs * matrix.inputs * matrix.experts_per_token * bytes_per_weight(matrix, dtype)
        for matrix in matrices
        if matrix.uses_per_row
    )


def _patches_of_views(deployment: Deployment, size: tuple[int, int]) -> tuple[int, ...]:
    model = deployment.architecture
    if not (model.vision and model.geometry):
        raise StartError("this is a text model, and takes no images: use --workload text")
    try:
        return tuple(grid.patches for grid in model.geometry.layout(*size).grids)
    except ValueError as error:
        raise StartError(f"the image is refused: {error}") from None
