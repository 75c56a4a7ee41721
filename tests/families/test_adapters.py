"""LoRA adapters against PEFT: merged into their base, and several beside it in one batch."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import gemma4_models
import oracle
from adapters import gap, write_adapter
from chats import ONE_IMAGE, TEXT
from checkpoints import edited
from quantized import write_quantized
from qwen3_5_models import write_qwen3_5
from rig import Rig, deploy, settings_for
from vlm_server.families.opening import open_tokenizer_files
from vlm_server.types.errors import StartError

FLOAT32, BFLOAT16 = 2e-4, 0.12
WEIGHTS = "adapter_model.safetensors"
UNEVEN = {
    "target_modules": r"(?!.*tower).*\.1\..*([qv]_proj|down_proj|qkv|fc1)|.*\.1\..*v_proj\.linear",
    "use_rslora": True,
    "rank_pattern": {"v_proj": 7},
    "alpha_pattern": {"down_proj": 11, r"1\.self_attn\.q_proj": 3},
}


@pytest.fixture(params=["qwen", "smolvlm", "qwen3_5", "gemma4"])
def family(request, tmp_path):
    """A base, and the function that makes its reference's inputs."""
    if request.param == "gemma4":
        return gemma4_models.write_gemma4(tmp_path / "base", "e"), gemma4_models.inputs
    if request.param == "qwen3_5":
        return write_qwen3_5(tmp_path / "base"), oracle.inputs
    return request.getfixturevalue(request.param), oracle.inputs


@pytest.fixture(scope="module")
def saved(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, write_adapter(qwen, folder)


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "adapter")


def beside(base, *folders, **settings):
    return Rig(base, lora_modules=[f"{n}={each}" for n, each in enumerate(folders)], **settings)


def rewrite(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def test_adapters_share_a_batch_with_their_base_and_no_cache(family, tmp_path):
    (base, inputs), folders = family, [tmp_path / "all", tmp_path / "uneven"]
    networks = [oracle.model(base), write_adapter(base, folders[0])]
    networks.append(write_adapter(base, folders[1], **UNEVEN))
    chats, adapters = [ONE_IMAGE] * 3 + [TEXT] * 3, [0, 1, 2, 2, 0, 1]
    for dtype, limit in ("float32", FLOAT32), ("bfloat16", BFLOAT16):
        rig = beside(base, *folders, dtype=dtype)
        together = rig.answers(*chats, adapters=adapters)
        assert any(len({chunk.adapter for chunk in plan.chunks}) == 3 for plan in rig.plans)
        for chat, number, answer in zip(chats, adapters, together, strict=True):
            assert gap(networks[number], inputs(base, chat), answer) < limit
    assert together[0] != together[1] != together[2] != together[0]
    for chat, number, answer in zip(chats, adapters, together, strict=True):
        assert rig.answer(chat, adapters=[number], salt="alone") == answer
    assert Rig(base).answer(ONE_IMAGE) == together[0]


@pytest.mark.parametrize(
    "options",
    [
        UNEVEN,
        {"use_dora": True, "bias": "all"},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["proj"], "modules_to_save": ["merger"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["norm"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]},
    ],
    ids=["uneven", "dora", "embeddings", "convolution", "norms", "head", "whole embeddings"],
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|bias=)")
def test_a_merged_adapter(qwen_thinking, tmp_path, options):
    """This base ties its head to its embeddings, which an adapter may change apart."""
    network = write_adapter(qwen_thinking, tmp_path, **options)
    answer = Rig(tmp_path, dtype="float32").answer(ONE_IMAGE)
    given = oracle.inputs(qwen_thinking, ONE_IMAGE)
    assert gap(network, given, answer) < FLOAT32 < gap(oracle.model(qwen_thinking), given, answer)


def test_an_adapter_beside_a_quantized_checkpoint(qwen, tmp_path):
    given, dequantized = write_quantized(qwen, tmp_path, "gptq act-order")
    network = write_adapter(dequantized, tmp_path / "adapter")
    answer = beside(given, tmp_path / "adapter", dtype="float32").answer(TEXT, adapters=[1])
    assert gap(network, oracle.inputs(dequantized, TEXT), answer) < FLOAT32
    edited(tmp_path / "adapter", "adapter_config.json", {"base_model_name_or_path": str(given)})
    with pytest.raises(StartError, match=r"is quantized.*--lora-modules"):
        deploy(tmp_path / "adapter")


def test_names_from_the_text_model_or_an_older_transformers(qwen, saved, adapter):
    def renamed(name):
        return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")

    rewrite(adapter, lambda tensors: {renamed(name): x for name, x in tensors.items()})
    answer = Rig(adapter, dtype="float32").answer(ONE_IMAGE)
    assert gap(saved[1], oracle.inputs(qwen, ONE_IMAGE), answer) < FLOAT32


def test_a_merged_adapters_own_template_and_processor_win(qwen, adapter):
    (adapter / "chat_template.jinja").write_text("mine")
    processor = deploy(qwen).checkpoint.processor("image") | {"image_mean": [0.1] * 3}
    (adapter / "preprocessor_config.json").write_text(json.dumps(processor))
    checkpoint = deploy(adapter).checkpoint
    files = open_tokenizer_files(settings_for(adapter), checkpoint)
    assert (files.chat_template(), files.folder) == ("mine", qwen)
    assert checkpoint.processor("image")["image_mean"] == [0.1] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "type IA3"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "uses target_parameters"),
        ({"alora_invocation_tokens": [1], "lora_bias": True}, "alora_invocation_tokens, lora_bias"),
        ({"an_option_of_next_year": 2}, "an_option_of_next_year"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights=pissa"),
        ({"alpha_pattern": {"(": 1}}, "bad lora_alpha or alpha_pattern"),
        ({"lora_alpha": float("nan")}, "nan is not finite"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/on/the/training/machine"}, "Set base_model_name_or_path"),
    ],
)
def test_options_that_are_not_applied_are_refused(adapter, changes, message):
    edited(adapter, "adapter_config.json", changes)
    with pytest.raises(StartError, match=message):
        deploy(adapter)


Q = "base_model.model.model.language_model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {Q.replace(".0.", ".99.") + ".lora_A.weight": torch.ones(4, 4)}, "nothing"),
        (lambda t: {k: x for k, x in t.items() if k != f"{Q}.lora_B.weight"}, "lacks an A and a B"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.ones(4, 9)}, "trained on another model"),
        (lambda t: t | {f"{Q}.lora_A.weight": t[f"{Q}.lora_A.weight"] / 0}, "NaN or infinity"),
        (lambda t: {}, "holds no tensors"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(qwen, adapter, merges, change, message):
    rewrite(adapter, change)
    with pytest.raises((StartError, ValueError), match=message):
        Rig(adapter) if merges else beside(qwen, adapter)


def test_a_pickled_adapter_is_refused(qwen, adapter):
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(StartError, match="no other format is loaded"):
        beside(qwen, adapter)


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"modules_to_save": ["norm"]}, {"target_modules": ["lm_head"]}],
)
@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_what_cannot_share_a_base_is_told_to_merge(qwen, tmp_path, options):
    write_adapter(qwen, tmp_path, **options)
    with pytest.raises(StartError, match="Serve it alone"):
        beside(qwen, tmp_path)


def test_an_update_that_no_linear_layer_would_apply_is_refused(adapter, tmp_path):
    base = write_qwen3_5(tmp_path / "base")
    conv = "base_model.model.model.language_model.layers.0.linear_attn.conv1d"
    tensors = {f"{conv}.lora_{kind}.weight": torch.ones(4, 4, 1) for kind in "AB"}
    rewrite(adapter, lambda _: tensors)
    with pytest.raises(ValueError, match=r"changes .*conv1d.*Serve it alone"):
        beside(base, adapter)
