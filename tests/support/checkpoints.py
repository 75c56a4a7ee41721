"""Small checkpoints with random weights, saved by transformers. Their answers mean nothing."""

import functools
import itertools
import json

import sentencepiece
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GONE = ...
SPARE_IDS = 11  # real heads have more rows than their tokenizers have tokens
CORPUS = [
    "What is in this picture? Compare the left one with the right one, please.",
    "system user assistant\n\nThe river runs past the market, and the bridge crosses it.\n\n",
]

QWEN_TOKENS = [f"<|{name}|>" for name in ("im_start", "im_end", "vision_start", "vision_end")]
QWEN_TOKENS += ["<|image_pad|>", "<|video_pad|>"]
QWEN_TEMPLATE = """\
{% if tools %}
<|im_start|>system
Call these within <tool_call></tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}({{ turn.reasoning_content }}){% endif %}
{% if turn.content is string %}{{ turn.content }}{% else %}
{% for part in turn.content %}
{% if part.type == 'text' %}{{ part.text }}{% elif turn.role in ('user', 'tool') %}
<|vision_start|>{{ '<|image_pad|>' if part.type == 'image' else '<|video_pad|>' }}<|vision_end|>\
{% endif %}
{% endfor %}
{% endif %}
{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
OPENING{% endif %}"""
# Like Qwen3's template, it takes only strings and leaves the model to open its reasoning.
TEXT_TEMPLATE = """\
{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

SMOL_TOKENS = ["<s>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
SMOL_TEMPLATE = """\
{{ bos_token }}{% for turn in messages %}{{ turn.role }}: {% if turn.content is string %}\
{{ turn.content }}{% else %}{% for part in turn.content %}{{ part.get('text', '<image>') }}\
{% endfor %}{% endif %}<end_of_utterance>
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 44}
DECODER = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
}


def write_qwen(folder, thinking=False, tied=False, text=None, vision=None, script=None, moe=False):
    """Saves a Qwen3-VL. `text` and `vision` change its sizes; a `script` fixes its answer."""
    template = QWEN_TEMPLATE.replace("OPENING", "<think>\n" if thinking else "")
    tokenizer = small_tokenizer(QWEN_TOKENS, chat_template=template, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens([piece for piece in script or () if len(tokenizer.encode(piece)) > 1])
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids
    rope = {"rope_type": "default", "rope_theta": 500, "mrope_section": [6, 5, 5]}
    config = (hf.Qwen3VLMoeConfig if moe else hf.Qwen3VLConfig)(
        text_config=DECODER
        | (EXPERTS if moe else {})
        | {"vocab_size": len(tokenizer) + SPARE_IDS, "rope_parameters": rope}
        | (text or {}),
        vision_config={
            # Heads of 72, and an MLP that is no whole number of vectors, as in the 8B.
            "hidden_size": 144,
            "num_heads": 2,
            "intermediate_size": 172,
            "depth": 3,
            "deepstack_visual_indexes": [0, 1],
            "out_hidden_size": (DECODER | (text or {}))["hidden_size"],
            "num_position_embeddings": 7 * 7,
            "patch_size": 16,
        }
        | (vision or {}),
        image_token_id=ids("<|image_pad|>"),
        video_token_id=ids("<|video_pad|>"),
        vision_start_token_id=ids("<|vision_start|>"),
        vision_end_token_id=ids("<|vision_end|>"),
        tie_word_embeddings=tied,
    )
    kind = hf.Qwen3VLMoeForConditionalGeneration if moe else hf.Qwen3VLForConditionalGeneration
    save_random(kind, config, tokenizer, folder, script)
    size = {"shortest_edge": 64 * 64, "longest_edge": 384 * 384}
    images = HALVES | {"size": size, "patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder


def write_small_8b(folder):
    """Saves a model with the 8B's heads and vision width, so that the same kernels are chosen."""
    rope = {"rope_type": "default", "rope_theta": 500, "mrope_section": [24, 20, 20]}
    text = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "rope_parameters": rope}
    vision = {"hidden_size": 1152, "num_heads": 16, "depth": 2, "deepstack_visual_indexes": [0]}
    return write_qwen(folder, text=text, vision=vision | {"intermediate_size": 1076})


def write_smolvlm(folder):
    tokenizer = small_tokenizer(SMOL_TOKENS, bos_token="<s>", eos_token="<end_of_utterance>")
    images = hf.Idefics3ImageProcessorPil(
        size={"longest_edge": 192}, max_image_size={"longest_edge": 64}, **HALVES
    )
    processor = hf.Idefics3Processor(images, tokenizer, 16, chat_template=SMOL_TEMPLATE)
    processor.save_pretrained(folder)
    config = hf.Idefics3Config(
        text_config=DECODER | {"model_type": "llama", "vocab_size": len(tokenizer) + SPARE_IDS},
        vision_config={
            "hidden_size": 64,
            "num_attention_heads": 4,
            "intermediate_size": 100,
            "num_hidden_layers": 2,
            "image_size": 64,
            "patch_size": 8,
        },
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        scale_factor=2,
    )
    save_random(
        hf.Idefics3ForConditionalGeneration, config, tokenizer, folder, max_shard_size="300KB"
    )
    return folder


def write_qwen3(folder):
    tokenizer = small_tokenizer(QWEN_TOKENS, chat_template=TEXT_TEMPLATE, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    config = hf.Qwen3Config(
        **DECODER, vocab_size=len(tokenizer) + SPARE_IDS, tie_word_embeddings=True
    )
    save_random(hf.Qwen3ForCausalLM, config, tokenizer, folder)
    return folder


def write_llama(folder):
    """Saves a Llama with Llama 3's RoPE scaling, and only a SentencePiece tokenizer, like Yi."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=330,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    template = "{% for turn in messages %}{{ bos_token + turn.content + eos_token }}{% endfor %}"
    names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    options = {"chat_template": template, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | options))
    rope = {"rope_type": "llama3", "rope_theta": 500, "original_max_position_embeddings": 64}
    rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = hf.LlamaConfig(
        **DECODER | {"num_key_value_heads": 1}, vocab_size=330, rope_parameters=rope
    )
    save_random(hf.LlamaForCausalLM, config, hf.AutoTokenizer.from_pretrained(folder), folder)
    return folder


def edited(folder, file, changes):
    """Sets dotted keys in a JSON file, which need not exist. The value GONE removes a key."""
    path = folder / file
    config = json.loads(path.read_text()) if path.exists() else {}
    for dotted, value in changes.items():
        *parents, key = dotted.split(".")
        section = functools.reduce(dict.get, parents, config)
        section[key] = value
        if value is GONE:
            del section[key]
    path.write_text(json.dumps(config))
    return folder


@torch.no_grad()
def teach(model, token_ids, norm_weight=1):
    """Sets the weights so that each of these distinct tokens is always followed by the next.

    `norm_weight` is the weight at which the final norm scales by one.
    """
    assert len(set(token_ids)) == len(token_ids)
    decoder = model.get_decoder()
    for name, weight in decoder.named_parameters():
        weight.fill_(norm_weight if name == "norm.weight" else 0)
    model.lm_head.weight.zero_()
    for step, (token_id, following) in enumerate(itertools.pairwise(token_ids)):
        decoder.embed_tokens.weight[token_id, step] = 1
        model.lm_head.weight[following, step] = 5


def small_tokenizer(special_tokens, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens(special_tokens)
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


@torch.no_grad()
def save_random(model_class, config, tokenizer, folder, script=None, **options):
    """Saves a model in which every tensor is random, and large enough to move the logits."""
    torch.manual_seed(0)
    model = model_class(config)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_(1 if name.endswith("weight") else 0, 0.25)
        elif any(table in name for table in ("embed_tokens", "pos_embed", "position_embedding")):
            weight.normal_(0, 0.25)
        elif ".experts." in name:
            weight.normal_(0, weight.shape[2] ** -0.5)
        elif name.endswith("mlp.gate.weight"):
            # Large scores, as in a trained router, keep rounding from changing the top experts.
            weight.normal_(0, 3 / weight.shape[1] ** 0.5)
        else:
            weight.normal_(0, (2 if "lm_head" in name else 1) / weight[0].numel() ** 0.5)
    if script:
        teach(model, [tokenizer.encode(piece)[0] for piece in ("\n", *script, tokenizer.eos_token)])
    model.generation_config = hf.GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    model.bfloat16().save_pretrained(folder, **options)
