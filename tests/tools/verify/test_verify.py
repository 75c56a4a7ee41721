import importlib.util
import json
import shutil

import psutil
import pytest
import torch
import transformers as hf

import faults
import trainium
from chats import picture
from checkpoints import HALVES, SMOLVLM
from commands import run_in_process
from live import run
from processors import as_smolvlm2
from vlm_server.encoders.qwen3_vl_geometry import Qwen3VLGeometry
from vlm_server.tools.verify.probe import probe
from vlm_server.types.errors import StartError

slow = pytest.mark.slow


@pytest.fixture
def verify(capsys):
    """The report. The command must fail if and only if the report does."""

    def verify(*words):
        failure = None
        try:
            run_in_process("verify", *words, "--json")
        except StartError as error:
            failure = str(error)
        report = json.loads(capsys.readouterr().out)
        assert report["passed"] == (failure is None)
        assert (report["first_divergence"] or "") in (failure or "")
        report["checks"] = {check["name"]: check for check in report["checks"]}
        report["failed"] = [name for name, one in report["checks"].items() if not one["passed"]]
        return report

    return verify


@pytest.fixture
def probe_here(monkeypatch):
    """Saves a process its start."""
    monkeypatch.setattr(
        "vlm_server.tools.verify.run.probe_on_ranks",
        lambda deployment, forced_answers: probe(deployment, 0, "", forced_answers),
    )
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def write_configs(folder, model_type):
    """At full size, and with no tokenizer."""
    config = hf.AutoConfig.for_model(model_type)
    if model_type != "qwen3":
        config.text_config.rope_parameters |= {"mrope_section": [24, 20, 20]}
        size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
        images = HALVES | {"size": size, "patch_size": 16, "merge_size": 2}
        images["image_processor_type"] = "Qwen2VLImageProcessorFast"
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
    config.save_pretrained(folder)
    return folder


def test_a_sound_model_passes_with_a_users_photo_in_tiles(verify, probe_here, smolvlm, tmp_path):
    (exif := picture(1, 1).getexif())[0x0112] = 6  # taken sideways
    picture(300, 140).save(tmp_path / "photo.jpg", exif=exif)
    report = verify(smolvlm, "--image", tmp_path / "photo.jpg")
    assert (report["version"], report["yardstick"], report["failed"]) == (1, "bfloat16", [])
    checks = report["checks"]
    assert [one["note"] for one in checks.values() if one["step"] == "serving"] == [
        "the same bits"
    ] * 5
    assert {"pixels", "vision block 1 MLP", "merger", "decoder layer 3 MLP"} < checks.keys()
    assert 0 < checks["top 5"]["error"] < checks["top 5"]["yardstick_error"]
    assert "of 128 positions" in checks["top token"]["note"]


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
    if component != "pixels":  # a near filter moves the logits less than bfloat16 does
        assert {"top 5", "top 20, as served"} < {*report["failed"]}
    assert not any(report["checks"][name]["step"] == "serving" for name in report["failed"])


@slow
def test_smolvlm2_passes_with_a_clip_and_without_the_video_extra(
    verify, probe_here, smolvlm, tmp_path, monkeypatch
):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "av" else find(name, *rest)
    )
    report = verify(as_smolvlm2(smolvlm, tmp_path))
    assert report["failed"] == []
    assert "of 128 positions" in report["checks"]["top token"]["note"]  # the fourth is the clip


def test_a_fault_in_a_clip_alone_is_named(verify, probe_here, qwen, monkeypatch):
    expected = Qwen3VLGeometry.clip_views
    monkeypatch.setattr(
        Qwen3VLGeometry, "clip_views", lambda *given: (x[::-1] for x in expected(*given))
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


def test_what_is_wrong_with_the_request_is_refused_before_loading(qwen, qwen3, tmp_path):
    (tmp_path / "notes.png").write_text("no picture")
    picture(40, 40).save(tmp_path / "fine.png")
    for model, name, cause in (
        (qwen, "absent.png", "cannot read .*absent.png: No such file"),
        (qwen, "notes.png", "notes.png: .*not an image"),
        (qwen3, "fine.png", "take no images"),
    ):
        with pytest.raises(StartError, match=cause):
            run_in_process("verify", model, "--image", tmp_path / name)


def test_a_model_that_does_not_load_fails_the_smoke_step(qwen3, tmp_path, capsys):
    shutil.copytree(qwen3, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    before = psutil.Process().children()
    with pytest.raises(StartError, match="verify failed at smoke: loads and compiles"):
        run_in_process("verify", tmp_path)
    row = capsys.readouterr().out.splitlines()[-1]
    assert "FAILED" in row
    assert "has no model.safetensors" in row
    assert psutil.Process().children() == before


@slow
@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe", "qwen3"])
def test_random_weights_need_only_configs(verify, tmp_path, model_type, degree):
    sees = model_type != "qwen3"
    degrees = "-tp", degree, "--vision-tensor-parallel-size", degree if sees else 1
    before = psutil.Process().children()
    report = verify(write_configs(tmp_path, model_type), "--random-weights", *degrees)
    assert (report["failed"], report["setup"]["degree"]) == ([], degree)
    assert ("decoder layer 2 deepstack addition" in report["checks"]) == sees
    assert psutil.Process().children() == before


@slow
@pytest.mark.parametrize(
    ("settings", "yardstick"),
    [
        ("--quantization int8 --kv-cache-dtype fp8 --world-size 2", "bfloat16+int8+fp8"),
        ("--dtype float32 --max-model-len 512 --no-enable-prefix-caching", None),
    ],
)
def test_the_yardstick_rounds_as_the_settings_do(verify, qwen, settings, yardstick):
    report = verify(qwen, *settings.split())
    assert (report["failed"], report["yardstick"]) == ([], yardstick)


@slow
def test_on_trainiums_stand_in(verify, tmp_path, monkeypatch):
    trainium.use_fake_sdk(monkeypatch)
    (model := tmp_path / "model").mkdir()
    few = "--max-model-len 512 --prefill-buckets 256 --decode-buckets 4 --vision-buckets 512"
    device = "--device", "neuron", "--compiled-artifacts", tmp_path
    report = verify(trainium.write_wide_qwen(model), *device, *few.split())
    assert (report["failed"], report["setup"]["back_end"]) == ([], "Trainium")


@slow
def test_real_weights_pass(verify):
    assert verify(SMOLVLM)["failed"] == []


@slow
def test_real_weights_of_a_text_model_pass(verify, smollm):
    assert verify(smollm)["failed"] == []


@slow
def test_the_command_names_a_fault_deep_in_real_weights(monkeypatch):
    faults.plant("transposed_decoder_weight", monkeypatch)
    result = run("verify", SMOLVLM)
    assert result.returncode == 1
    assert result.stderr.endswith("the first component to diverge is: decoder layer 17 attention\n")
    assert "decoder layer 17 attention  FAILED" in result.stdout
