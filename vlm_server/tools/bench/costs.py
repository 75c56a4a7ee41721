"""The arithmetic and the bytes that a model cannot do without. A multiply-add is two operations."""

from dataclasses import dataclass
from typing import Self

from vlm_server.encoders.config import VisionConfig
from vlm_server.families.architecture import Architecture
from vlm_server.families.deployment import Deployment
from vlm_server.families.sizing import BYTES_PER_VALUE
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.types.errors import StartError


@dataclass(frozen=True)
class Costs:
    decoder: DecoderConfig
    image_operations: int
    bytes_per_weight: float
    bytes_per_kv_value: float

    @classmethod
    def of(cls, deployment: Deployment, image_size: tuple[int, int] | None) -> Self:
        model = deployment.architecture
        return cls(
            model.decoder,
            _image_operations(model, image_size) if image_size else 0,
            bytes_per_weight=BYTES_PER_VALUE[deployment.quantization or deployment.text.dtype],
            bytes_per_kv_value=BYTES_PER_VALUE[deployment.kv_dtype],
        )

    @property
    def weight_bytes(self) -> float:
        """What every decode step reads."""
        return (self._layer_weights + self._head_weights) * self.bytes_per_weight

    @property
    def kv_bytes_per_token(self) -> float:
        return self.decoder.kv_values_per_token(1) * self.bytes_per_kv_value

    def text_operations(self, start: int, end: int, logit_rows: int = 1) -> int:
        """For the tokens from `start` up to `end`."""
        config = self.decoder
        products = (end - start) * self._layer_weights + logit_rows * self._head_weights
        per_pair = 2 * config.layers * config.heads * config.head_dim  # scores, then values
        return 2 * (products + per_pair * _pairs(start, end))

    def kv_bytes(self, start: int, end: int) -> float:
        """What the decode steps that take in these tokens read of the cache."""
        return _pairs(start, end) * self.kv_bytes_per_token

    @property
    def _layer_weights(self) -> int:
        config = self.decoder
        attention = 2 * (config.heads + config.kv_heads) * config.head_dim
        return config.layers * config.width * (attention + 3 * config.mlp_width)

    @property
    def _head_weights(self) -> int:
        return self.decoder.vocab_size * self.decoder.width


def _pairs(start: int, end: int) -> int:
    """Each token attends to itself and to those before it."""
    return (end * (end + 1) - start * (start + 1)) // 2


def _image_operations(model: Architecture, size: tuple[int, int]) -> int:
    if not (model.vision and model.geometry):
        raise StartError("this is a text model, and takes no images: use --workload text")
    try:
        grids = model.geometry.layout(*size).grids
    except ValueError as error:
        raise StartError(f"the image is refused: {error}") from None
    return sum(_view_operations(model.vision, grid.patches, grid.tokens) for grid in grids)


def _view_operations(config: VisionConfig, patches: int, tokens: int) -> int:
    block = 4 * config.width + 2 * config.mlp_width + 2 * patches
    per_patch = config.width * (config.values_per_patch + config.blocks * block)
    square = config.square_width
    per_token = sum(
        square * ((len(merger.layers) - 1) * square + config.output_width)
        for merger in config.mergers
    )
    return 2 * (patches * per_patch + tokens * per_token)
