"""Small text models of any type, with every tensor randomised, saved by transformers."""

import torch
import transformers as hf

from checkpoints import DECODER, EXPERTS

# Layers 1 and 5 have experts: every second layer, except for those in mlp_only_layers.
MIXED_LAYERS = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}


def write_text_model(folder, tokenizer_folder, model_type, fused_experts=False, **keys):
    """`keys` change the config. Experts are stored one by one, as published, unless fused."""
    tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.save_pretrained(folder)
    sizes = DECODER | (EXPERTS if model_type.endswith("moe") else {})
    config = hf.AutoConfig.for_model(model_type, vocab_size=len(tokenizer) + 11, **sizes | keys)
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() == 1 or "embed_tokens" in name:
            weight.data.normal_(1 if name.endswith("norm.weight") else 0, 0.25)
        else:
            # A router needs clear choices, as a trained one has, or rounding would swap experts.
            gain = 3 if name.endswith("mlp.gate.weight") else 1
            weight.data.normal_(0, gain / weight.shape[-1] ** 0.5)
    model.generation_config = hf.GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    model.bfloat16().save_pretrained(folder, save_original_format=not fused_experts)
    return folder
