"""The least arithmetic and memory traffic that a model needs, from its layer description.

All figures are for the whole model, however many ranks run it. A multiply-add is two operations.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from vlm_server.kernels.specs import MatrixSpec, ModelSpec
from vlm_server.planning.costs import bytes_per_weight, kv_bytes_per_token, multiply_adds
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.limits import ComputeCosts
from vlm_server.types.errors import StartError

NO_VISION = ModelSpec((), ())


@dataclass(frozen=True)
class CostModel:
    layers: ComputeCosts  # the multiply-adds of the decoder's layers and the vision blocks
    head_multiply_adds: float  # for each row of logits
    other_patch_multiply_adds: float  # for each patch, before and after the vision blocks
    weight_bytes: float  # read by every decode step
    vision_weight_bytes: float
    # KV cache bytes per token, summed over the layers that have each attention window.
    kv_bytes_by_window: dict[int | None, int]
    image_patches: tuple[int, ...]  # patches in each view (image or tile) of the benchmark's image

    @classmethod
    def of(cls, deployment: Deployment, image_size: tuple[int, int] | None) -> Self:
        model = deployment.architecture
        decoder = model.decoder.spec(1, deployment.text_weight_format)
        vision = (
            model.vision.spec(1, deployment.vision_weight_format) if model.vision else NO_VISION
        )
        kv_bytes = Counter[int | None]()
        for layer in decoder.layers:
            alone = ModelSpec((layer,), ())
            kv_bytes[layer.attention.window] += kv_bytes_per_token(alone, deployment.kv_dtype)
        return cls(
            layers=deployment.limits.costs,
            head_multiply_adds=sum(map(multiply_adds, decoder.others)),
            other_patch_multiply_adds=sum(map(multiply_adds, vision.others)),
            weight_bytes=_bytes_read(decoder.matrices, deployment.text.dtype),
            vision_weight_bytes=_bytes_read(vision.matrices, deployment.vision.dtype),
            kv_bytes_by_window=kv_bytes,
            image_patches=_patches_of_views(deployment, image_size) if image_size else (),
        )

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(self.kv_bytes_by_window.values())

    @property
    def image_operations(self) -> int:
        return sum(map(self.view_operations, self.image_patches))

    def view_operations(self, patches: int) -> int:
        return 2 * round(self.layers.of_view(patches) + patches * self.other_patch_multiply_adds)

    def text_operations(self, start: int, end: int, logit_rows: int = 1) -> int:
        """Returns the decoder's operations for a sequence's tokens from `start` up to `end`."""
        return 2 * round(self.layers.of_tokens(start, end) + logit_rows * self.head_multiply_adds)

    def kv_bytes_at(self, context: float) -> float:
        """Returns what one decode step reads of a sequence's KV cache of `context` tokens."""
        by_window = self.kv_bytes_by_window.items()
        return sum(size * min(context, window or context) for window, size in by_window)

    def kv_bytes(self, start: int, end: int) -> float:
        """Returns what decoding the tokens from `start` up to `end` reads of the KV cache."""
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
