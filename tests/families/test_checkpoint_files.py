"""An edited checkpoint gives transformers' result, or is refused with the name of the key."""

import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import oracle
from chats import ONE_IMAGE
from checkpoints import GONE, edited
from rig import Prompts, Rig, deploy, views
from vlm_server import LLM
from vlm_server.encoders import patches
from vlm_server.families import generation, registry
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.generation import end_token_ids
from vlm_server.planning.memory import rank_memory
from vlm_server.types.errors import StartError

TEXT = [{"role": "user", "content": "The river runs past the market, and the bridge. " * 4}]
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
IMAGES, VIDEOS = "preprocessor_config.json", "video_preprocessor_config.json"


@pytest.fixture
def copy(request, tmp_path):
    """Copies a shared fixture's checkpoint, with changes to one of its configs."""

    def copy(name, changes=None, file="config.json"):
        folder = shutil.copytree(request.getfixturevalue(name), tmp_path / "model")
        return edited(folder, file, changes or {})

    return copy


def store(folder, change):
    """Adds the tensors that `change` returns, and removes those that it maps to None."""
    tensors = load_file(folder / "model.safetensors")
    kept = {name: x.clone() for name, x in (tensors | change(tensors)).items() if x is not None}
    (folder / "model.safetensors").unlink()
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def gap(folder, reference=None, **settings):
    chat = ONE_IMAGE if deploy(folder).architecture.vision else TEXT
    answer = Rig(folder, **{"dtype": "float32"} | settings).answer(chat)
    return oracle.gap(reference or folder, chat, answer)


def test_a_head_with_its_own_values_is_used_although_tied(copy, qwen3):
    folder = store(copy("qwen3"), lambda tensors: {HEAD: tensors[TABLE].flip(0)})
    assert gap(folder) < 2e-4
    assert rank_memory(deploy(folder), 0).weights > rank_memory(deploy(qwen3), 0).weights


def test_a_head_that_differs_only_in_its_last_value_is_untied(copy):
    table = torch.ones(3000, 96)
    head = table.clone()
    head[-1, -1] = 2
    folder = store(copy("qwen3"), lambda _: {TABLE: table, HEAD: head})
    assert not deploy(folder).architecture.decoder.tie_word_embeddings


@pytest.mark.parametrize("removed", [{}, {TABLE: None}], ids=["both", "only the head"])
def test_a_tied_table_is_held_once(copy, removed, caplog):
    folder = store(copy("qwen3"), lambda tensors: {HEAD: tensors[TABLE]} | removed)
    assert deploy(folder).architecture.decoder.tie_word_embeddings
    assert gap(folder) < 2e-4
    assert not [record for record in caplog.records if record.name.startswith("vlm_server")]


def test_a_tie_in_text_config_counts_unless_the_top_level_denies_it(copy, qwen_thinking):
    changes = {"tie_word_embeddings": GONE, "text_config.tie_word_embeddings": True}
    folder = copy("qwen_thinking", changes)
    assert gap(folder, qwen_thinking) < 2e-4
    with pytest.raises(ValueError, match="no tensor named lm_head"):
        Rig(edited(folder, "config.json", {"tie_word_embeddings": False}))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_scaling": LLAMA3, "max_position_embeddings": 1024}),
        ("llama", {"original_max_position_embeddings": 16}),
        ("qwen3", {"rope_scaling": {"rope_type": "default"}, "rope_theta": 50}),
        ("qwen", {"text_config.rope_parameters": GONE}),
        ("qwen_moe", {"text_config.rope_parameters": {"rope_type": "default"}}),
        ("qwen", {"vision_config.rope_parameters": GONE, "vision_config.rope_theta": 20}),
        ("qwen", {"vision_config.hidden_act": "gelu"}),
        ("qwen", {"vision_config.deepstack_visual_indexes": [1, 0]}),
        ("qwen", {"vision_config.deepstack_visual_indexes": [7, 1]}),
        ("smolvlm", {"vision_config.hidden_act": "gelu"}),
        ("smolvlm", {"text_config.rope_parameters.mrope_section": [6, 5, 5]}),
    ],
    ids=str,
)
def test_a_config_means_what_it_does_in_transformers(copy, name, changes):
    assert gap(copy(name, changes)) < 5e-5


def test_the_native_kernels_take_the_exact_gelu(copy):
    assert gap(copy("qwen", {"vision_config.hidden_act": "gelu"}), dtype="bfloat16") < 0.12


@pytest.mark.parametrize("model_type", registry.FAMILIES)
def test_absent_keys_take_transformers_defaults(tmp_path, model_type):
    size = {"shortest_edge": 224, "longest_edge": 224}
    edited(tmp_path, IMAGES, {"size": size, "max_image_size": size})
    has_vision = "vision_config" in hf.CONFIG_MAPPING[model_type].sub_configs
    towers = {"text_config": {}, "vision_config": {}} if has_vision else {}
    edited(tmp_path, "config.json", {"model_type": model_type} | towers)
    bare = registry.describe(Checkpoint(tmp_path))
    hf.AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert registry.describe(Checkpoint(tmp_path)) == bare


@pytest.mark.parametrize("switches", [{}, {"attention_bias": True}, {"mlp_bias": True}], ids=str)
def test_a_stored_bias_counts_only_if_the_config_has_it(copy, switches, caplog):
    def biases(tensors):
        torch.manual_seed(0)
        layers = {name: x for name, x in tensors.items() if name != TABLE}
        return {name.replace("weight", "bias"): torch.randn(len(x)) for name, x in layers.items()}

    assert gap(store(copy("llama", switches), biases)) < 2e-4
    assert "unused: 'lm_head.bias'" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"do_normalize": False},
        {"do_rescale": False, "image_mean": 120, "image_std": 60},
        {"rescale_factor": 0.01},
        {"image_mean": GONE, "image_std": GONE},
        {"image_mean": None, "do_normalize": None},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["qwen", "smolvlm"])
def test_pixels_are_scaled_as_the_processor_says(copy, name, changes):
    nested = {f"image_processor.{key}": value for key, value in changes.items()}
    edit = (changes, IMAGES) if name == "qwen" else (nested, "processor_config.json")
    prompts = Prompts(folder := copy(name, *edit))
    vision, ours = prompts.deployment.architecture.vision, []
    for view in views(prompts.build(ONE_IMAGE)):
        ours.append(np.empty((view.grid.patches, vision.values_per_patch), "f4"))
        patches.normalize(view.patches, vision, ours[-1])
    right = oracle.inputs(folder, ONE_IMAGE)["pixel_values"]
    np.testing.assert_allclose(np.sort(ours, None), np.sort(right.numpy(), None), atol=1e-5)


def test_a_video_is_scaled_as_the_video_processor_says(copy):
    vision = deploy(copy("qwen", {"do_normalize": False}, VIDEOS)).architecture.vision
    out = np.empty((1, vision.values_per_patch), "f4")
    for frames, right in (1, -0.6), (2, 0.2):
        patches.normalize(np.full((1, 3, frames * 256), 51, np.uint8), vision, out)
        np.testing.assert_allclose(out, right, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "file", "key", "value"),
    [
        ("llama", "config.json", "partial_rotary_factor", 0.5),
        ("llama", "config.json", "sliding_window", 64),
        ("llama", "config.json", "hidden_act", "gelu"),
        ("llama", "config.json", "is_causal", False),
        ("llama", "config.json", "per_layer_config", {"0": {"hidden_act": "gelu"}}),
        ("llama", "config.json", "transformers_weights", "other.safetensors"),
        ("qwen3", "config.json", "layer_types", ["sliding_attention"] * 4),
        ("qwen3", "config.json", "rope_parameters", {"full_attention": {"rope_theta": 5}}),
        ("qwen", "config.json", "text_config.rope_parameters.mrope_interleaved", False),
        ("qwen", "config.json", "text_config.rope_parameters.mrope_section", [4, 4, 4, 4]),
        ("qwen", "config.json", "vision_config.hidden_act", "relu"),
        ("qwen", "config.json", "vision_config.in_channels", 1),
        ("qwen_moe", "config.json", "text_config.norm_topk_prob", False),
        ("qwen", IMAGES, "do_resize", False),
        ("qwen", IMAGES, "resample", 2),
        ("qwen", IMAGES, "image_std", [1, 0, 1]),
        ("qwen", IMAGES, "image_mean", None),
        ("qwen", VIDEOS, "merge_size", 1),
        ("smolvlm", "config.json", "text_config.model_type", "granite"),
        (
            "smolvlm",
            "processor_config.json",
            "image_processor.max_image_size",
            {"longest_edge": 8},
        ),
        ("smolvlm", VIDEOS, "do_normalize", False),
    ],
    ids=str,
)
def test_a_key_that_is_not_followed_is_refused_by_name(copy, name, file, key, value):
    with pytest.raises(StartError, match=key.rpartition(".")[2]):
        deploy(copy(name, {key: value}, file))


def test_an_adapter_beside_the_weights_is_refused(copy):
    with pytest.raises(StartError, match=r"adapter_config\.json"):
        deploy(copy("qwen3", {"peft_type": "LORA"}, "adapter_config.json"))


def test_other_weight_files_and_second_copies_are_named(copy, caplog):
    folder = copy("smolvlm")
    first, *_, last = sorted(folder.glob("*.safetensors"))
    save_file(load_file(first) | load_file(last), folder / "spare")
    shutil.copy(first, folder / "projector.safetensors")
    (folder / "spare").replace(last)
    deploy(folder)
    assert "not read: ['projector.safetensors']" in caplog.text
    assert f"{len(load_file(first))} tensors are in several files" in caplog.text


def test_unused_tensors_are_named_once_when_ranks_hold_different_towers(copy, capfd):
    extra = {"model.visual.blocks.0.gate": torch.ones(2), "score.weight": torch.ones(2)}
    folder = store(copy("qwen"), lambda _: extra)
    with LLM(folder, max_model_len=256, tensor_parallel_size=1, vision_tensor_parallel_size=2):
        pass
    (line,) = (line for line in capfd.readouterr().err.splitlines() if "unused" in line)
    assert line.endswith("unused: 'model.visual.blocks.0.gate', 'score.weight'")


def test_generation_keys_that_are_not_applied_are_named(caplog):
    neutral = {"num_beams": 1, "max_length": 20, "suppress_tokens": [], "top_k": 5}
    assert generation.sampling_defaults(neutral | {"no_repeat_ngram_size": 3}) == {"top_k": 5}
    assert caplog.messages == ["Not applied from generation_config.json: no_repeat_ngram_size"]


def test_a_null_text_config_is_no_obstacle_to_finding_the_end_token(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": null}')
    assert end_token_ids(Checkpoint(tmp_path), {}, 7) == {7}
