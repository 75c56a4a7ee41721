"""The mesh: which ranks hold the decoder, and which hold each copy of the vision encoder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mesh:
    """The first `text_tp_size` ranks shard the decoder.

    Each run of `vision_tp_size` consecutive ranks shards one copy of the vision encoder.
    """

    world_size: int = 1
    text_tp_size: int = 1
    vision_tp_size: int = 1

    @property
    def num_encoders(self) -> int:
        return self.world_size // self.vision_tp_size

    def has_decoder(self, rank: int) -> bool:
        return rank < self.text_tp_size

    def encoder_of(self, rank: int) -> int | None:
        """Returns the copy of the vision encoder that a rank holds a shard of, if any."""
        encoder = rank // self.vision_tp_size
        return encoder if encoder < self.num_encoders else None
