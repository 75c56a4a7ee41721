"""Reads the config of an EAGLE-3 head, in the original layout or that of `speculators`."""

import contextlib
from typing import Any

from vlm_server.families import llama, stored
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.text_decoder.config import LM_HEAD, DecoderConfig
from vlm_server.text_decoder.draft_config import Eagle3Config
from vlm_server.text_decoder.rotary import MRope
from vlm_server.types.errors import StartError

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
LAYER_TYPES = "llama", "qwen3"
MAX_TARGET_LAYERS = 8  # the most parts that the CPU kernels join


def is_eagle3(config: dict[str, Any]) -> bool:
    if "speculators_model_type" in config:
        return bool(config["speculators_model_type"] == "eagle3")
    return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


def describe(head: Checkpoint, target: DecoderConfig, target_files: Checkpoint) -> Eagle3Config:
    """Raises ValueError for a head that we do not run, or that was made for another model."""
    config = head.json("config.json")
    layer_config = config.get("transformer_layer_config", config)
    layer, options = _layer(layer_config), (config.get("eagle_config") or {}) | config
    if options.get("use_aux_hidden_state") is False:
        raise ValueError("use_aux_hidden_state is false, which is not supported")
    expected = config.get("target_hidden_size") or layer.hidden_size, layer.vocab_size
    if expected != (actual := (target.hidden_size, target.vocab_size)):
        raise ValueError(
            f"it is for a model whose hidden size and vocabulary are {expected}, not {actual}"
        )
    draft_vocab_size = config.get("draft_vocab_size") or layer.vocab_size
    # Without the weights, `plan` goes by what each layout usually has.
    names, is_nested = stored.tensor_names(head), layer_config is not config
    has_embeddings = "embed_tokens.weight" in names if names else is_nested
    of_head, of_target = _matrix(head, "embed_tokens"), _matrix(target_files, target.embeddings)
    if of_head and of_target and of_head.equals(of_target):  # most heads store a copy
        has_embeddings = False
    has_lm_head = not names or any(name.startswith(f"{LM_HEAD}.") for name in names)
    if not has_lm_head and draft_vocab_size != layer.vocab_size:
        raise ValueError(f"it has a vocabulary of its own, but no {LM_HEAD}")
    if layer.hidden_size != target.hidden_size and not (has_embeddings and has_lm_head):
        raise ValueError(
            f"its hidden size is not the model's, but it lacks embeddings or {LM_HEAD}"
        )
    return Eagle3Config(
        layer=layer,
        model_class="vlm_server.text_decoder.eagle3:Eagle3Head",
        target_layers=_target_layers(config, target.num_layers),
        target_hidden_size=target.hidden_size,
        draft_vocab_size=draft_vocab_size,
        has_embeddings=has_embeddings,
        has_lm_head=has_lm_head,
        has_qk_norms=layer_config.get("model_type") == "qwen3",
        norm_before_residual=bool(options.get("norm_before_residual")),
        norm_before_fc=bool(options.get("norm_before_fc")),
        fc_norm=bool(options.get("fc_norm")),
        norm_output=bool(options.get("norm_output")),
    )


def _matrix(checkpoint: Checkpoint, module: str) -> stored.StoredTensor | None:
    with contextlib.suppress(StartError, OSError, ValueError):  # `plan` needs no weights
        tensors = (each for file in checkpoint.weight_files() for each in stored.read_header(file))
        return next((each for each in tensors if each.name == f"{module}.weight"), None)
    return None


def _layer(config: dict[str, Any]) -> DecoderConfig:
    if (kind := config.get("model_type", "llama")) not in LAYER_TYPES:
        raise ValueError(f"its layer is of the type {kind!r}; only llama and qwen3 are supported")
    if (count := config.get("num_hidden_layers", 1)) != 1:
        raise ValueError(f"it has {count} layers; only heads of one layer are supported")
    rope, mrope = config.get("rope_scaling") or config.get("rope_parameters") or {}, None
    if sections := rope.get("mrope_section"):
        mrope = MRope(tuple(sections), interleaved=bool(rope.get("mrope_interleaved")))
    text = llama.DEFAULTS | config | {"num_hidden_layers": 1}
    return DecoderConfig.parse(text, prefix="", tied=False, mrope=mrope, partial_rotary=True)


def _target_layers(config: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    """Returns the layers whose inputs the head reads. `num_layers` means the last one's output."""
    # In `eagle_config`, SpecForge names the layers whose outputs are read.
    outputs = (config.get("eagle_config") or {}).get(LAYER_IDS) or ()
    given = config.get(LAYER_IDS) or [index + 1 for index in outputs]
    layers = tuple(given or (2, num_layers // 2, num_layers - 3))
    if len(layers) > MAX_TARGET_LAYERS:
        raise ValueError(f"it reads {len(layers)} layers; up to {MAX_TARGET_LAYERS} are supported")
    if not all(n in range(num_layers + 1) for n in layers):
        raise ValueError(f"it reads the layers {list(layers)}, and the model has {num_layers}")
    return layers
