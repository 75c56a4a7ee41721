import json
import shutil

import pytest
import transformers as hf
from safetensors import safe_open

from commands import run_in_process
from vlm_server.types.errors import StartError


def planned(capsys, folder, *words):
    with pytest.raises(StartError, match="is not one of: qwen3_vl"):
        run_in_process("plan", folder, *words)
    return capsys.readouterr().out


def test_a_type_that_transformers_knows_needs_only_its_config(tmp_path, capsys):
    hf.MistralConfig(hidden_act="gelu", num_hidden_layers=2).save_pretrained(tmp_path)
    text = planned(capsys, tmp_path)
    assert "No family serves model type 'mistral'. The nearest is llama." in text
    assert "It refuses these configs: a decoder with the activation 'gelu'" in text
    assert "  + sliding_window = 4096\n" in text
    assert '  ~ hidden_act = "gelu", not "silu"\n' in text
    assert "num_hidden_layers" not in text
    assert text.endswith("  The same names.\n")


def test_a_type_that_nothing_knows_is_read_from_its_files(qwen, tmp_path, capsys):
    config = json.loads((qwen / "config.json").read_text()) | {"model_type": "heron"}
    config["vision_config"]["window"] = 8
    del config["text_config"]["head_dim"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(qwen / "preprocessor_config.json", tmp_path)
    assert json.loads(planned(capsys, tmp_path, "--json"))["weights"] is None

    names = safe_open(qwen / "model.safetensors", "numpy").keys()
    names = [name.replace("model.visual", "eye").replace("k_norm", "sink") for name in names]
    index = {"weight_map": dict.fromkeys(names, "not-downloaded.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert json.loads(planned(capsys, tmp_path, "--json")) == {
        "model_type": "heron",
        "nearest_family": "qwen3_vl",
        "refusal": None,
        "config": {
            "added": {
                "text_config.rope_parameters.mrope_section": [6, 5, 5],
                "vision_config.window": 8,
            },
            "missing": ["text_config.head_dim"],
            "changed": {},
        },
        "weights": {
            "source": "the checkpoint",
            "moved": {"model.visual": "eye"},
            "added": ["model.language_model.layers.N.self_attn.sink.weight"],
            "missing": ["model.language_model.layers.N.self_attn.k_norm.weight"],
        },
    }
