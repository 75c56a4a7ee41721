"""Small random checkpoints of Gemma 4's three shapes, and the published sizes without weights."""

import base64
import io
import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from tokenizers import processors
from transformers.video_utils import VideoMetadata

from chats import picture, user, video
from checkpoints import SPARE_IDS, small_tokenizer
from files import video_file
from vlm_server.families import registry
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.kernels.checkpoint_formats import files
from vlm_server.tools.verify.processors import open_processor
from vlm_server.tools.verify.trace import reference_of

SHAPES = "dense", "moe", "e"
WINDOW = 24  # shorter than an image, and no whole number of pages
SLIDING, GLOBAL = "sliding_attention", "full_attention"

MEDIA_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
PAIRED = "turn", "channel", "tool", "tool_call", "tool_response"
TOKENS = ["<pad>", "<eos>", "<bos>", "<|think|>", '<|"|>', "<|video|>", *MEDIA_TOKENS.values()]
TOKENS += [token for name in PAIRED for token in (f"<|{name}>", f"<{name}|>")]
END_TOKENS = ["<eos>", "<turn|>", "<|tool_response>"]
TEMPLATE = """\
{{ bos_token }}{% for turn in messages %}\
<|turn>{{ 'model' if turn.role == 'assistant' else turn.role }}
{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}\
{{ part.text if part.type == 'text' else '<|video|>' if part.type == 'video' else '<|image|>' }}\
{% endfor %}{% endif %}<turn|>
{% endfor %}{% if add_generation_prompt %}<|turn>model
{% endif %}"""

LARGE = {
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
}
TEXT = {
    "hidden_size": 96,
    "intermediate_size": 201,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, GLOBAL, SLIDING, GLOBAL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "max_position_embeddings": 4096,
    "final_logit_softcapping": 8.0,  # low enough to change the logits of a random model
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 50},
        GLOBAL: {"rope_type": "proportional", "rope_theta": 500, "partial_rotary_factor": 0.25},
    },
}
DENSE = TEXT | LARGE | {"num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 4}
SMALL_TEXT = {
    "dense": DENSE,
    "moe": DENSE | EXPERTS | {"moe_intermediate_size": 44},
    "e": TEXT
    | {"num_hidden_layers": 5, "layer_types": [SLIDING, GLOBAL, SLIDING, SLIDING, GLOBAL]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
}


def _tower(heads, head_dim, intermediate_size, num_layers, **keys):
    sizes = {"hidden_size": heads * head_dim, "intermediate_size": intermediate_size}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": head_dim}
    return sizes | {"num_hidden_layers": num_layers} | keys


SMALL_VISION = {
    "dense": _tower(2, 72, 172, 2, standardize=True, position_embedding_size=3360),
    "moe": _tower(2, 32, 100, 1, standardize=True, position_embedding_size=3360),
    "e": _tower(2, 32, 100, 2, use_clipped_linears=True, position_embedding_size=3360),
}


def _published(hidden_size, intermediate_size, num_layers, heads, kv_heads, **keys):
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | {"num_hidden_layers": num_layers, "final_logit_softcapping": 30.0} | keys


LONG = LARGE | {"sliding_window": 1024, "max_position_embeddings": 262_144}
LARGE_TOWER = _tower(16, 72, 4304, 27, standardize=True)
PUBLISHED = {
    "31B": (_published(5376, 21_504, 60, 32, 16, num_global_key_value_heads=4) | LONG, LARGE_TOWER),
    "26B-A4B": (
        _published(2816, 2112, 30, 16, 8, num_global_key_value_heads=2, moe_intermediate_size=704)
        | LONG
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8},
        LARGE_TOWER,
    ),
    "E2B": (
        _published(1536, 6144, 35, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True)
        | {"layer_types": ([SLIDING] * 4 + [GLOBAL]) * 7},
        _tower(12, 64, 3072, 16, use_clipped_linears=True),
    ),
}


def write_gemma4(folder, shape="dense", text=None, vision=None, text_only=False):
    """Saves one of `SHAPES`. `text` and `vision` change its config. An image has 70 tokens."""
    tokenizer = _write_tokenizer(folder)
    vocab_size = len(tokenizer) + SPARE_IDS
    sizes = {"vocab_size": vocab_size, "vocab_size_per_layer_input": vocab_size}
    tower = None if text_only else SMALL_VISION[shape] | (vision or {})
    _write_configs(folder, tokenizer, SMALL_TEXT[shape] | sizes | (text or {}), tower, 70, 4)
    torch.manual_seed(0)
    tensors = {name: _random(name, x.shape) for name, x in meta_tensors(folder).items()}
    # transformers embeds a placeholder in an answer as padding, so none may be a likely token.
    placeholders = tokenizer.convert_tokens_to_ids(["<|image|>", "<|video|>", "<|audio|>"])
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor[placeholders] = 0
    save_file({name: x.bfloat16() for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def write_published_sizes(folder, name="31B"):
    """Saves the configs of one of `PUBLISHED`, with a small tokenizer and no weights."""
    _write_configs(folder, _write_tokenizer(folder), *PUBLISHED[name], 280, 32)
    return folder


def use_meta_weights(folder, monkeypatch):
    """Makes the folder's model load from tensors that hold no values. Returns those tensors."""
    tensors = meta_tensors(folder)
    tensors |= {name: torch.ones(1) for name in tensors if name.endswith("layer_scalar")}
    (folder / "model.safetensors").touch()
    file = SimpleNamespace(keys=tensors.keys, get_tensor=tensors.get)
    monkeypatch.setattr(files, "_open", lambda _: file)
    return tensors


def meta_tensors(folder):
    """Returns the tensors that transformers would save for the folder's config, without values."""
    config = hf.AutoConfig.from_pretrained(folder)
    is_text = config.model_type == "gemma4_text"
    with torch.device("meta"):
        model = (hf.Gemma4ForCausalLM if is_text else hf.Gemma4ForConditionalGeneration)(config)
    tensors = dict(model.bfloat16().state_dict())
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return tensors


def inputs(folder, messages, **options):
    """Returns the arguments of transformers' model for a chat with any images."""
    parts = (part for turn in messages for part in turn["content"] if isinstance(part, dict))
    urls = (part["image_url"]["url"] for part in parts if part["type"] == "image_url")
    images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
    return _processed(folder, messages, images=images or None, **options)


def video_case(folder, count, rate, images=()):
    """Returns a chat with a lossless video and these images, and transformers' inputs for it."""
    frames = [picture(150, 60, seed) for seed in range(count)]
    chat = [
        user(video(video_file(frames, rate, "matroska", "ffv1")), "and", *images, "What happens?")
    ]
    parts = [{"type": "video"}, "and", *[{"type": "image"}] * len(images), "What happens?"]
    sampling = {"video_metadata": [VideoMetadata(count, rate)], "do_sample_frames": True}
    media = {"images": list(images) or None, "videos": [np.array(frames)]}
    return chat, _processed(folder, [user(*parts)], **media, videos_kwargs=sampling)


def _processed(folder, messages, **media):
    tokenizer, checkpoint = _tokenizer(folder), Checkpoint(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    if not any(media.values()):
        return {"input_ids": torch.tensor([tokenizer.encode(text, add_special_tokens=False)])}
    reference = reference_of(registry.describe(checkpoint), checkpoint)
    with open_processor(reference, tokenizer, for_video="videos" in media) as processor:
        given = processor(text=text, **media, add_special_tokens=False, return_tensors="pt")
    unused = "attention_mask", "video_metadata"
    return {name: value for name, value in given.items() if name not in unused}


@cache
def _tokenizer(folder):
    return hf.AutoTokenizer.from_pretrained(folder)


def _write_tokenizer(folder):
    """Saves a tokenizer that starts raw text with BOS, which the chat template also writes."""
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos")}
    tokenizer = small_tokenizer(
        TOKENS, chat_template=TEMPLATE, extra_special_tokens=MEDIA_TOKENS, **names
    )
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def _write_configs(folder, tokenizer, text, tower, max_soft_tokens, num_frames):
    """Saves configs in the published spelling. Without a `tower`, they are a text model's."""
    ids = tokenizer.convert_tokens_to_ids
    special = {f"{name}_token_id": ids(f"<{name}>") for name in ("pad", "eos", "bos")}
    text = {"model_type": "gemma4_text"} | special | text
    saved = {"config": text, "generation_config": {"eos_token_id": ids(END_TOKENS)}}
    if tower:
        tokens = MEDIA_TOKENS | {"video_token": "<|video|>"}
        saved["config"] = {f"{name}_id": ids(token) for name, token in tokens.items()}
        saved["config"] |= {"model_type": "gemma4", "text_config": text, "vision_config": tower}
        saved["config"]["tie_word_embeddings"] = text.get("tie_word_embeddings", True)
        patches = {"patch_size": 16, "pooling_kernel_size": 3}
        saved["processor_config"] = {
            "image_processor": patches | {"max_soft_tokens": max_soft_tokens},
            "video_processor": patches | {"max_soft_tokens": 70, "num_frames": num_frames},
        }
    for name, content in saved.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def _random(name, shape):
    """Draws a tensor, large enough to move the logits."""
    noise = torch.randn(shape)
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.45 + 0.1 * noise  # the scores are not scaled, so these keep them moderate
    if name.endswith(("model.norm.weight", "std_bias")):
        return noise  # with mixed signs in the last norm, a tied head does not repeat its input
    if name.endswith(("layer_scalar", "std_scale", "per_expert_scale")):
        return 0.6 + 0.6 * torch.rand(shape)
    if name.endswith(("_min", "_max")):
        return (1.5 + torch.rand(shape)) * (-1 if name.endswith("min") else 1)
    if name.endswith("router.scale"):
        # Large scores, as in a trained router, keep rounding from changing the top experts.
        return (1 + 0.25 * noise) * 3 * shape[0] ** 0.5
    if name.endswith("position_embedding_table"):
        return 0.5 * noise
    if len(shape) == 1:
        return name.endswith("weight") + 0.25 * noise
    return noise / shape[-1] ** 0.5
