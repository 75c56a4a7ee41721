"""Qwen2 and Qwen3-MoE against transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from checkpoints import GONE, edited
from rig import GREEDY, Rig, deploy
from text_checkpoints import MIXED_LAYERS, write_text_model
from vlm_server import LLM
from vlm_server.types.errors import StartError

CHAT = [{"role": "user", "content": "The river runs past the market. Où est le 橋? " * 3}]
FLOAT32, BFLOAT16 = 2e-4, 0.12
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def write(qwen3, tmp_path):
    return lambda model_type, **keys: write_text_model(tmp_path, qwen3, model_type, **keys)


def gap(folder, **settings):
    return oracle.gap(folder, CHAT, Rig(folder, **{"dtype": "float32"} | settings).answer(CHAT))


def change_tensors(folder, changes):
    """Replaces the named tensors, and removes those that are mapped to None."""
    tensors = load_file(file := folder / "model.safetensors") | changes
    kept = {name: x.clone() for name, x in tensors.items() if x is not None}
    file.unlink()
    save_file(kept, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("qwen2", {}),
        ("qwen2", {"tie_word_embeddings": True, "sliding_window": 8}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"attention_bias": True, "fused_experts": True}),
        ("qwen3_moe", MIXED_LAYERS),
        ("qwen3_moe", {"num_experts": 0}),
    ],
    ids=str,
)
def test_logits_agree_and_every_tensor_is_used(write, model_type, keys, caplog):
    assert gap(write(model_type, **keys)) < FLOAT32
    assert "unused" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [("qwen2", {}), ("qwen3_moe", MIXED_LAYERS | {"moe_intermediate_size": 45})],
    ids=["qwen2", "qwen3_moe"],
)
def test_two_ranks_agree_with_yarn(write, model_type, keys):
    folder = write(model_type, rope_parameters=dict(YARN), **keys)
    # transformers' default kernel for experts refuses an odd size, which we split unevenly.
    edited(folder, "config.json", {"experts_implementation": "eager"})
    with LLM(folder, max_model_len=256, dtype="float32", tensor_parallel_size=2) as llm:
        (output,) = llm.chat(CHAT, GREEDY, use_tqdm=False)
    assert oracle.gap(folder, CHAT, oracle.tokens_of(output)) < FLOAT32


@pytest.mark.parametrize(
    ("model_type", "keys"),
    # With every expert chosen, rounding cannot swap two that nearly tie.
    [("qwen2", {}), ("qwen3_moe", MIXED_LAYERS | {"num_experts_per_tok": 12})],
    ids=["qwen2", "qwen3_moe"],
)
def test_the_native_kernels_agree_with_yarn(write, model_type, keys):
    folder = write(model_type, rope_parameters=dict(YARN), **keys)
    assert gap(folder, dtype="bfloat16") < BFLOAT16


def test_qwen3_moe_is_read_as_published(write):
    folder = write("qwen3_moe", norm_topk_prob=True)
    edited(folder, "config.json", {"num_local_experts": GONE, "num_experts": 12})
    assert "model.layers.3.mlp.experts.11.up_proj.weight" in load_file(folder / "model.safetensors")
    assert gap(folder) < FLOAT32


def test_qwen2_leaves_a_stored_output_bias_unused(write, caplog):
    name = "model.layers.0.self_attn.o_proj.bias"
    folder = change_tensors(write("qwen2", attention_bias=True), {name: torch.ones(96)})
    assert gap(folder) < FLOAT32
    assert f"unused: '{name}'" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "name", "tensor"),
    [
        ("qwen2", "self_attn.k_proj.bias", None),
        ("qwen3_moe", "mlp.experts.7.up_proj.weight", None),
        ("qwen3_moe", "mlp.experts.7.down_proj.weight", torch.ones(44, 96)),
        ("qwen3_moe", "mlp.experts.7.gate_proj.weight", torch.ones(44, 96, dtype=torch.int8)),
    ],
    ids=["no bias", "no matrix", "transposed", "integers"],
)
def test_a_missing_or_wrong_tensor_is_named(write, model_type, name, tensor):
    folder = change_tensors(write(model_type), {f"model.layers.2.{name}": tensor})
    with pytest.raises(ValueError, match=f"model.layers.2.{name}"):
        Rig(folder)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("qwen2", "use_sliding_window", True),
        ("qwen2", "hidden_act", "gelu"),
        ("qwen3_moe", "use_sliding_window", True),
        ("qwen3_moe", "num_experts_per_tok", 129),
        ("qwen3_moe", "decoder_sparse_step", 0),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused_by_name(tmp_path, model_type, key, value):
    with pytest.raises(StartError, match=key):
        deploy(edited(tmp_path, "config.json", {"model_type": model_type, key: value}))
