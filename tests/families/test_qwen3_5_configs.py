"""How Qwen3.5's configs are read, and which values are refused."""

import shutil

import pytest

from checkpoints import GONE, edited
from qwen3_5_models import FULL, LINEAR, write_27b_configs
from vlm_server.families import registry
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.kernels.specs import FullAttentionCache, RecurrentStateCache
from vlm_server.types.errors import StartError

EXPERTS = {"model_type": "qwen3_5_moe"}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    return write_27b_configs(tmp_path_factory.mktemp("27b"))


@pytest.fixture
def describe(configs, tmp_path):
    def describe(changes):
        folder = edited(shutil.copytree(configs, tmp_path / "copy"), "config.json", changes)
        return registry.describe(Checkpoint(folder))

    return describe


def test_the_27b_has_its_heads_and_caches(describe):
    model = describe({})
    assert (model.decoder.tp_sizes, model.decoder.rotary_dim) == ([1, 2, 4, 8], 64)
    assert model.vision.num_feature_maps == 1
    assert model.decoder.spec(8).cache_groups == (
        FullAttentionCache(num_kv_heads=1, head_dim=256),
        RecurrentStateCache(
            conv_channels=1280, conv_taps=4, num_heads=6, key_dim=128, value_dim=128
        ),
    )


def test_full_attention_interval_counts_without_layer_types(describe):
    changes = {"text_config.layer_types": GONE, "text_config.full_attention_interval": 3}
    assert describe(changes).decoder.linear_layers[:5] == (0, 1, 3, 4, 6)


@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("text_config.attn_output_gate", False, {}),
        ("text_config.output_gate_type", "sigmoid", {}),
        ("text_config.hidden_act", "gelu", {}),
        ("text_config.layer_types", [FULL] * 63 + ["sliding_attention"], {}),
        ("text_config.layer_types", [FULL] * 63, {}),
        ("text_config.layer_types", [LINEAR] * 64, {}),
        ("text_config.full_attention_interval", 0, {"text_config.layer_types": None}),
        ("text_config.linear_num_value_heads", 40, {}),
        ("text_config.linear_num_key_heads", 0, {}),
        ("text_config.linear_conv_kernel_dim", 1, {}),
        ("text_config.rope_parameters.partial_rotary_factor", 0.1, {}),
        ("text_config.rope_parameters.partial_rotary_factor", 2, {}),
        ("text_config.rope_parameters.mrope_interleaved", False, {}),
        ("vision_config.deepstack_visual_indexes", [8], {}),
        ("text_config.norm_topk_prob", False, EXPERTS),
        ("text_config.mlp_only_layers", [1], EXPERTS),
        ("text_config.decoder_sparse_step", 2, EXPERTS),
        ("text_config.num_experts_per_tok", 257, EXPERTS),
        ("text_config.shared_expert_intermediate_size", 0, EXPERTS),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused(describe, key, value, others):
    with pytest.raises(StartError, match=key.rpartition(".")[2]):
        describe({key: value} | others)
