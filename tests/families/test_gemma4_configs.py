"""Gemma 4's configs: their spellings, their refusals, and the layer description."""

import math
import shutil
from collections import Counter

import pytest
import torch
import transformers as hf

from checkpoints import GONE, edited
from gemma4_models import (
    GLOBAL,
    PUBLISHED,
    SHAPES,
    SLIDING,
    meta_tensors,
    write_gemma4,
    write_published_sizes,
)
from vlm_server.families import registry
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.specs import EXPERT_ROWS, FullAttentionCache, SlidingWindowCache
from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.gemma4 import Gemma4Decoder
from vlm_server.types.errors import StartError


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return {name: write_published_sizes(tmp_path_factory.mktemp(name), name) for name in PUBLISHED}


@pytest.fixture
def copy(published, tmp_path):
    def copy(name, changes):
        return edited(shutil.copytree(published[name], tmp_path / name), "config.json", changes)

    return copy


def decoder_of(folder):
    return registry.describe(Checkpoint(folder)).decoder


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_that_transformers_saves_reads_as_the_published_one(published, copy, name):
    hf.AutoConfig.from_pretrained(published[name]).save_pretrained(folder := copy(name, {}))
    saved = Checkpoint(folder).json("config.json")["text_config"]
    assert "per_layer_config" in saved
    assert "global_head_dim" not in saved
    assert decoder_of(folder) == decoder_of(published[name])


def test_the_31b_replicates_its_global_kv_heads_sooner(published):
    decoder = decoder_of(published["31B"])
    assert decoder.tp_sizes == [1, 2, 4, 8, 16, 32]
    groups = SlidingWindowCache(2, 256, 1024, bidirectional_spans=True), FullAttentionCache(1, 512)
    assert decoder.spec(8).cache_groups == groups


def test_a_tp_size_must_suit_both_types_of_layer(copy):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 6, "num_global_key_value_heads": 2}
    folder = copy("31B", {f"text_config.{key}": value for key, value in heads.items()})
    assert decoder_of(folder).tp_sizes == [1, 2, 6, 12]


def test_the_last_layers_of_e2b_read_two_caches(published):
    decoder = decoder_of(published["E2B"])
    layers = decoder.spec().layers
    assert [n for n, layer in enumerate(layers) if layer.is_tail] == list(range(15, 35))
    assert [n for n, layer in enumerate(layers) if layer.cache] == list(range(15))
    assert [decoder.cache_owner(n) for n in (12, 15, 19, 33, 34)] == [12, 13, 14, 13, 14]
    assert not layers[0].cache.bidirectional_spans


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_spec_counts_the_weights_of_transformers_decoder(published, name):
    tensors = {key: x for key, x in meta_tensors(published[name]).items() if "language" in key}
    decoder = decoder_of(published[name])
    spec = decoder.spec()
    if table := spec.host_table:
        assert tensors.pop(table.tensor).shape == (table.num_rows, table.width)
    stored = sum(x.numel() for x in tensors.values() if x.dim() > 1)
    twice = (each for each in decoder.layer_types if each.k_eq_v)  # `k_proj` is held twice
    stored += sum(each.num_kv_heads * each.head_dim * decoder.hidden_size for each in twice)
    assert sum(m.num_experts * m.outputs * m.inputs for m in spec.matrices) == stored


@pytest.mark.parametrize("shape", SHAPES)
def test_the_spec_lists_what_a_rank_loads(tmp_path, shape):
    packed, config = Counter(), decoder_of(write_gemma4(tmp_path, shape, text_only=True))

    class Counting(ReferenceBackend):
        def pack_linear(self, weights, gated=False, weight_format="bf16"):
            packed[*weights.matrix.shape, weight_format] += 1
            return super().pack_linear(weights, gated, weight_format)

    def packed_shape(matrix):
        rows = EXPERT_ROWS if matrix.num_experts > 1 else 1
        rows, columns = (2 * rows, 1) if matrix.role == "mlp_up" else (1, rows)
        outputs = matrix.num_experts * math.ceil(matrix.outputs / rows) * rows
        return outputs, math.ceil(matrix.inputs / columns) * columns, matrix.weight_format

    files = [tmp_path / "model.safetensors"]
    for tp_size in config.tp_sizes:
        packed.clear()
        last_rank = Shard(tp_size - 1, tp_size)
        Gemma4Decoder(config, WeightReader(files, Counting(torch.float32), last_rank, "w8a16"))
        assert packed == Counter(map(packed_shape, config.spec(tp_size, "w8a16").matrices))


def test_a_model_without_a_tower_takes_no_images(copy):
    model = registry.describe(Checkpoint(copy("31B", {"vision_config": None})))
    assert (model.vision, model.decoder.prefix) == (None, "model.language_model")
    assert not model.decoder.bidirectional_images


def rope(**sliding):
    default = {"rope_type": "default", "rope_theta": 100}
    return {GLOBAL: default, SLIDING: default | sliding}


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("31B", "hidden_activation", "silu", None),
        ("31B", "use_bidirectional_attention", "all", None),
        ("31B", "is_causal", False, None),
        ("31B", "sliding_window", None, None),
        ("31B", "final_logit_softcapping", 0, None),
        ("31B", "layer_types", [SLIDING, GLOBAL], None),
        ("31B", "layer_types", ["chunked_attention"] * 60, "chunked_attention"),
        ("31B", "num_global_key_value_heads", 5, "num_attention_heads"),
        ("31B", "per_layer_config", {"05": {"head_dim": 512}}, None),
        ("31B", "per_layer_config", {"03": {"intermediate_size": 8}}, "intermediate_size"),
        ("31B", "rope_scaling", {"rope_type": "linear", "factor": 8}, None),
        ("31B", "rope_parameters", rope(rope_type="yarn"), "yarn"),
        ("31B", "rope_parameters", rope(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("31B", "rope_parameters", rope(rope_type="proportional", factor=0), "factor"),
        ("26B-A4B", "moe_intermediate_size", GONE, None),
        ("26B-A4B", "top_k_experts", 129, None),
        ("E2B", "num_kv_shared_layers", 31, None),
        ("E2B", "num_kv_shared_layers", 35, None),
        ("E2B", "vocab_size_per_layer_input", 1000, None),
        ("E2B", "pad_token_id", -1, None),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused(copy, name, key, value, named):
    with pytest.raises(StartError, match=named or key):
        decoder_of(copy(name, {f"text_config.{key}": value}))


@pytest.mark.parametrize("model_type", ["gemma4_unified", "gemma4_assistant"])
def test_its_relatives_are_refused(copy, model_type):
    with pytest.raises(StartError, match=model_type):
        decoder_of(copy("31B", {"model_type": model_type}))
