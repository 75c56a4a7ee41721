import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from chats import ONE_IMAGE, TEXT
from hybrids import SMALL_IMAGES, hybrid
from live import run, serving
from rig import Rig, deploy, settings_for
from vlm_server.runner.profiler import Profiler
from vlm_server.runner.recorders import NativeRecorder
from vlm_server.tools.bench.client import Client
from vlm_server.tools.profile.analysis import analyse
from vlm_server.tools.profile.report import as_html
from vlm_server.tools.profile.run import profile
from vlm_server.tools.profile.spec import RunSpec
from vlm_server.types.errors import StartError

# Stored by users, so it must open in every later release.
VERSION_1 = {
    "schema_version": 1,
    "run_name": "decode-20261226-120000",
    "phase": "decode",
    "recipe": "decode_isolation",
    "serve_config": {"model": "<b>m</b>", "max_model_len": 1024},
    "model_env": {"OMP_NUM_THREADS": "1"},
    "workload": {
        "isl": 100,
        "osl": 2,
        "conc": 1,
        "nprompts": 1,
        "steady_state_bs": 1,
        "image_size": None,
        "seed": 0,
    },
}
# Users' scripts read these keys.
MANIFEST_KEYS = [
    *("schema_version", "vlm_server_version", "run_name", "phase", "failure", "run_spec", "trace"),
    *("bench_result_json", "log", "teardown", "analysis", "report", "neuron_profile"),
]


def read(file):
    return json.loads(Path(file).read_text())


def of_kind(trace, kind):
    return [event for event in read(trace)["traceEvents"] if event.get("cat") == kind]


def graphs_in(trace):
    return {op["args"]["graph"] for op in of_kind(trace, "op")}


def profiled(folder, *words):
    done = run("profile", *words, "--output-dir", folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_decode_is_captured_at_its_batch_size_and_repeated_from_its_spec(
    qwen, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    words = "--phase", "decode", "--isl", 200, "--osl", 5, "--conc", 3, "--api-key", "secret"
    done = run("profile", os.path.relpath(qwen, tmp_path), *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (folder,) = tmp_path.iterdir()
    manifest = read(folder / "manifest.json")
    assert (manifest["schema_version"], manifest["failure"]) == (1, None)
    assert list(manifest) == MANIFEST_KEYS
    assert {file.name for file in folder.iterdir()} - {"manifest.json"} < set(manifest.values())
    assert not any("secret" in file.read_text() for file in folder.iterdir())
    assert read(folder / manifest["teardown"])["left_running"] == []
    assert read(folder / manifest["bench_result_json"])["completed"] == 3
    assert "paged_attention" in done.stdout

    profiled(tmp_path / "again", "--run-spec", folder / "run_spec.json")
    assert read(tmp_path / "again/run_spec.json") == read(folder / "run_spec.json")
    for trace in folder / "trace.json", tmp_path / "again/trace.json":
        assert graphs_in(trace) == {"decode", "head"}
        chunks = [step["args"]["chunks"] for step in of_kind(trace, "step")]
        assert [[end - start for start, end in step] for step in chunks] == [[1, 1, 1]] * 5
        assert Counter(op["name"] for op in of_kind(trace, "op"))["mlp"] == 5 * 4


def test_decode_is_captured_though_a_request_arrives_late(qwen, tmp_path, monkeypatch):
    ask, one_at_a_time, lengths = Client.ask, asyncio.Lock(), []

    async def ask_in_turn_at_first(client, body_prefix, messages, reply):
        """Short answers never overlap, so only a retry with longer ones can be captured."""
        lengths.append(int(re.search(rb'"max_\w*tokens": ?(\d+)', body_prefix)[1]))
        async with one_at_a_time if lengths[-1] < 100 else contextlib.nullcontext():
            return await ask(client, body_prefix, messages, reply)

    monkeypatch.setattr(Client, "ask", ask_in_turn_at_first)
    # A run changes these, since it normally has the process to itself.
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr("gc.freeze", lambda: None)
    settings = settings_for(qwen, max_model_len=4096)  # a tiny model writes 1,000 tokens in 0.2 s
    profile(RunSpec.of("late", "decode", settings, isl=50, osl=5, conc=2), tmp_path)
    steps = of_kind(tmp_path / "trace.json", "step")
    assert [len(step["args"]["chunks"]) for step in steps] == [2] * 5
    assert min(lengths) < 100 < lengths[-1]
    assert [file.name for file in tmp_path.glob("trace*")] == ["trace.json"]


@pytest.mark.parametrize(
    ("phase", "settings", "graphs", "op"),
    [
        ("prefill", ["-tp", 2], {"prefill", "head"}, "all_reduce"),
        pytest.param("vision", [], {"vision"}, "packed_attention", marks=pytest.mark.slow),
        pytest.param(
            "vision", ["--dtype=float32"], {"vision"}, "aten::gelu", marks=pytest.mark.slow
        ),
    ],
)
def test_another_phase_is_captured_alone(qwen, tmp_path, phase, settings, graphs, op):
    shown = profiled(tmp_path, qwen, "--phase", phase, "--conc", 2, "--osl", 8, *settings)
    assert graphs_in(tmp_path / "trace.json") == graphs
    assert op in shown
    assert (read(tmp_path / "analysis.json")["collective_seconds"] > 0) == (op == "all_reduce")


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "users"), [("vision", 1), ("prefill", 1), ("decode", 8)])
def test_the_ops_of_a_real_model_add_up_to_its_steps(tmp_path, phase, users):
    """For a lone user of so small a model, the host really takes a tenth of a decode step."""
    one_tile = "--mm-processor-kwargs", '{"do_image_splitting": false}'
    profiled(tmp_path, "--phase", phase, "--conc", users, *one_tile)
    trace = tmp_path / "trace.json"
    ops, steps = (sum(event["dur"] for event in of_kind(trace, kind)) for kind in ("op", "step"))
    assert 0.9 * steps < ops < steps


def test_the_balance_is_given_for_each_number_of_threads(qwen, tmp_path):
    words = "--phase", "vision", "--image-size", "256x256", "--balance-threads", "64, 1"
    shown = profiled(tmp_path, qwen, *words)
    assert "Balance at 1: 100.0%" in shown
    balance = read(tmp_path / "analysis.json")["balance"]
    assert {row["stage"] for row in balance["stages"]} == {"embed", "block", "mlp_merger"}
    assert sum(row["share_of_work"] for row in balance["ops"]) == pytest.approx(1)
    for row in balance, *balance["stages"], *balance["ops"]:
        one, many = row["by_threads"]
        assert one["balance"] == pytest.approx(1)
        assert 1 / 64 <= many["balance"] < 1
    assert "packed_attention" in (tmp_path / "report.html").read_text()


def test_the_balance_of_the_reference_ops_is_refused(qwen, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    spec = RunSpec.of("run", "prefill", settings_for(qwen, dtype="float32"), [16], isl=9, conc=1)
    with pytest.raises(StartError, match="needs the compiled CPU kernels"):
        profile(spec, tmp_path)


def test_a_failed_launch_leaves_its_spec_and_no_process(qwen, tmp_path, monkeypatch):
    model = shutil.copytree(qwen, tmp_path / "model")
    (model / "model.safetensors").write_bytes((qwen / "model.safetensors").read_bytes()[:-9])
    monkeypatch.setenv("MARK", str(tmp_path))
    failed = run("profile", model, "--phase", "decode", "--output-dir", tmp_path / "out")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "cut short" in read(tmp_path / "out/manifest.json")["failure"]
    assert RunSpec.read(tmp_path / "out/run_spec.json").serve_config["model"] == str(model)
    others = (each for each in psutil.process_iter(["environ"]) if each.pid != os.getpid())
    assert not [
        each for each in others if (each.info["environ"] or {}).get("MARK") == str(tmp_path)
    ]
    again = run("profile", model, "--phase", "decode", "--output-dir", tmp_path / "out")
    assert "is there already" in again.stderr


@pytest.mark.slow
def test_an_empty_trace_is_a_failure(qwen, tmp_path):
    one_request = "--max-model-len", 512, "--kv-cache-memory-bytes", 512 * 1024, "--isl", 400
    failed = run(
        "profile", qwen, "--phase=decode", "--conc=2", *one_request, "--output-dir", tmp_path
    )
    assert failed.returncode == 1
    assert "the trace is empty" in failed.stderr


def test_the_routes_skip_and_count_steps(qwen, server, tmp_path):
    assert server.raw("/start_profile", b"")[0] == 404
    config = {"profiler": "cuda", "delay_iterations": 2, "max_iterations": 3, "with_stack": True}
    aws = {"neuron_profiler": {"activities": ["all"], "neuron_cores": [0], "output_dir": "out"}}
    flags = "--profiler-config", json.dumps(config), "--additional-config", json.dumps(aws)
    with serving(qwen, *flags, cwd=tmp_path) as own:
        assert "profiler_config.with_stack, neuron_profiler.neuron_cores" in own.log
        assert own.post("/stop_profile") == {"trace": None, "steps": 0}
        plain = own.text(ONE_IMAGE)
        for number in 1, 2:
            own.post("/start_profile")
            assert own.text(ONE_IMAGE) == plain
            trace = tmp_path / f"out/trace-{number}.json"
            assert own.post("/stop_profile") == {"trace": str(trace), "steps": 3}
            assert graphs_in(trace) == {"decode", "head"}
        shutil.rmtree(tmp_path / "out")
        (tmp_path / "out").touch()
        own.post("/start_profile")
        assert b"could not be written" in own.raw("/stop_profile", b"")[1]
        assert own.text(TEXT) is not None


def test_a_step_that_another_ran_ahead_of_ends_before_the_recorder_pauses(
    qwen, tmp_path, monkeypatch
):
    ticks = itertools.count()
    monkeypatch.setattr("time.time_ns", lambda: 1000 * next(ticks))
    monkeypatch.setattr(NativeRecorder, "pause", lambda _: list(itertools.islice(ticks, 1000)))
    capture = {"torch_profiler_dir": str(tmp_path), "phase": "decode", "max_iterations": 3}
    rig = Rig(qwen, async_scheduling=True, profiler_config=capture)
    profiler = rig.runner = Profiler(rig.runner, rig.deployment)
    profiler.switch(on=True)
    rig.answer(TEXT)
    steps = of_kind(profiler.switch(on=False).trace, "step")
    assert [step["dur"] < 100 for step in steps] == [True] * 3


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_vision_products_count_every_multiply_add_in_any_format(
    qwen, variant, quantization, tmp_path
):
    """W8A8 products take half the time of others, but have as many operations."""
    capture = {"torch_profiler_dir": str(tmp_path), "phase": "vision"}
    rig = Rig(qwen, cpu_kernels=variant, quantization=quantization, profiler_config=capture)
    profiler = rig.runner = Profiler(rig.runner, rig.deployment)
    profiler.switch(on=True)
    rig.answer(ONE_IMAGE)
    trace = profiler.switch(on=False).trace
    spec = RunSpec(**VERSION_1 | {"phase": "vision"})
    analysis = analyse(spec, rig.deployment, read(trace)["traceEvents"], None)

    ops = {op["op"]: op for op in analysis["ops"] if op["operations_per_second"]}
    counted = {name: op["operations_per_second"] * op["seconds"] for name, op in ops.items()}
    patches = sum(patches for step in of_kind(trace, "step") for patches in step["args"]["views"])
    weights = load_file(qwen / "model.safetensors")
    per_patch = sum(
        weight.numel() / (4 if "merger" in name else 1)  # a merger's row is 2x2 patches
        for name, weight in weights.items()
        if "visual" in name and weight.ndim > 1 and "pos_embed" not in name
    )
    assert counted["linear"] + counted["mlp"] == pytest.approx(2 * patches * per_patch)
    whole = analysis["operations_per_second"] * analysis["seconds"]
    assert whole == pytest.approx(sum(counted.values()))


def test_a_spec_keeps_nothing_of_tls_or_replicas(caplog):
    tls = {"ssl_certfile": __file__, "ssl_ca_certs": __file__, "ssl_cert_reqs": 2}
    settings = settings_for("m", **tls, data_parallel_size=2, ray_address="auto")
    spec = RunSpec.of("run", "prefill", settings, isl=1, conc=1)
    assert spec.serve_config.keys() == {"model", "max_model_len", "device", "weight_cache_bytes"}
    assert "this command runs one engine" in caplog.text


def test_a_spec_names_its_folders_in_full(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = settings_for("m", lora_modules=["a=.", "b=me/b"], generation_config=".")
    kept = RunSpec.of("run", "prefill", settings, isl=1, conc=1).serve_config
    assert [each["path"] for each in kept["lora_modules"]] == [str(tmp_path), "me/b"]
    assert kept["generation_config"] == str(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_spec_opens_however_it_was_saved(tmp_path, encoding):
    (file := tmp_path / "spec").write_text(
        json.dumps(VERSION_1, indent=1), encoding, newline="\r\n"
    )
    assert RunSpec.read(file).model_dump(mode="json") == VERSION_1 | {"balance_threads": []}


def test_a_spec_in_a_windows_code_page_is_refused_with_the_cause(tmp_path):
    text = json.dumps(VERSION_1 | {"run_name": "café"}, ensure_ascii=False)
    (file := tmp_path / "spec").write_text(text, "cp1252")
    with pytest.raises(StartError, match="not UTF-8"):
        RunSpec.read(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema_version": 2}, "schema_version 2"),
        ({"model_env": {"LD_PRELOAD": "x"}}, "'LD_PRELOAD' is not a variable"),
        ({"workload": VERSION_1["workload"] | {"conc": 0}}, "workload.conc"),
        ({"serve_confg": {}}, "did you mean 'serve_config'"),
    ],
)
def test_a_wrong_spec_is_refused_with_the_cause(tmp_path, change, message):
    (file := tmp_path / "spec").write_text(json.dumps(VERSION_1 | change))
    with pytest.raises(StartError, match=message):
        RunSpec.read(file)


@pytest.mark.parametrize(
    ("step", "ceilings", "bound"),
    [(4, (1e7, 1e10), "memory"), (4, (1e10, 1e7), "arithmetic"), (9, (1e7, 1e10), "the host")],
)
def test_rates_and_the_verdict_from_a_known_trace(qwen, step, ceilings, bound):
    def event(kind, name, seconds, **facts):
        return {
            "cat": kind,
            "name": name,
            "dur": seconds * 1e6,
            "args": {"graph": "decode", **facts},
        }

    events = [
        event("step", "step", step, chunks=[[99, 100]], sampling_rows=1, views=[]),
        *[event("op", "mlp", 1, rows=3, multiply_adds_per_row=1000, weight_bytes=2000)] * 2,
        event("op", "paged_attention", 1),
    ]
    analysis = analyse(RunSpec(**VERSION_1), deploy(qwen), events, ceilings)
    rates = [(op["operations_per_second"], op["bytes_per_second"]) for op in analysis["ops"]]
    # 4 layers, with 4 heads and 2 KV heads of 32, over 100 tokens.
    assert rates == [(6000, 2000), (4 * 2 * 2 * 4 * 32 * 100, 4 * 2 * 2 * 32 * 2 * 100)]
    assert (analysis["bound_by"], analysis["host_seconds"]) == (bound, step - 3)
    assert "<b>" not in as_html(analysis)


@pytest.mark.parametrize(
    ("name", "phase", "graphs", "reads_cache"),
    [
        ("tail", "prefill", {"prefill", "tail", "head"}, "paged_attention"),
        ("tail", "decode", {"decode", "head"}, "paged_attention"),
        ("recurrent", "decode", {"decode", "head"}, "delta_rule"),
    ],
)
def test_the_ops_of_other_layers_add_up_to_their_phase(
    tmp_path_factory, tmp_path, name, phase, graphs, reads_cache
):
    capture = {"torch_profiler_dir": str(tmp_path), "phase": phase}
    rig = Rig(hybrid(name, tmp_path_factory), profiler_config=capture, **SMALL_IMAGES)
    profiler = rig.runner = Profiler(rig.runner, rig.deployment)
    profiler.switch(on=True)
    rig.answer(TEXT)
    trace = profiler.switch(on=False).trace
    assert graphs_in(trace) == graphs
    spec = RunSpec(**VERSION_1 | {"phase": phase})
    analysis = analyse(spec, rig.deployment, read(trace)["traceEvents"], None)

    def operations(of):
        return (of["operations_per_second"] or 0) * of["seconds"]

    assert operations(analysis) == pytest.approx(sum(map(operations, analysis["ops"])))
    assert all(op["bytes_per_second"] for op in analysis["ops"] if op["op"] == reads_cache)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_command_captures_a_model_with_windows(tmp_path_factory, tmp_path, phase):
    model = hybrid("two-way", tmp_path_factory)
    shown = profiled(tmp_path, model, "--phase", phase, "--isl", 200, "--osl", 5, "--conc", 2)
    assert graphs_in(tmp_path / "trace.json") == {phase, "head"}
    assert "paged_attention" in shown
