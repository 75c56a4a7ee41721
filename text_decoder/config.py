"""A decoder's sizes, and where a checkpoint keeps its weights."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class RopeStretch(NamedTuple):
    """Llama 3's longer context. The fields are named as in its config."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope_theta: float
    rope_stretch: RopeStretch | None
    mrope_sections: tuple[int, ...] | None  # frequencies for time, height and width
    normalises_heads: bool
    prefix: str
    tied: bool  # the head is the embedding table
    experts: int = 0  # MLPs in a layer that a router chooses among, each of `mlp_width`
    chosen_experts: int = 1

    @classmethod
    def parse(
        cls, config: dict[str, Any], *, prefix: str, tied: bool, normalises_heads: bool
    ) -> Self:
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind not in ("default", "mrope", "llama3"):
            raise ValueError(f"rope scaling of type {kind!r} is not supported")
        if (activation := config.get("hidden_act", "silu")) != "silu":
            raise ValueError(f"a decoder with the activation {activation!r} is not supported")
        if config.get("use_sliding_window"):
            raise ValueError("sliding-window attention is not supported")
        stretch = [rope[key] for key in RopeStretch._fields] if kind == "llama3" else None
        heads = config.get("num_attention_heads", 32)
        return cls(
            vocab_size=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            max_positions=config["max_position_embeddings"],
            rope_theta=rope.get("rope_theta") or config.get("rope_theta", 10_000),
            rope_stretch=RopeStretch(*stretch) if stretch else None,
            mrope_sections=tuple(rope.get("mrope_section", ())) or None,
            normalises_heads=normalises_heads,
            prefix=prefix,
            tied=tied,
        )

    @property
    def degrees(self) -> list[int]:
        """Those that give each rank whole heads, and the KV heads that these attend with."""
        dividing = (n for n in range(1, self.heads + 1) if self.heads % n == 0)
        return [n for n in dividing if self.kv_heads % n == 0 or n % self.kv_heads == 0]

    def kv_heads_per_rank(self, degree: int) -> int:
        return math.ceil(self.kv_heads / degree)

    def kv_values_per_token(self, degree: int) -> int:
        return 2 * self.layers * self.kv_heads_per_rank(degree) * self.head_dim
