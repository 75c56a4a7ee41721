"""The sizes and settings that all decoders have, without torch."""

import math
from dataclasses import dataclass
from typing import Any, Self

from vlm_server.kernels.specs import (
    AttentionSpec,
    FullAttentionCache,
    LayerSpec,
    MatrixSpec,
    ModelSpec,
    WeightFormat,
)
from vlm_server.text_decoder.rotary import (
    MRope,
    RopeScaling,
    YarnScaling,
    parse_rotary_dim,
    parse_scaling,
    rope_parameters,
)

LM_HEAD = "lm_head"
LLAMA_DECODER = "vlm_server.text_decoder.llama:LlamaDecoder"


@dataclass(frozen=True)
class DecoderConfig:
    """A decoder whose layers each have full attention and a gated MLP.

    A family with other layers subclasses it, adds its fields and overrides the specs.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int  # the longest context, with any RoPE scaling
    rope_theta: float
    rope_scaling: RopeScaling | None
    mrope: MRope | None
    prefix: str  # the start of every decoder weight's name in the checkpoint, except the LM head's
    tie_word_embeddings: bool
    rotary_dim: int | None = None  # RoPE turns a head's first channels; None means all of them
    # Only layers whose names end in one of these load a stored bias. None means all layers.
    biased_layers: tuple[str, ...] | None = None
    model_class: str = LLAMA_DECODER  # an import string, so that a config needs no torch

    @classmethod
    def parse(
        cls,
        config: dict[str, Any],
        *,
        prefix: str,
        tied: bool,
        mrope: MRope | None = None,
        partial_rotary: bool = False,
        **fields: Any,
    ) -> Self:
        """Reads a decoder's keys from config.json or its `text_config`.

        `mrope` is the family's default, if it has M-RoPE. `partial_rotary` says that it follows
        `partial_rotary_factor`. `fields` sets any other field.
        """
        rope = rope_parameters(config, ("default", "mrope", "llama3", "yarn"), partial_rotary)
        scaling, context = parse_scaling(rope, config), config["max_position_embeddings"]
        if isinstance(scaling, YarnScaling):
            # YaRN extends the context. Qwen's model cards tell users to enable it without raising
            # max_position_embeddings, so the extended length is computed here.
            context = max(context, int(scaling.factor * scaling.original_max_position_embeddings))
        _check_layers(config, context)
        num_heads = config.get("num_attention_heads", 32)
        head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
        return cls(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            num_layers=config["num_hidden_layers"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_dim=head_dim,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            max_positions=context,
            rope_theta=rope["rope_theta"],
            rope_scaling=scaling,
            mrope=mrope.configured(rope, head_dim) if mrope else None,
            prefix=prefix,
            tie_word_embeddings=tied,
            rotary_dim=parse_rotary_dim(rope, head_dim),
            **fields,
        )

    @property
    def embeddings(self) -> str:
        """The name of the embedding table in the checkpoint."""
        return f"{self.prefix}.embed_tokens"

    @property
    def tp_sizes(self) -> list[int]:
        """The tensor-parallel sizes that give each rank whole query heads and their KV heads."""
        divisors = (n for n in range(1, self.num_heads + 1) if self.num_heads % n == 0)
        return [n for n in divisors if self.num_kv_heads % n == 0 or n % self.num_kv_heads == 0]

    def spec(self, tp_size: int = 1, weight_format: WeightFormat = "bf16") -> ModelSpec:
        """Describes the matrices and caches that one rank holds."""
        layers = (self.layer_spec(n, tp_size, weight_format) for n in range(self.num_layers))
        shape = math.ceil(self.vocab_size / tp_size), self.hidden_size
        head = MatrixSpec("head", *shape, weight_format)
        table = MatrixSpec("embedding", *shape, weight_format, uses_per_row=0)
        others = (head,) if self.tie_word_embeddings else (table, head)
        return ModelSpec(tuple(layers), others).with_role_formats()

    def layer_spec(self, index: int, tp_size: int, weight_format: WeightFormat) -> LayerSpec:
        num_heads, num_kv_heads = self.num_heads // tp_size, math.ceil(self.num_kv_heads / tp_size)
        query_size, kv_size = num_heads * self.head_dim, num_kv_heads * self.head_dim
        matrices = (
            MatrixSpec("qkv", query_size + 2 * kv_size, self.hidden_size, weight_format),
            MatrixSpec("attention_output", self.hidden_size, query_size, weight_format),
            *self.mlp_spec(index, tp_size, weight_format),
        )
        return LayerSpec(
            matrices,
            AttentionSpec(num_heads, num_kv_heads, self.head_dim),
            FullAttentionCache(num_kv_heads, self.head_dim),
        )

    def mlp_spec(
        self, index: int, tp_size: int, weight_format: WeightFormat
    ) -> tuple[MatrixSpec, ...]:
        size = math.ceil(self.intermediate_size / tp_size)
        return (
            MatrixSpec("mlp_up", 2 * size, self.hidden_size, weight_format),
            MatrixSpec("mlp_down", self.hidden_size, size, weight_format),
        )


def _check_layers(config: dict[str, Any], context: int) -> None:
    """Refuses any layer that lacks full causal attention or a SiLU gate."""
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(
            f"a decoder with the activation {activation!r} (hidden_act) is not supported"
        )
    window = config.get("sliding_window")
    if config.get("use_sliding_window", window and window < context):
        key = "use_sliding_window" if "use_sliding_window" in config else "sliding_window"
        raise ValueError(f"{key} is set, and sliding-window attention is not supported")
    if others := set(config.get("layer_types") or ()) - {"full_attention", "attention"}:
        raise ValueError(f"layer_types has {min(others)!r}; only full_attention is supported")
    if config.get("is_causal") is False:
        raise ValueError("is_causal is false; only causal attention is supported")
    if config.get("per_layer_config"):
        raise ValueError("per_layer_config is not supported")
