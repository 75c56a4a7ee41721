"""A decoder's sizes, and where a checkpoint keeps its weights."""

import logging
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from vlm_server.kernels.specs import (
    AttentionSpec,
    FullAttentionCache,
    LayerSpec,
    MatrixSpec,
    ModelSpec,
    WeightFormat,
)

LM_HEAD = "lm_head"
ATTENTION_LAYERS: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_LAYERS: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

log = logging.getLogger(__name__)


class Llama3Scaling(NamedTuple):
    """Llama 3's longer context. The fields are named as in its config."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    mrope_sections: tuple[int, ...] | None  # frequencies for time, height and width
    qk_norm: bool
    prefix: str
    tie_word_embeddings: bool  # the head is the embedding table
    num_experts: int = 0  # MLPs in a layer that a router chooses among, each of `intermediate_size`
    experts_per_token: int = 1
    biased_layers: tuple[str, ...] | None = None  # None: all layers that have a stored bias
    model_class: str = "vlm_server.text_decoder.decoder:Decoder"

    @classmethod
    def parse(cls, config: dict[str, Any], *, prefix: str, tied: bool, qk_norm: bool) -> Self:
        _check_layers(config)
        rope = rope_parameters(config, ("default", "mrope", "llama3"))
        stretch = None
        if rope["rope_type"] == "llama3":
            context = "original_max_position_embeddings"
            rope[context] = config.get(
                context, rope.get(context, config["max_position_embeddings"])
            )
            stretch = [rope[key] for key in Llama3Scaling._fields]
        heads = config.get("num_attention_heads", 32)
        return cls(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            num_layers=config["num_hidden_layers"],
            num_heads=heads,
            num_kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            max_positions=config["max_position_embeddings"],
            rope_theta=rope["rope_theta"],
            rope_scaling=Llama3Scaling(*stretch) if stretch else None,
            mrope_sections=tuple(rope.get("mrope_section", ())) or None,
            qk_norm=qk_norm,
            prefix=prefix,
            tie_word_embeddings=tied,
        )

    @property
    def embeddings(self) -> str:
        """The name of the embedding table in the checkpoint."""
        return f"{self.prefix}.embed_tokens"

    @property
    def tp_sizes(self) -> list[int]:
        """Those that give each rank whole heads, and the KV heads that these attend with."""
        dividing = (n for n in range(1, self.num_heads + 1) if self.num_heads % n == 0)
        return [n for n in dividing if self.num_kv_heads % n == 0 or n % self.num_kv_heads == 0]

    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        """Describes one rank's layers."""
        hidden, inner = self.hidden_size, math.ceil(self.intermediate_size / tp_size)
        heads, kv_heads = self.num_heads // tp_size, self.kv_heads_per_rank(tp_size)
        routing = self.num_experts or 1, self.experts_per_token
        router = [MatrixSpec("router", self.num_experts, hidden)] if self.num_experts else []
        matrices = (
            MatrixSpec("qkv", (heads + 2 * kv_heads) * self.head_dim, hidden, weight_format),
            MatrixSpec("attention_output", hidden, heads * self.head_dim, weight_format),
            *router,
            MatrixSpec("mlp_up", 2 * inner, hidden, weight_format, *routing),
            MatrixSpec("mlp_down", hidden, inner, weight_format, *routing),
        )
        attention = AttentionSpec(heads, kv_heads, self.head_dim)
        layer = LayerSpec(matrices, attention, FullAttentionCache(kv_heads, self.head_dim))
        head = MatrixSpec("head", math.ceil(self.vocab_size / tp_size), hidden, weight_format)
        table = head._replace(role="embedding", uses_per_row=0)
        others = (head,) if self.tie_word_embeddings else (table, head)
        return ModelSpec((layer,) * self.num_layers, others)

    def kv_heads_per_rank(self, degree: int) -> int:
        return math.ceil(self.num_kv_heads / degree)

    def kv_values_per_token(self, degree: int) -> int:
        return 2 * self.num_layers * self.kv_heads_per_rank(degree) * self.head_dim


def rope_parameters(config: dict[str, Any], supported_types: tuple[str, ...]) -> dict[str, Any]:
    """A decoder's or a tower's rotary settings. As in transformers, `rope_scaling` comes first."""
    newer = config.get("rope_parameters") or {}
    rope = dict(config.get("rope_scaling") or newer)
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope["rope_theta"] = rope.get("rope_theta") or config.get("rope_theta") or 10_000
    if rope["rope_type"] not in supported_types:
        raise ValueError(f"rope scaling of type {rope['rope_type']!r} is not supported")
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("rope_parameters for each layer type are not supported")
    # transformers ignores these two keys and other servers obey them, so the meaning is unclear.
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError("a partial_rotary_factor other than 1 is not supported")
    if rope.get("mrope_interleaved") is False:
        raise ValueError("mrope_interleaved is false; only interleaved M-RoPE is supported")
    if "mrope_section" in rope and len(rope["mrope_section"]) != 3:
        raise ValueError("mrope_section must have three numbers")
    if lost := sorted(key for key, value in newer.items() if rope.get(key) != value):
        log.warning("rope_scaling replaces rope_parameters, as in transformers. Unused: %s", lost)
    return rope


def _check_layers(config: dict[str, Any]) -> None:
    """Every layer must have full causal attention and a SiLU gate."""
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(
            f"a decoder with the activation {activation!r} (hidden_act) is not supported"
        )
    window, context = config.get("sliding_window"), config["max_position_embeddings"]
    if config.get("use_sliding_window", window and window < context):
        key = "use_sliding_window" if "use_sliding_window" in config else "sliding_window"
        raise ValueError(f"{key} is set, and sliding-window attention is not supported")
    if others := set(config.get("layer_types") or ()) - {"full_attention", "attention"}:
        raise ValueError(f"layer_types has {min(others)!r}; only full_attention is supported")
    if config.get("is_causal") is False:
        raise ValueError("is_causal is false; only causal attention is supported")
    if config.get("per_layer_config"):
        raise ValueError("per_layer_config is not supported")
