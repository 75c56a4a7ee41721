"""Which rank holds what."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mesh:
    """The first ranks split the decoder. Each run of `vision` ranks splits a copy of the tower."""

    world: int = 1
    text: int = 1
    vision: int = 1

    @property
    def encoders(self) -> int:
        return self.world // self.vision

    def has_decoder(self, rank: int) -> bool:
        return rank < self.text

    def encoder_of(self, rank: int) -> int | None:
        encoder = rank // self.vision
        return encoder if encoder < self.encoders else None
