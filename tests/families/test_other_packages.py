"""Families that come through an entry point."""

import json

import pytest
import transformers as hf

from commands import run_in_process
from rig import deploy
from vlm_server.types.errors import StartError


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
def qwen2(tmp_path):
    hf.Qwen2Config().save_pretrained(tmp_path / "qwen2")
    return tmp_path / "qwen2"


def test_a_package_adds_a_family(install, qwen2):
    with pytest.raises(StartError, match="'qwen2' is not one of"):
        deploy(qwen2)
    install("more", "qwen2 = vlm_server.families.text:describe")
    assert deploy(qwen2).architecture.decoder.num_layers == 32


@pytest.mark.slow
def test_verify_checks_such_a_family(install, qwen2, capsys):
    install("more", "qwen2 = vlm_server.families.text:describe")
    run_in_process("verify", qwen2, "--random-weights", "--json")
    assert json.loads(capsys.readouterr().out)["passed"]


def test_a_broken_package_is_named_and_hurts_no_other_model(install, qwen2, qwen3):
    install("broken", "qwen2 = nowhere:describe\nqwen3 = nowhere:describe")
    with pytest.raises(StartError, match="nowhere:describe, for 'qwen2', does not load"):
        deploy(qwen2)
    assert deploy(qwen3).architecture.decoder.model_class.endswith("Qwen3Decoder")


def test_two_packages_for_one_type_are_refused(install, qwen2):
    install("one", "qwen2 = one:describe")
    install("two", "qwen2 = two:describe")
    with pytest.raises(StartError, match="more than one family: one:describe and two:describe"):
        deploy(qwen2)
