"""`verify` must name the component in which a fault is planted."""

import pytest
import transformers as hf

import faults
from checkpoints import SMOLVLM
from live import run
from qwen2_vl_models import TEXT, write_model
from vlm_server.encoders.qwen3_vl_geometry import Qwen3VLGeometry
from vlm_server.families.reference import OUTPUT, Reference, Tap

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "component"),
    [
        ("transposed_vision_weight", "vision block 1 attention"),
        ("swapped_rotary_axes", "decoder rotary angles"),
        ("wrong_resize_filter", "pixels"),
        ("missing_deepstack_addition", "decoder layer 1 deepstack addition"),
    ],
)
def test_a_planted_fault_is_named(verify, probe_here, qwen, monkeypatch, fault, component):
    faults.plant(fault, monkeypatch)
    report = verify(qwen)
    assert report["first_divergence"] == component
    if component != "pixels":  # a similar filter moves the logits less than bfloat16 does
        assert {"top 5", "top 20, as served"} < {*report["failed"]}
    assert not any(report["checks"][name]["step"] == "serving" for name in report["failed"])


@pytest.fixture(scope="module")
def qwen2_5_vl(tmp_path_factory):
    tower = {"depth": 2, "fullatt_block_indexes": [0], "tokens_per_second": 2, "num_heads": 2}
    tower |= {"hidden_size": 160, "intermediate_size": 172, "out_hidden_size": TEXT["hidden_size"]}
    folder = tmp_path_factory.mktemp("qwen2_5_vl")
    return write_model(folder, hf.Qwen2_5_VLForConditionalGeneration, tower)


def test_qwen2_5_vl_passes_without_a_fault(verify, probe_here, qwen2_5_vl):
    assert verify(qwen2_5_vl)["failed"] == []


@slow
@pytest.mark.parametrize(
    ("fault", "component"),
    [
        ("full_attention_in_every_block", "vision block 1 attention"),
        ("interleaved_rotary_sections", "decoder rotary angles"),
        ("time_step_ignores_the_frame_rate", "positions"),
        ("time_step_rounded_early", "positions"),
    ],
)
def test_a_fault_in_qwen2_5_vl_is_named(
    verify, probe_here, qwen2_5_vl, monkeypatch, fault, component
):
    faults.plant(fault, monkeypatch)
    assert verify(qwen2_5_vl)["first_divergence"] == component


def test_a_tap_that_the_model_lacks_fails_its_check(verify, probe_here, qwen3, monkeypatch):
    def layer_taps(self, index):
        yield Tap(f"decoder layer {index} gate", f"layers.{index}.mlp.gate_proj", OUTPUT)

    monkeypatch.setattr(Reference, "layer_taps", layer_taps)
    report = verify(qwen3)
    assert report["first_divergence"] == "decoder layer 0 gate"
    assert report["checks"]["decoder layer 0 gate"]["note"] == "our model has no tap of this name"


def test_a_fault_in_a_video_alone_is_named(verify, probe_here, qwen, monkeypatch):
    correct = Qwen3VLGeometry.video_views
    monkeypatch.setattr(
        Qwen3VLGeometry, "video_views", lambda *given: (x[::-1] for x in correct(*given))
    )
    report = verify(qwen)
    assert report["first_divergence"] == "pixels"
    assert "top 5" in report["failed"]


@slow
def test_a_fault_in_the_prefix_cache_fails_the_cached_ways_alone(verify, qwen3, monkeypatch):
    faults.plant("prefix_hits_on_the_wrong_pages", monkeypatch)
    assert verify(qwen3)["failed"] == ["single, cached", "batched, cached", "streamed, cached"]


@slow
def test_a_fault_in_routing_stands_out_from_the_experts_that_rounding_swaps(
    verify, probe_here, qwen_moe, monkeypatch
):
    faults.plant("one_expert_too_few", monkeypatch)
    assert verify(qwen_moe)["first_divergence"] == "decoder layer 1 MLP"


@slow
def test_the_command_names_a_fault_deep_in_real_weights(monkeypatch):
    faults.plant("transposed_decoder_weight", monkeypatch)
    result = run("verify", SMOLVLM)
    assert result.returncode == 1
    assert result.stderr.endswith("the first component to diverge is: decoder layer 17 attention\n")
    assert "decoder layer 17 attention  FAILED" in result.stdout
