import importlib.util
import shutil

import psutil
import pytest

import trainium
from chats import picture
from checkpoints import SMOLVLM
from commands import run_in_process
from processors import as_smolvlm2
from text_checkpoints import write_text_model
from vlm_server.tools.verify.report import Report
from vlm_server.types.errors import StartError

slow = pytest.mark.slow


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


@slow
def test_an_image_that_is_named_twice_hits_no_cache(verify, probe_here, qwen, tmp_path):
    picture(200, 200).save(photo := tmp_path / "photo.png")
    assert verify(qwen, "--image", photo, "--image", photo)["failed"] == []


@slow
def test_transformers_gets_the_same_overrides(verify, probe_here, qwen):
    yarn = '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}'
    report = verify(qwen, "--hf-overrides.rope_scaling", yarn, "--language-model-only")
    assert [report["checks"][name] for name in report["failed"]] == []
    assert "decoder rotary angles" in report["checks"]


def test_the_printed_setup_names_the_tensor_parallel_sizes(qwen, monkeypatch, capsys):
    setup = {"device": "cpu", "degree": 2, "vision_degree": 1, "back_end": "the reference ops"}
    monkeypatch.setattr("vlm_server.tools.verify.run.verify", lambda *_: Report("m", False, setup))
    run_in_process("verify", qwen)
    assert capsys.readouterr().out.startswith(
        "m, device cpu, tensor-parallel size 2, vision tensor-parallel size 1, back end the ref"
    )


@slow
def test_smolvlm2_passes_with_a_video_and_without_the_video_extra(
    verify, probe_here, smolvlm, tmp_path, monkeypatch
):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "av" else find(name, *rest)
    )
    report = verify(as_smolvlm2(smolvlm, tmp_path))
    assert report["failed"] == []
    assert "of 128 positions" in report["checks"]["top token"]["note"]  # the fourth is the video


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
@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        ("--quantization int8 --kv-cache-dtype fp8 --world-size 2", "bfloat16+int8+fp8"),
        ("--dtype float32 --max-model-len 512 --no-enable-prefix-caching", None),
    ],
)
def test_the_bf16_baseline_is_quantized_as_the_settings_say(verify, qwen, settings, precision):
    report = verify(qwen, *settings.split())
    assert (report["failed"], report["yardstick"]) == ([], precision)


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
@pytest.mark.parametrize(
    ("name", "flags"), [("gptq", ()), ("fp8 blocks", ("--dtype", "float32")), (None, ())]
)
def test_quantized_checkpoints_and_int4_pass(verify, probe_here, qwen3, tmp_path, name, flags):
    from quantized import write_quantized  # its libraries are slow to import

    model = write_text_model(tmp_path / "model", qwen3, "qwen3_moe", num_hidden_layers=2)
    words = (
        [write_quantized(model, tmp_path, name)[0]] if name else [model, "--quantization", "int4"]
    )
    assert verify(*words, *flags)["failed"] == []


@slow
def test_a_partly_quantized_checkpoint_passes(verify, probe_here, qwen, tmp_path):
    from quantized import write_quantized

    some = r".*(layers\.1\.mlp\.\w+_proj|blocks\.1\.attn\.qkv|lm_head)\.weight"
    assert verify(write_quantized(qwen, tmp_path, "gptq", some)[0])["failed"] == []
