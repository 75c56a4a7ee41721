"""Reads the config keys of Gemma 4's decoder, as transformers does."""

from typing import Any

from vlm_server.families import towers
from vlm_server.families.decoders import attention_biases, text_config
from vlm_server.text_decoder.gemma4_config import Gemma4Config, LayerType, ProportionalRope

Json = dict[str, Any]
SLIDING, GLOBAL = "sliding_attention", "full_attention"
GLOBAL_PERIOD = 6  # without `layer_types`, every sixth layer is global
DEFAULTS: Json = {  # transformers' values for the keys that a config leaves out
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    "tie_word_embeddings": True,
}
DEFAULT_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def decoder_config(config: Json, prefix: str, has_tower: bool) -> Gemma4Config:
    """Reads the decoder from a whole config.json."""
    text = text_config(config, DEFAULTS)
    _check(text)
    names = _layer_type_names(text)
    by_name = {name: _layer_type(text, name, names) for name in names}
    layer_types = tuple(by_name[name] for name in names)
    return Gemma4Config(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        intermediate_size=text["intermediate_size"],
        num_layers=len(names),
        num_heads=text["num_attention_heads"],
        num_kv_heads=layer_types[0].num_kv_heads,
        head_dim=layer_types[0].head_dim,
        norm_eps=text["rms_norm_eps"],
        max_positions=text["max_position_embeddings"],
        rope_theta=layer_types[0].rope.theta,
        rope_scaling=None,
        mrope=None,
        prefix=prefix,
        tie_word_embeddings=text["tie_word_embeddings"],
        biased_layers=attention_biases(text),
        model_class="vlm_server.text_decoder.gemma4:Gemma4Decoder",
        layer_types=layer_types,
        bidirectional_images=has_tower and text.get("use_bidirectional_attention") == "vision",
        logit_cap=text.get("final_logit_softcapping"),
        **_experts(text),
        **_per_layer_inputs(text),
        num_kv_shared_layers=_num_kv_shared_layers(text, names),
        double_wide_mlp=bool(text.get("use_double_wide_mlp")),
    )


def _check(text: Json) -> None:
    if towers.ACTIVATIONS.get(activation := text["hidden_activation"]) != "gelu_tanh":
        raise ValueError(f"a decoder with hidden_activation {activation!r} is not supported")
    if (mode := text.get("use_bidirectional_attention")) not in (None, "vision"):
        raise ValueError(f"use_bidirectional_attention {mode!r} is not supported")
    if text.get("is_causal") is False:
        raise ValueError("is_causal is false; only causal attention is supported")
    if text.get("rope_scaling"):
        raise ValueError("rope_scaling is not supported; use rope_parameters for each layer type")
    if (cap := text.get("final_logit_softcapping")) is not None and cap <= 0:
        raise ValueError(f"final_logit_softcapping is {cap}, and must be positive or null")


def _layer_type_names(text: Json) -> list[str]:
    count, names = text["num_hidden_layers"], text.get("layer_types")
    if names is None:
        names = [SLIDING if (n + 1) % GLOBAL_PERIOD else GLOBAL for n in range(count)]
    if len(names) != count:
        raise ValueError(f"layer_types has {len(names)} entries, and num_hidden_layers is {count}")
    if others := set(names) - {SLIDING, GLOBAL}:
        raise ValueError(f"layer_types has {min(others)!r}, which is not supported")
    return [*names[:-1], GLOBAL]  # as in transformers, the last layer is global whatever its entry


def _layer_type(text: Json, name: str, names: list[str]) -> LayerType:
    sizes = {_head_sizes(text, index, name) for index, each in enumerate(names) if each == name}
    if len(sizes) > 1:
        raise ValueError(f"per_layer_config must give all {name} layers the same heads")
    num_kv_heads, head_dim = sizes.pop()
    if text["num_attention_heads"] % num_kv_heads:
        raise ValueError(f"num_attention_heads is no multiple of the {name} layers' KV heads")
    rope = _rope((text.get("rope_parameters") or DEFAULT_ROPE)[name])
    if name == GLOBAL:
        return LayerType(num_kv_heads, head_dim, rope, None, bool(text.get("attention_k_eq_v")))
    if not isinstance(window := text["sliding_window"], int) or window < 1:
        raise ValueError(f"sliding_window is {window!r}, and must be at least 1")
    return LayerType(num_kv_heads, head_dim, rope, window, False)


def _head_sizes(text: Json, index: int, name: str) -> tuple[int, int]:
    """Returns a layer's number of KV heads, and its head size.

    The published configs have keys for the global layers. transformers saves `per_layer_config`
    in their place, and ignores them if it finds that.
    """
    layer = dict(text)
    if "per_layer_config" in text:
        overrides = {int(key): value for key, value in (text["per_layer_config"] or {}).items()}
        layer |= overrides.get(index, {})
        changed = {key for key, value in layer.items() if value != text.get(key)}
        if others := changed - {"head_dim", "num_key_value_heads"}:
            raise ValueError(f"{min(others)!r} in per_layer_config is not supported")
    elif name == GLOBAL:
        layer["head_dim"] = text["global_head_dim"]
        if text.get("attention_k_eq_v") and text.get("num_global_key_value_heads"):
            layer["num_key_value_heads"] = text["num_global_key_value_heads"]
    return layer["num_key_value_heads"], layer["head_dim"]


def _rope(rope: Json) -> ProportionalRope:
    proportion = rope.get("partial_rotary_factor", 1.0)
    if (rope_type := rope["rope_type"]) == "proportional":
        if not 0 <= proportion <= 1 or rope.get("factor", 1.0) <= 0:
            raise ValueError("partial_rotary_factor must be from 0 to 1, and RoPE's factor above 0")
        return ProportionalRope(rope["rope_theta"], proportion, rope.get("factor", 1.0))
    if rope_type != "default":
        raise ValueError(f"rope scaling of type {rope_type!r} is not supported")
    # transformers ignores this key and other servers obey it, so its meaning is unclear.
    if proportion not in (None, 1):
        raise ValueError("a partial_rotary_factor other than 1 needs the rope_type 'proportional'")
    return ProportionalRope(rope["rope_theta"])


def _experts(text: Json) -> Json:
    if not text.get("enable_moe_block"):
        return {}
    for key in "num_experts", "top_k_experts", "moe_intermediate_size":
        if (text.get(key) or 0) < 1:
            raise ValueError(f"enable_moe_block is set, so {key} must be at least 1")
    count, top_k = text["num_experts"], text["top_k_experts"]
    if top_k > count:
        raise ValueError(f"top_k_experts is {top_k}, and there are {count} experts")
    size = text["moe_intermediate_size"]
    return {"num_experts": count, "experts_per_token": top_k, "moe_intermediate_size": size}


def _per_layer_inputs(text: Json) -> Json:
    if not (size := text["hidden_size_per_layer_input"]):
        return {}
    num_rows, pad = text["vocab_size_per_layer_input"], text.get("pad_token_id") or 0
    if num_rows < text["vocab_size"]:
        raise ValueError("a vocab_size_per_layer_input below vocab_size is not supported")
    if not 0 <= pad < num_rows:
        raise ValueError(f"pad_token_id is {pad}, which is not in the vocabulary")
    return {"per_layer_input_size": size, "per_layer_vocab_size": num_rows, "pad_token_id": pad}


def _num_kv_shared_layers(text: Json, names: list[str]) -> int:
    count: int = text["num_kv_shared_layers"]
    if not 0 <= count < len(names) or set(names[: len(names) - count]) != set(names):
        raise ValueError(
            f"num_kv_shared_layers is {count}, and must leave one layer of each type its own cache"
        )
    return count
