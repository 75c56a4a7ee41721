"""A decoder's sizes, and where a checkpoint keeps its weights."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope_theta: float
    mrope_sections: tuple[int, ...] | None  # frequencies for time, height and width
    normalises_heads: bool
    prefix: str
    head_name: str | None  # None when the head is the embedding table

    @classmethod
    def parse(
        cls, config: dict[str, Any], *, prefix: str, tied: bool, normalises_heads: bool
    ) -> Self:
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "mrope"):
            raise ValueError(f"rope scaling of type {kind!r} is not supported")
        if (activation := config.get("hidden_act", "silu")) != "silu":
            raise ValueError(f"a decoder with the activation {activation!r} is not supported")
        heads = config.get("num_attention_heads", 32)
        return cls(
            vocab_size=config["vocab_size"],
            width=config["hidden_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            max_positions=config["max_position_embeddings"],
            rope_theta=rope.get("rope_theta") or config.get("rope_theta", 10_000),
            mrope_sections=tuple(rope.get("mrope_section", ())) or None,
            normalises_heads=normalises_heads,
            prefix=prefix,
            head_name=None if tied else "lm_head",
        )

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim
