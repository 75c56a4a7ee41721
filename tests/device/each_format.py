"""Every weight format against transformers, on the device that VLM_SERVER_DEVICE names."""

import json
import subprocess
import sys

import pytest

from agreement import FEW_GRAPHS, TEXT_CHATS, answers_alone_and_together, assert_agreement
from chats import ONE_IMAGE, TEXT
from checkpoints import write_qwen
from quantized import DECODER, FORMATS, write_quantized
from text_checkpoints import write_text_model
from vlm_server import LLM
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 2}
# With every expert chosen, rounding cannot swap two that nearly tie.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
WITH_THE_TOWER = rf"{DECODER}|.*blocks\.\d+\.(attn|mlp).*weight|lm_head.weight"


@pytest.fixture
def check(tmp_path, record_property):
    """Compares a quantized copy of a model with the floats that its weights stand for."""

    def check(source, name, chats=TEXT_CHATS, pattern=DECODER):
        given, dequantized = write_quantized(source, tmp_path, name, pattern)
        with LLM(given, **FEW_GRAPHS) as llm:
            answered = answers_alone_and_together(llm, chats)
        assert_agreement(dequantized, answered, "bfloat16", record_property)

    return check


@pytest.mark.parametrize("name", FORMATS)
def test_checkpoint(check, qwen3, tmp_path, name):
    check(write_text_model(tmp_path / "source", qwen3, "qwen3", **SIZES), name)


@pytest.mark.parametrize("name", ["fp8 blocks", "awq"])
def test_checkpoint_with_experts(check, qwen3, tmp_path, name):
    check(write_text_model(tmp_path / "source", qwen3, "qwen3_moe", **SIZES | EXPERTS), name)


def test_checkpoint_with_a_quantized_tower_and_head(check, qwen):
    check(qwen, "gptq 8", [ONE_IMAGE, TEXT], WITH_THE_TOWER)


@pytest.mark.parametrize(
    ("setting", "value"),
    [("quantization", "int8"), ("quantization", "int4"), ("kv_cache_dtype", "fp8")],
)
def test_setting(tmp_path, record_property, setting, value):
    """These round what transformers does not, so `verify` judges them against its baseline."""
    rope = {"rope_theta": 500, "mrope_section": [24, 20, 20]}
    model = write_qwen(tmp_path, text=SIZES | {"rope_parameters": rope})
    settings = FEW_GRAPHS | {"max_model_len": 1024, setting: value}
    try:
        deployment = Deployment.resolve(Settings.read({"model": model} | settings))
    except StartError as refusal:
        pytest.skip(str(refusal))
    if not deployment.quantization and deployment.kv_dtype == deployment.text.dtype:
        pytest.skip(f"{setting} has no effect on this device")
    command = [sys.executable, "-P", "-m", "vlm_server.api.cli.main", "verify", model, "--json"]
    for name, given in settings.items():
        command += [f"--{name}", *map(str, given if isinstance(given, list) else [given])]
    checks = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["checks"]
    assert [each for each in checks if not each["passed"]] == []
    (best,) = (each for each in checks if each["name"] == "top 5")
    record_property("error", "{ratio:.2f} times the baseline's, of {most_ratio:g}".format(**best))
