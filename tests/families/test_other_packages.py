"""Families that come through an entry point."""

import json
import shutil

import pytest
import transformers as hf

import oracle
from checkpoints import edited
from commands import run_in_process
from rig import Rig, deploy
from text_checkpoints import write_text_model
from vlm_server.types.errors import StartError

CHAT = [{"role": "user", "content": "The river runs past the market, and the bridge. " * 3}]
OWN_FAMILY = """
from vlm_server.families.architecture import Architecture
from vlm_server.text_decoder.config import DecoderConfig

def describe(checkpoint):
    config = checkpoint.json("config.json")
    model_class = "vlm_server.text_decoder.qwen3:Qwen3Decoder"
    decoder = DecoderConfig.parse(config, prefix="model", tied=True, model_class=model_class)
    return Architecture(decoder)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(package, entry):
        folder = tmp_path / package / f"{package}-1.0.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[vlm_server.families]\n{entry}\n")
        monkeypatch.syspath_prepend(folder.parent)

    return install


@pytest.fixture
def mistral(tmp_path):
    hf.MistralConfig(sliding_window=None).save_pretrained(tmp_path / "mistral")
    return tmp_path / "mistral"


def test_a_package_adds_a_family(install, mistral):
    with pytest.raises(StartError, match="'mistral' is not one of"):
        deploy(mistral)
    install("more", "mistral = vlm_server.families.text:describe")
    assert deploy(mistral).architecture.decoder.num_layers == 32


@pytest.mark.parametrize("model_type", ["mistral", "qwen2"])
def test_an_unknown_type_runs_as_a_llama_with_its_stored_biases(
    install, qwen3, tmp_path, model_type
):
    known = write_text_model(tmp_path / "known", qwen3, model_type, sliding_window=None)
    unknown = edited(shutil.copytree(known, tmp_path / "m"), "config.json", {"model_type": "new"})
    install("more", "new = vlm_server.families.text:describe")
    assert oracle.gap(known, CHAT, Rig(unknown, dtype="float32").answer(CHAT)) < 2e-4


def test_a_package_may_build_its_own_config(install, qwen3, tmp_path):
    unknown = edited(shutil.copytree(qwen3, tmp_path / "m"), "config.json", {"model_type": "new"})
    install("more", "new = own_family:describe")
    (tmp_path / "more" / "own_family.py").write_text(OWN_FAMILY)
    assert Rig(unknown, dtype="float32").answer(CHAT) == Rig(qwen3, dtype="float32").answer(CHAT)


@pytest.mark.slow
def test_verify_checks_such_a_family(install, mistral, capsys):
    install("more", "mistral = vlm_server.families.text:describe")
    run_in_process("verify", mistral, "--random-weights", "--json")
    assert json.loads(capsys.readouterr().out)["passed"]


def test_a_broken_package_is_named_and_hurts_no_other_model(install, mistral, qwen3):
    install("broken", "mistral = nowhere:describe\nqwen3 = nowhere:describe")
    with pytest.raises(StartError, match="nowhere:describe, for 'mistral', does not load"):
        deploy(mistral)
    assert deploy(qwen3).architecture.decoder.model_class.endswith("Qwen3Decoder")


def test_two_packages_for_one_type_are_refused(install, mistral):
    install("one", "mistral = one:describe")
    install("two", "mistral = two:describe")
    with pytest.raises(StartError, match="more than one family: one:describe and two:describe"):
        deploy(mistral)
