"""Qwen3.5 checkpoints: small ones with random weights, and the 27B's configs without weights."""

import json

import torch
import transformers as hf

from checkpoints import HALVES, QWEN_TEMPLATE, QWEN_TOKENS, SPARE_IDS, small_tokenizer, teach

LINEAR, FULL = "linear_attention", "full_attention"
TEXT = {
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, LINEAR],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 4096,
}
ROPE = {"rope_theta": 500, "mrope_section": [6, 5, 5], "partial_rotary_factor": 0.5}
MLP = {"intermediate_size": 200}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 44}
EXPERTS |= {"shared_expert_intermediate_size": 74}
TOWER = {"hidden_size": 144, "num_heads": 2, "intermediate_size": 172, "depth": 2}
TOWER |= {"num_position_embeddings": 7 * 7}
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# As in the published templates, the next turn does not repeat this opening of the answer.
THINKING = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
PLAIN_TEMPLATE = QWEN_TEMPLATE.replace("OPENING", "")
THINKING_TEMPLATE = QWEN_TEMPLATE.replace("OPENING", THINKING)


def write_qwen3_5(
    folder,
    moe=False,
    text=None,
    vision=None,
    *,
    text_only=False,
    tied=False,
    fused_experts=False,
    template=PLAIN_TEMPLATE,
    script=None,
):
    """Saves a small Qwen3.5. `text` and `vision` change its sizes; a `script` fixes its answer."""
    tokenizer = small_tokenizer(QWEN_TOKENS, chat_template=template, eos_token="<|im_end|>")
    tokenizer.add_tokens(TAGS)
    tokenizer.add_tokens([piece for piece in script or () if len(tokenizer.encode(piece)) > 1])
    tokenizer.save_pretrained(folder)
    ids, model_type = tokenizer.convert_tokens_to_ids, "qwen3_5_moe" if moe else "qwen3_5"
    sizes = TEXT | (EXPERTS if moe else MLP) | {"vocab_size": len(tokenizer) + SPARE_IDS}
    sizes |= {"rope_parameters": dict(ROPE), "tie_word_embeddings": tied} | (text or {})
    if text_only:
        config = hf.AutoConfig.for_model(f"{model_type}_text", **sizes)
        model = hf.AutoModelForCausalLM.from_config(config)
    else:
        config = hf.AutoConfig.for_model(
            model_type,
            text_config=sizes,
            vision_config=TOWER | {"out_hidden_size": sizes["hidden_size"]} | (vision or {}),
            image_token_id=ids("<|image_pad|>"),
            video_token_id=ids("<|video_pad|>"),
            vision_start_token_id=ids("<|vision_start|>"),
            vision_end_token_id=ids("<|vision_end|>"),
            tie_word_embeddings=tied,
        )
        model = hf.AutoModelForImageTextToText.from_config(config)
        _write_image_processor(folder, 64**2, 384**2)
    _randomize(model)
    if script:
        token_ids = [tokenizer.encode(x)[0] for x in ("\n", *script, tokenizer.eos_token)]
        teach(model, token_ids, norm_weight=0)  # its norms scale by 1 + weight
    model.generation_config = hf.GenerationConfig()  # only the tokenizer names the stop token
    model.bfloat16().save_pretrained(folder, save_original_format=not fused_experts)
    return folder


def write_27b_configs(folder):
    """Writes configs with the sizes of Qwen3.5-27B, and neither weights nor a tokenizer."""
    rope = {"rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    text = {"hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 64}
    text |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
    text |= {"max_position_embeddings": 262_144, "rope_parameters": rope}
    config = hf.Qwen3_5Config(text_config=text, vision_config={"out_hidden_size": 5120})
    config.save_pretrained(folder)
    _write_image_processor(folder, 256**2, 4096**2)
    return folder


def _write_image_processor(folder, min_pixels, max_pixels):
    size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
    images = HALVES | {"size": size, "patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))


@torch.no_grad()
def _randomize(model):
    """Makes every tensor random, and large enough to move the logits."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-4, -1)  # a slow decay, so that a lost or stale state shows
        elif weight.dim() == 1:  # most of the decoder's norms multiply by 1 + weight
            is_plain_norm = name.endswith("weight") and ("visual" in name or "linear_attn" in name)
            weight.normal_(float(is_plain_norm), 0.25)
        elif "embed_tokens" in name or "pos_embed" in name:
            weight.normal_(0, 0.25)
        else:
            # A router needs clear choices, as a trained one has, or rounding would swap experts.
            gain = 3 if name.endswith("mlp.gate.weight") else 2 if "lm_head" in name else 1
            inputs = weight.shape[-1] if ".experts." in name else weight[0].numel()
            weight.normal_(0, gain / inputs**0.5)
