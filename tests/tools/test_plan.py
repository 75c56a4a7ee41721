import json
import shutil

import psutil
import pytest

from chats import picture, user
from checkpoints import edited, write_qwen
from commands import run_in_process
from live import run
from rig import Rig, settings_for
from vlm_server import LLM, SamplingParams
from vlm_server.planning.memory_fit import RUNTIME_BYTES
from vlm_server.settings import container, hardware
from vlm_server.tools.gpu_cards import card
from vlm_server.tools.plan import make_plan
from vlm_server.types.errors import StartError


def test_the_command_needs_only_config_files(qwen, tmp_path):
    for name in "config.json", "preprocessor_config.json":
        shutil.copy(qwen / name, tmp_path)
    words = "plan", tmp_path, "-tp", 2, "--world-size", 4, "--vision-tensor-parallel-size", 2
    plan = json.loads(run(*words, "--image", "320x96", "--json").stdout)
    places = [(r["text_shard"], r["encoder"], r["vision_shard"]) for r in plan["ranks"]]
    assert places == [(0, 0, 0), (1, 0, 1), (None, 1, 0), (None, 1, 1)]
    assert [rank["bytes"]["kv_cache"] > 0 for rank in plan["ranks"]] == [True, True, False, False]
    assert [tower["valid_degrees"] for tower in plan["towers"].values()] == [[1, 2, 4], [1, 2]]
    (image,) = plan["images"]
    assert (image["patches"], image["tokens"], image["vision_padding"]) == (120, 30, 136 / 256)
    text = run(*words, "--image", "320x96").stdout
    assert "tensor-parallel size 2 (valid: 1 2 4)" in text
    assert "256 (53% padding)" in text


@pytest.mark.parametrize("explicit_cache", [{}, {"kv_cache_memory_bytes": 1 << 30}])
def test_plan_shows_and_refuses_what_serve_refuses_for_lack_of_memory(
    qwen, monkeypatch, explicit_cache
):
    settings = {"device": "cpu", "max_model_len": 1024} | explicit_cache
    roomy = make_plan(settings_for(qwen, **settings), [])
    assert roomy["refusal"] is None
    monkeypatch.setattr(container, "memory_bytes", lambda: 1 << (29 if explicit_cache else 27))
    with pytest.raises(StartError, match="too little memory") as serving:
        LLM(qwen, **settings)

    cramped = make_plan(settings_for(qwen, **settings), [])
    assert cramped["refusal"] == str(serving.value)
    assert cramped["ranks"][0]["bytes"]["weights"] == roomy["ranks"][0]["bytes"]["weights"]
    smallest_cache = roomy["capacity"]["kv_tokens"] if explicit_cache else 1024
    assert cramped["capacity"]["kv_tokens"] == smallest_cache


@pytest.fixture
def configs_8b(qwen, tmp_path):
    for name in "config.json", "preprocessor_config.json":
        shutil.copy(qwen / name, tmp_path)
    text = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    text |= {"vocab_size": 151_936, "max_position_embeddings": 262_144}
    text |= {"rope_parameters.mrope_section": [24, 20, 20]}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16}
    vision |= {"deepstack_visual_indexes": [8, 16, 24], "out_hidden_size": 4096}
    vision |= {"num_position_embeddings": 2304}
    edited(tmp_path, "config.json", {f"text_config.{key}": size for key, size in text.items()})
    edited(tmp_path, "config.json", {f"vision_config.{key}": size for key, size in vision.items()})
    edited(tmp_path, "preprocessor_config.json", {"size.longest_edge": 4096**2})
    return tmp_path


def test_qwen3_vl_8b_fits_9_gib_with_int4_and_plan_says_so(configs_8b, monkeypatch):
    monkeypatch.setattr(container, "memory_bytes", lambda: 9 << 30)

    plan = make_plan(settings_for(configs_8b, max_model_len=8192, quantization="int4"), [])
    assert (plan["refusal"], plan["would_fit_with"]) == (None, [])
    sizes = plan["ranks"][0]["bytes"]
    layers, tables, tower = 6.946e9, 2 * 151_936 * 4096, 0.576e9
    expected = layers * 4.5 / 8 + tables * 8.25 / 8 + tower * 2
    assert sizes["weights"] == pytest.approx(expected, rel=0.002)
    assert sizes["total"] < 9 << 30

    refused = make_plan(settings_for(configs_8b, max_model_len=32_768), [])
    assert refused["would_fit_with"] == [
        {"quantization": "int4", "max_model_len": 8192},
        {"quantization": "int4", "kv_cache_dtype": "fp8", "max_model_len": 16_384},
    ]


@pytest.mark.parametrize("name", ["L4", "RTX4090"])
def test_qwen3_vl_8b_fits_a_24_gb_card_by_default_and_says_how(configs_8b, caplog, name):
    def plan(**settings):
        return make_plan(settings_for(configs_8b, device="cuda", **settings), [], card(name))

    fitted = plan(max_model_len=None)
    length = fitted["capacity"]["max_model_len"]
    assert fitted["refusal"] is None
    assert 4096 <= length < 32_768
    assert f"max_model_len is lowered from 32768 to {length}" in caplog.text
    assert fitted["ranks"][0]["bytes"]["total"] + RUNTIME_BYTES <= 0.95 * card(name).memory
    assert plan(max_model_len="auto")["capacity"] == fitted["capacity"]
    # What the user has set is never changed.
    assert {"quantization": "int8"} in plan(max_model_len=length + 1024)["would_fit_with"]
    assert "utilization allows" in plan(max_model_len=length, gpu_memory_utilization=0.9)["refusal"]


def test_plan_names_the_card_that_it_goes_by(configs_8b, monkeypatch, capsys, caplog):
    def shown(*flags):
        run_in_process("plan", configs_8b, *flags)
        return capsys.readouterr().out

    monkeypatch.delenv("VLM_SERVER_DEVICE", raising=False)
    monkeypatch.setattr(hardware, "gpus", list)
    assert "H100 with 79.1 GiB (assumed" in shown("--device", "cuda")
    monkeypatch.setattr(hardware, "gpus", lambda: [hardware.GpuInfo(48 << 30, 8, "NVIDIA A40")])
    assert "NVIDIA A40 with 48.0 GiB (this machine's" in shown("--device", "cuda")
    assert "lowered" not in caplog.text
    assert "A100-40GB with 39.4 GiB (assumed" in shown("--gpu", "a100-40gb")
    with pytest.raises(StartError, match=r"max_model_len of 32768, but .* allows 15\.2"):
        shown("--gpu", "16GiB")
    with pytest.raises(StartError, match="--gpu is for CUDA"):
        shown("--gpu", "L4", "--device", "cpu")


def test_the_command_prints_the_plan_and_fails_if_the_model_does_not_fit(qwen):
    done = run("plan", qwen, "--device", "cpu", "--kv-cache-memory-bytes", 1 << 50)
    assert done.returncode
    assert "activations" in done.stdout
    assert "(no --kv-cache-memory-bytes)" in done.stdout
    assert "serve would refuse this set-up: too little memory" in done.stderr


def test_plan_shows_a_model_that_is_too_large_for_the_gpu(qwen, monkeypatch):
    monkeypatch.setattr(hardware, "gpus", lambda: [hardware.GpuInfo(1 << 30, 9)])
    plan = make_plan(settings_for(qwen, device="cuda"), [])
    assert "gpu_memory_utilization allows 0.9" in plan["refusal"]
    assert plan["capacity"]["full_length_requests"] == 1


def test_kernels_that_this_processor_lacks_are_refused_as_at_start(qwen, monkeypatch):
    monkeypatch.setattr("vlm_server.kernels.choice.runnable_variants", lambda: ["avx2"])
    with pytest.raises(StartError, match="cannot run the avx512 kernels"):
        make_plan(settings_for(qwen, cpu_kernels="avx512"), [])


@pytest.mark.parametrize("size", [(500, 300), (33, 900)])
def test_an_image_uses_the_buckets_that_were_planned(model, size):
    (image,) = make_plan(settings_for(model), [size])["images"]
    rig = Rig(model)
    rig.answer([user(picture(*size))])
    used = {
        size: counts
        for (graph, size), counts in rig.runner.graph_stats.buckets.items()
        if graph == "vision"
    }
    assert used == {image["vision_buckets"][0]: (1, image["patches"])}
    assert rig.prompts.build([user(picture(*size))]).image_tokens == image["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_memory_figure_is_what_a_busy_rank_holds(qwen, tmp_path, tp_size):
    text = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "head_dim": 128,
        "num_hidden_layers": 12,
    }
    text |= {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 60_000}
    vision = {"hidden_size": 512, "num_heads": 8, "intermediate_size": 2048, "depth": 4}
    model = write_qwen(tmp_path, text=text, vision=vision)
    settings = {
        "max_model_len": 1024,
        "max_num_seqs": 8,
        "mm_processor_kwargs": {"max_pixels": 2**19},
    }
    settings |= dict.fromkeys(["tensor_parallel_size", "vision_tensor_parallel_size"], tp_size)
    planned = make_plan(settings_for(model, **settings), [])["ranks"][0]["bytes"]["total"]

    def held(path, chats):
        before = set(psutil.Process().children())
        with LLM(path, **settings) as llm:
            llm.chat(chats, SamplingParams(max_tokens=24, ignore_eos=True), use_tqdm=False)
            rank = min(set(psutil.Process().children()) - before, key=lambda child: child.pid)
            return rank.memory_info().rss - rank.memory_info().shared

    runtime = held(qwen, [user("Hi")])  # Python and torch
    busy = held(model, [[user(picture(1024, 512, n), "Go.")] for n in range(17)])
    assert planned == pytest.approx(busy - runtime, rel=0.1)
