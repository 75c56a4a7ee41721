"""Which rank holds what."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mesh:
    """The first ranks split the decoder. Each `vision_tp_size` ranks split one encoder."""

    world_size: int = 1
    text_tp_size: int = 1
    vision_tp_size: int = 1

    @property
    def num_encoders(self) -> int:
        return self.world_size // self.vision_tp_size

    def has_decoder(self, rank: int) -> bool:
        return rank < self.text_tp_size

    def encoder_of(self, rank: int) -> int | None:
        encoder = rank // self.vision_tp_size
        return encoder if encoder < self.num_encoders else None
