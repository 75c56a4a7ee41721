"""`verify --random-weights`, on configs of full size."""

import json

import psutil
import pytest
import transformers as hf

from checkpoints import HALVES

pytestmark = pytest.mark.slow
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN2_7B = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
TEXT_CONFIGS = {
    "qwen2": QWEN2_7B,
    "qwen2 with YaRN": QWEN2_7B | {"rope_parameters": YARN | {"rope_theta": 1e6}},
    "qwen3": {},
    "qwen3_moe": {"head_dim": 128, "norm_topk_prob": True},
    "qwen3_moe with YaRN": {"mlp_only_layers": [1], "rope_parameters": YARN | {"rope_theta": 1e6}},
}


def write_vision_configs(folder, model_type):
    """Writes transformers' default config and an image processor's, but no tokenizer."""
    config = hf.AutoConfig.for_model(model_type)
    if model_type.startswith("qwen3"):
        config.text_config.rope_parameters |= {"mrope_section": [24, 20, 20]}
    else:  # the published 3B's heads; the defaults mix sizes of several models
        config.text_config.update(
            {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
        )
        config.vision_config.hidden_size = 1280 if model_type == "qwen2_5_vl" else 2048
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    images = HALVES | {"size": size, "patch_size": config.vision_config.patch_size, "merge_size": 2}
    images["image_processor_type"] = "Qwen2VLImageProcessorFast"
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_a_vision_model_passes_from_its_configs_alone(verify, tmp_path, model_type, tp_size):
    flags = "--random-weights", "-tp", tp_size, "--vision-tensor-parallel-size", tp_size
    before = psutil.Process().children()
    report = verify(write_vision_configs(tmp_path, model_type), *flags)
    checks, setup = report["checks"], report["setup"]
    assert (report["failed"], setup["degree"], setup["vision_degree"]) == ([], tp_size, tp_size)
    assert {"vision rotary angles", "vision block 1 MLP", "merger"} < checks.keys()
    assert ("decoder layer 2 deepstack addition" in checks) == model_type.startswith("qwen3")
    assert "of 128 positions" in checks["top token"]["note"]  # the fourth answer is the video's
    assert psutil.Process().children() == before


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("name", TEXT_CONFIGS)
def test_a_text_model_passes_from_its_config_alone(verify, tmp_path, name, tp_size):
    hf.AutoConfig.for_model(name.split()[0], **TEXT_CONFIGS[name]).save_pretrained(tmp_path)
    report = verify(tmp_path, "--random-weights", "-tp", tp_size)
    assert (report["failed"], report["setup"]["degree"]) == ([], tp_size)
    assert "decoder layer 3 MLP" in report["checks"]


def test_fewer_heads_do_not_make_a_refused_tp_size_valid(verify, tmp_path):
    hf.Qwen2Config(hidden_size=384, num_attention_heads=12, num_key_value_heads=2).save_pretrained(
        tmp_path
    )
    report = verify(tmp_path, "--random-weights", "-tp", 8)
    assert report["failed"] == ["loads and compiles"]
