"""The arithmetic and the bytes that a model cannot do without. A multiply-add is two operations."""

from dataclasses import dataclass
from typing import Self

from vlm_server.planning.deployment import Deployment
from vlm_server.planning.memory import bytes_per_decoder_weight
from vlm_server.planning.sizing import BYTES_PER_VALUE
from vlm_server.settings.limits import ComputeCosts
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.types.errors import StartError


@dataclass(frozen=True)
class CostModel:
    decoder: DecoderConfig
    costs: ComputeCosts  # of the layers alone
    image_operations: int
    bytes_per_weight: float
    bytes_per_kv_value: float

    @classmethod
    def of(cls, deployment: Deployment, image_size: tuple[int, int] | None) -> Self:
        return cls(
            deployment.architecture.decoder,
            deployment.limits.costs,
            _image_operations(deployment, image_size) if image_size else 0,
            bytes_per_weight=bytes_per_decoder_weight(deployment),
            bytes_per_kv_value=BYTES_PER_VALUE[deployment.kv_dtype],
        )

    @property
    def weight_bytes(self) -> float:
        """What every decode step reads."""
        return (self.costs.token + self._head_weights) * self.bytes_per_weight

    @property
    def kv_bytes_per_token(self) -> float:
        return self.decoder.kv_values_per_token(1) * self.bytes_per_kv_value

    def text_operations(self, start: int, end: int, logit_rows: int = 1) -> int:
        """For the tokens from `start` up to `end`."""
        return 2 * (round(self.costs.of_tokens(start, end)) + logit_rows * self._head_weights)

    def kv_bytes(self, start: int, end: int) -> float:
        """What the decode steps that take in these tokens read of the cache."""
        return _pairs(start, end) * self.kv_bytes_per_token

    @property
    def _head_weights(self) -> int:
        return self.decoder.vocab_size * self.decoder.hidden_size


def _pairs(start: int, end: int) -> int:
    """Each token attends to itself and to those before it."""
    return (end * (end + 1) - start * (start + 1)) // 2


def _image_operations(deployment: Deployment, size: tuple[int, int]) -> int:
    model, costs = deployment.architecture, deployment.limits.costs
    if not (model.vision and model.geometry):
        raise StartError("this is a text model, and takes no images: use --workload text")
    try:
        grids = model.geometry.layout(*size).grids
    except ValueError as error:
        raise StartError(f"the image is refused: {error}") from None
    config = model.vision
    per_patch = config.hidden_size * config.values_per_patch
    ends = sum(grid.patches * per_patch + grid.tokens * config.merger_weights for grid in grids)
    return 2 * (ends + round(sum(costs.of_view(grid.patches) for grid in grids)))
