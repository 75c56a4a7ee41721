"""Checkpoints whose tensors have other names than the published ones give the same model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from chats import ONE_IMAGE
from gemma4_models import write_gemma4
from quantized import write_quantized
from qwen3_5_models import write_qwen3_5
from rig import Rig, deploy
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.tools.verify import transformers_model

HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
TEXT = [{"role": "user", "content": "The river runs past the market."}]


def rewritten(source, folder, change):
    """Copies a checkpoint. `change` turns a name and its tensor into a dict of tensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    stored = load_file(source / "model.safetensors")
    tensors = {k: x.clone() for item in stored.items() for k, x in change(*item).items()}
    assert tensors.keys() != stored.keys()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_same_in_verify(folder, source):
    ours, theirs = (transformers_model.load(Checkpoint(x), torch.float32) for x in (folder, source))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("repeats", [1, 3])
def test_qwen3_5_as_some_versions_of_transformers_save_it(tmp_path, repeats, caplog):
    def nested(name, x):
        name = name.replace("language_model.", "language_model." * repeats)
        return {name.replace("model.visual.", "model.language_model.visual."): x}

    (source := tmp_path / "source").mkdir()
    write_qwen3_5(source, text=HYBRID)
    folder = rewritten(source, tmp_path / "saved", nested)
    assert oracle.gap(source, ONE_IMAGE, Rig(folder, dtype="float32").answer(ONE_IMAGE)) < 2e-4
    assert "unused" not in caplog.text
    assert_same_in_verify(folder, source)


@pytest.mark.parametrize("parent", ["experts", "moe.experts"])
def test_gemma4_with_experts_one_by_one(tmp_path, parent):
    def one_by_one(name, x):
        layer, found, kind = name.partition(".experts.")
        if not found:
            return {name: x}
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        return {
            f"{layer}.{parent}.{index}.{each}.weight": matrix
            for index, expert in enumerate(x)
            for each, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True)
        }

    (source := tmp_path / "source").mkdir()
    write_gemma4(source, "moe", text_only=True)
    folder = rewritten(source, tmp_path / "exported", one_by_one)
    assert oracle.gap(source, TEXT, Rig(folder, dtype="float32").answer(TEXT)) < 2e-4
    assert_same_in_verify(folder, source)
    quantized, _ = write_quantized(folder, tmp_path, "w8a8", r".*experts\..*")
    matrices = deploy(quantized).decoder_spec.matrices
    assert all(bool(matrix.stored) == (matrix.num_experts > 1) for matrix in matrices)
