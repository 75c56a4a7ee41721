"""`verify` on Qwen3.5: it passes a sound model, and names faults in the recurrent layers."""

import pytest

import faults
from qwen3_5_models import write_27b_configs, write_qwen3_5

pytestmark = pytest.mark.slow
TWO_RANKS = "-tp", 2, "--vision-tensor-parallel-size", 2


@pytest.fixture(scope="module")
def text_only(tmp_path_factory):
    return write_qwen3_5(tmp_path_factory.mktemp("text_only"), text_only=True)


@pytest.mark.parametrize(("moe", "flags"), [(False, ()), (True, ("--quantization", "int8"))])
def test_a_sound_model_passes_with_a_video(verify, probe_here, tmp_path, moe, flags):
    report = verify(write_qwen3_5(tmp_path, moe), *flags)
    assert report["failed"] == []
    assert report["checks"]["batched, cached"]["note"] == "the same bits"
    assert "of 128 positions" in report["checks"]["top token"]["note"]  # the fourth is the video


def test_the_27b_passes_on_two_ranks_from_its_configs_alone(verify, tmp_path):
    assert verify(write_27b_configs(tmp_path), "--random-weights", *TWO_RANKS)["failed"] == []


def test_experts_pass_on_two_ranks(verify, tmp_path):
    assert verify(write_qwen3_5(tmp_path, moe=True), *TWO_RANKS)["failed"] == []


@pytest.mark.parametrize(
    ("fault", "component"),
    [
        ("qk_norms_without_their_offset", "decoder layer 1 attention"),
        ("state_not_cleared", "decoder layer 0 attention"),
        ("convolution_forgets_between_prefill_chunks", "decoder layer 0 attention"),
    ],
)
def test_a_planted_fault_is_named(verify, probe_here, text_only, monkeypatch, fault, component):
    faults.plant(fault, monkeypatch)
    assert verify(text_only)["first_divergence"] == component


def test_the_same_model_passes_without_a_fault(verify, probe_here, text_only):
    assert verify(text_only)["failed"] == []
