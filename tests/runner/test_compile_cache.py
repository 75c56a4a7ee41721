"""Trainium's compile cache and its manifests, with a fake of AWS's SDK."""

import json
import shutil
import sys
from importlib import resources
from pathlib import Path

import pytest

import trainium
import vlm_server
from chats import CHATS
from live import run, serving
from rig import Rig, deploy
from trainium import FEW_GRAPHS
from vlm_server.kernels.reference.backend import EagerGraph
from vlm_server.runner.manifest import Manifest


def test_the_key_follows_the_graphs_and_not_the_paths(sdk, wide, tmp_path, caplog):
    def manifest(model=wide, platform="trn2", **settings):
        settings = FEW_GRAPHS | {"compiled_artifacts": str(tmp_path / "cache")} | settings
        return Manifest(deploy(model, **settings), platform)

    moved = shutil.copytree(wide, tmp_path / "moved")
    assert manifest(moved, compiled_artifacts="elsewhere", port=1).key == manifest().key
    switch = {"override_neuron_config": {"vision_neuron_config": {"mlp_kernel_enabled": False}}}
    changes = [
        {},
        {"platform": "trn3"},
        {"tensor_parallel_size": 2},
        {"vision_dtype": "float32"},
        {"reduce_dtype": "float32"},
        {"block_size": 32},
        {"kv_cache_memory_bytes": 10**7},
        {"prefill_buckets": [256]},
        {"speculative_config": {"num_speculative_tokens": 1}},
        {"optimization_level": 3},
        {"additional_config": switch},
        {"additional_config": {"override_neuron_config": {"logical_nc_config": 1}}},
    ]
    assert len({manifest(**change).key for change in changes}) == len(changes)

    manifest().save()
    (file,) = tmp_path.glob("cache/manifests/*")
    assert json.loads(file.read_text())["version"] == 1
    assert str(tmp_path.parent) not in file.read_text()
    with caplog.at_level("INFO"):
        manifest(moved).announce()
        manifest(prefill_buckets=[256]).announce()
    said = [record.message for record in caplog.records if record.name == "vlm_server.engine"]
    assert [message.split()[0] for message in said] == ["Loading", "Compiling", "The"]
    assert caplog.messages[-1].endswith("differs in: buckets")


def test_the_key_follows_every_file_that_runs_inside_a_graph(sdk, wide, tmp_path, monkeypatch):
    package, files = Path(vlm_server.__file__).parent, set()

    def note_file(frame, event, _):
        if (file := Path(frame.f_code.co_filename)).is_relative_to(package):
            files.add(file.relative_to(package))

    def trace(function, *examples):
        def traced(*inputs):
            sys.setprofile(note_file)
            try:
                return function(*inputs)
            finally:
                sys.setprofile(None)

        return EagerGraph(traced, examples)

    deployment = deploy(wide, **FEW_GRAPHS)
    ops = trainium.backends(deployment)[0]
    ops.compile = trace
    Rig(wide, ops, **FEW_GRAPHS).answer(CHATS["one image"])
    assert {file.parts[0] for file in files} >= {"encoders", "text_decoder", "kernels"}

    copy = shutil.copytree(
        package, tmp_path / "copy", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    monkeypatch.setattr(resources, "files", lambda _: copy)

    def editing_changes_the_key(file):
        before = Manifest(deployment, "trn2").key
        (copy / file).write_text((copy / file).read_text() + "EDITED = True\n")
        return Manifest(deployment, "trn2").key != before

    assert [file for file in files if not editing_changes_the_key(file)] == []
    assert not editing_changes_the_key("api/http/app.py")


@pytest.mark.slow
def test_serving_finds_what_compile_built(sdk, wide, tmp_path, monkeypatch):
    built, moved = tmp_path / "built", tmp_path / "moved"
    (config := tmp_path / "settings.json").write_text(json.dumps(FEW_GRAPHS))
    compiled = run("compile", wide, "--config", config, "--compiled-artifacts", built)
    assert str(built) in compiled.stdout
    assert "Compiling set-up" in compiled.stderr

    lookups = built.rename(moved) / "neff/lookups.log"
    graph_count = deploy(wide, **FEW_GRAPHS).graph_count(padded=True)
    assert lookups.read_text().split() == ["miss"] * graph_count
    lookups.write_text("")
    monkeypatch.setenv("NEURON_COMPILED_ARTIFACTS", str(moved))
    with serving(wide, "--config", config) as server:
        assert server.chat(CHATS["one image"]).usage.completion_tokens
        assert "Loading the graphs" in server.log
    assert lookups.read_text().split() == ["hit"] * graph_count
