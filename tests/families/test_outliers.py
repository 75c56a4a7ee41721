"""Outlier channels in a checkpoint cost the integer kernels no accuracy."""

import shutil
from fnmatch import fnmatch

import pytest
from safetensors.torch import load_file, save_file

import oracle
from chats import CHATS, ONE_IMAGE
from checkpoints import write_qwen
from rig import GREEDY, Rig
from vlm_server import LLM
from vlm_server.kernels.cpu.library import runnable_variants

pytestmark = pytest.mark.skipif("avx2" not in runnable_variants(), reason="needs the int16 kernels")
ALL = slice(None)
CHANNELS = [5, 21, 40]
QUERIES, KEYS, VALUES = ([first + n for n in (5, 41)] for first in (0, 144, 288))  # rotary pairs


def columns(channels):
    return ALL, channels


# Each entry scales some tensors up and others down equally, which keeps the model's function.
DECODER = {
    "before attention": (
        {"*.input_layernorm.weight": CHANNELS},
        {"*.[qkv]_proj.weight": columns(CHANNELS)},
    ),
    "before the MLP": (
        {"*.post_attention_layernorm.weight": CHANNELS},
        {
            "*.gate_proj.weight": columns(CHANNELS),
            "*.up_proj.weight": columns(CHANNELS),
            "*.mlp.gate.weight": columns(CHANNELS),
            "*.experts.gate_up_proj": (..., CHANNELS),
        },
    ),
    "inside the MLP": (
        {"*.up_proj.weight": CHANNELS, "*.experts.gate_up_proj": (ALL, 44 + 5)},
        {"*.down_proj.weight": columns(CHANNELS), "*.experts.down_proj": (..., 5)},
    ),
    "values": ({"*.v_proj.weight": 5}, {"*.o_proj.weight": columns([5, 37])}),
    "before the head": (
        {"*.language_model.norm.weight": CHANNELS},
        {"lm_head.weight": columns(CHANNELS)},
    ),
}
TOWER = {
    "before the tower's attention": ({"*.norm1.*": CHANNELS}, {"*.qkv.weight": columns(CHANNELS)}),
    "before one block's MLP": (
        {"*.blocks.1.norm2.*": CHANNELS},
        {"*.blocks.1.mlp.linear_fc1.weight": columns(CHANNELS)},
    ),
    "the tower's keys": ({"*.qkv.*": KEYS}, {"*.qkv.*": QUERIES}),
    "the tower's values": ({"*.qkv.*": VALUES}, {"*.attn.proj.weight": columns([5, 41])}),
}
DENSE = [*DECODER.values(), *TOWER.values()]
ONE_EXPERT = {"*.experts.gate_up_proj": (3, 44 + 9)}, {"*.experts.down_proj": (3, ALL, 9)}


def with_outliers(model, folder, changes, factor):
    weights = load_file(model / "model.safetensors")
    for change in changes:
        for places, by in zip(change, (factor, 1 / factor), strict=True):
            chosen = [(n, at) for like, at in places.items() for n in weights if fnmatch(n, like)]
            assert chosen
            for name, at in chosen:
                weights[name][at] *= by
    shutil.copytree(model, folder, dirs_exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def gap(model, variant="avx2", **settings):
    answer = Rig(model, cpu_kernels=variant, **settings).answer(ONE_IMAGE)
    return oracle.gap(model, ONE_IMAGE, answer)


@pytest.mark.parametrize("factor", [100, 50_000, 1 / 8192])
def test_outliers_everywhere_do_no_harm(qwen, tmp_path, factor):
    assert gap(with_outliers(qwen, tmp_path, DENSE, factor)) < 0.03


def test_outliers_in_experts_do_no_harm(tmp_path):
    plain = write_qwen(tmp_path / "plain", moe=True, text={"num_experts_per_tok": 12})
    for name, changes in {"all": DECODER.values(), "one": [ONE_EXPERT]}.items():
        assert gap(with_outliers(plain, tmp_path / name, changes, 8192)) < 0.03


def test_a_tied_table_with_small_columns_serves_both_ways(qwen_thinking, tmp_path):
    change = {"*.language_model.norm.weight": CHANNELS}, {"*.embed_tokens.*": columns(CHANNELS)}
    assert gap(with_outliers(qwen_thinking, tmp_path, [change], 8192)) < 0.03


def test_the_blocks_of_a_tower_may_differ_in_format(qwen, tmp_path):
    """Only one block's value projection reads the outlier, so its QKV layer stays BF16."""
    change = {"*.blocks.1.norm1.*": 5}, {"*.blocks.1.attn.qkv.weight": (slice(288), 5)}
    model = with_outliers(qwen, tmp_path, [change], 8192)
    assert gap(model) < 0.03


@pytest.mark.parametrize("variant", ["avx2", "auto"])
def test_outliers_cost_int8_little_more_than_it_loses_anyway(qwen, tmp_path, variant):
    model = with_outliers(qwen, tmp_path, DENSE, 8192)
    assert gap(model, variant, quantization="int8") < 2 * gap(qwen, variant, quantization="int8")


def test_outliers_leave_the_bits_the_same_in_any_batch(qwen, tmp_path):
    model = with_outliers(qwen, tmp_path, DENSE, 8192)
    alone, chunked = (
        Rig(model, cpu_kernels="avx2", max_num_batched_tokens=size) for size in (512, 40)
    )
    assert chunked.answers(*CHATS.values()) == [alone.answer(chat) for chat in CHATS.values()]


@pytest.mark.slow
def test_two_ranks_equalize_their_own_parts(qwen, tmp_path):
    model = with_outliers(qwen, tmp_path, DENSE, 8192)
    tp_sizes = {"tensor_parallel_size": 2, "vision_tensor_parallel_size": 2}
    with LLM(model, max_model_len=1024, cpu_kernels="avx2", **tp_sizes) as llm:
        (output,) = llm.chat([ONE_IMAGE], GREEDY, use_tqdm=False)
    assert oracle.gap(model, ONE_IMAGE, oracle.tokens_of(output)) < 0.03
