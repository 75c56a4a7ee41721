"""Builds an additional_config with every key of AWS's Qwen3-VL tutorial, at any sizes."""


def nxdi(tp_size=2, length=4096, patches=2048, text=None, vision=None):
    both = {
        "batch_size": 1,
        "enable_bucketing": True,
        "world_size": tp_size,
        "tp_degree": tp_size,
        "cast_type": "as-declared",
        "logical_neuron_cores": 2,
        "cc_pipeline_tiling_factor": 2,
        "fused_qkv": True,
        **dict.fromkeys(["torch_dtype", "rpl_reduce_dtype"], "bfloat16"),
        **dict.fromkeys(["attn_kernel_enabled", "mlp_kernel_enabled"], False),
    }
    own_text = {
        "attention_dtype": "bfloat16",
        "qkv_kernel_enabled": True,
        **dict.fromkeys(["ctx_batch_size", "tkg_batch_size"], 1),
        **dict.fromkeys(["seq_len", "max_context_length"], length),
        "context_encoding_buckets": [2048, length],
        "token_generation_buckets": [2048, length],
    }
    own_vision = {"seq_len": patches, "max_context_length": patches, "buckets": [1024, patches]}
    towers = {
        "text_neuron_config": both | own_text | (text or {}),
        "vision_neuron_config": both | own_vision | (vision or {}),
    }
    return {"override_neuron_config": towers}
