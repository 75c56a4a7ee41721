"""The cache of packed weights, on small checkpoints in a temporary cache folder."""

import errno
import gc
import json
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from commands import run_in_process
from rig import Rig, deploy
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.grouped_packing import PREFETCH_RUN
from vlm_server.kernels.cpu.library import runnable_variants
from vlm_server.kernels.layers import Linear
from vlm_server.kernels.memory import HUGE_PAGE
from vlm_server.kernels.shard import Shard
from vlm_server.runner.weight_cache import file, folder, key, loader, pages
from vlm_server.runner.weight_cache.file import Contents, Entry
from vlm_server.runner.weight_cache.folder import CacheFolder
from vlm_server.types.errors import StartError

CHAT = [{"role": "user", "content": "The river"}]
LAYER = "model.layers.0.mlp.down_proj"
ON = {"weight_cache_bytes": 1 << 30}

pytestmark = pytest.mark.skipif(not runnable_variants(), reason="needs the CPU kernels")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The cache's folder. Even the smallest weights are saved to it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(loader, "MIN_BYTES", 0)
    monkeypatch.setattr(loader, "DISK_BYTES_PER_SECOND", float("inf"))
    monkeypatch.setattr(folder, "RESERVED_DISK_BYTES", 0)
    return tmp_path / "cache/vlm-server/weights"


@pytest.fixture
def reads(monkeypatch):
    """The names of the matrices that are read from checkpoints."""
    names, read = [], TensorFiles.read

    def noting(self, name):
        if (tensor := read(self, name)).dim() > 1:
            names.append(name)
        return tensor

    monkeypatch.setattr(TensorFiles, "read", noting)
    return names


@pytest.fixture
def copied(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def load_layer(model, rank=0, change=lambda reader: reader, variant=None, **settings):
    """Loads one layer as a start does."""
    deployment = deploy(model, **ON | settings)
    weights, shard = loader.WeightLoader(deployment, True), Shard(rank, deployment.mesh.world_size)
    ops = CpuBackend(variant or runnable_variants()[0], 1)
    reader = change(weights.reader("decoder", ops, shard, deployment.text_weight_format))
    layer = reader.row_parallel(
        LAYER, shard.split(deployment.architecture.decoder.intermediate_size)
    )
    weights.finish()
    return layer


def contents(num_pages=1):
    weight = torch.arange(num_pages * HUGE_PAGE // 8)
    return Contents({"call": Entry(Linear(weight, None, 1, 1), ["name"])})


def names(cache):
    return sorted(path.name for path in cache.iterdir())


def rewrite(model, **tensors):
    path = model / "model.safetensors"
    save_file({name: x.clone() for name, x in (load_file(path) | tensors).items()}, path)


@pytest.mark.parametrize(
    ("family", "quantization"), [("qwen_moe", "int8"), ("qwen3", None), ("llama", "int4")]
)
def test_a_second_start_reads_no_matrix_and_gives_the_same_bits_and_warning(
    family, quantization, request, tmp_path, cache, reads, caplog
):
    model = shutil.copytree(request.getfixturevalue(family), tmp_path / "model")
    rewrite(model, stray=torch.zeros(2))
    request.addfinalizer(gc.enable)
    gc.disable()  # a rank freezes its garbage, so nothing may rely on a collection
    first = Rig(model, quantization=quantization, **ON)
    assert str(model) not in Path("/proc/self/maps").read_text()
    files = {path: path.stat().st_ino for path in cache.iterdir()}
    assert reads
    reads.clear()
    second = Rig(model, quantization=quantization, **ON)
    assert not reads
    assert second.answer(CHAT) == first.answer(CHAT)
    assert caplog.text.count("leaves 1 of the stored tensors unused: 'stray'") == 2
    assert {path: path.stat().st_ino for path in cache.iterdir()} == files
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *files))


@pytest.mark.parametrize("is_mapped", [True, False])
def test_every_field_of_a_layer_comes_back(is_mapped, cache, monkeypatch):
    monkeypatch.setattr(pages, "MIN_HUGE_FRACTION", 0 if is_mapped else float("inf"))
    kinds = torch.bfloat16, torch.int32, torch.uint8, torch.float8_e4m3fn
    tensors = [
        (100 * torch.rand(n + 1, 30_011)).to(kinds[n % 4]) for n in range(len(Linear._fields))
    ]
    plain = Linear(tensors[0], None, 3, 5, layout=2)
    files = CacheFolder(cache, 1 << 30, "key")
    files.save("a", Contents({"call": Entry((Linear(*tensors), plain), ["name"])}))
    (full, other), sources = files.load("a")["call"]
    for loaded, saved in zip(full, tensors, strict=True):
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        assert loaded.data_ptr() % PREFETCH_RUN == 0
    assert (other[1:], sources) == (plain[1:], ["name"])
    if not is_mapped:
        assert str(cache) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("several_nodes", [False, True])
def test_a_file_is_not_mapped_on_a_machine_with_several_nodes(several_nodes, cache, monkeypatch):
    monkeypatch.setattr(pages, "MIN_HUGE_FRACTION", 0)
    monkeypatch.setattr(pages, "MADV_POPULATE_READ", pages.mmap.MADV_NORMAL)  # for any Linux
    monkeypatch.setattr(pages.topology, "has_several_nodes", lambda: several_nodes)
    files = CacheFolder(cache, 1 << 30, "key")
    files.save("a", contents())
    entries = files.load("a")
    assert entries
    assert (str(cache) in Path("/proc/self/maps").read_text()) != several_nodes


def test_changed_weights_are_packed_again_even_with_their_old_size_and_date(copied):
    path = copied / "model.safetensors"
    rewrite(copied)
    before, status = load_layer(copied), path.stat()
    rewrite(copied, **{f"{LAYER}.weight": -load_file(path)[f"{LAYER}.weight"]})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert not torch.equal(load_layer(copied).weight, before.weight)


def test_each_config_format_shard_and_variant_has_its_own_entry(copied, reads):
    config = copied / "config.json"
    cases = [
        {},
        {"quantization": "int8"},
        {"quantization": "int8", "change": lambda reader: reader.unquantized()},
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 2, "rank": 1},
        *({"variant": variant} for variant in runnable_variants()[1:]),
    ]
    for count, case in enumerate(cases, 1):
        load_layer(copied, **case)
        load_layer(copied, **case)
        assert len(reads) == count, case
    config.write_text(json.dumps(json.loads(config.read_text()) | {"note": 1}))
    load_layer(copied)
    assert len(reads) == len(cases) + 1


def test_the_key_follows_the_packing_code_and_the_kernels_build(llama, tmp_path, monkeypatch):
    shutil.copytree(key.PACKAGE / "kernels", kernels := tmp_path / "package/kernels")
    monkeypatch.setattr(key, "PACKAGE", kernels.parent)
    deployment = deploy(llama)
    sources = "quantization.py", "weights.py", "cpu/packing.py", "checkpoint_formats/reader.py"
    keys = {key.cache_key(deployment, "")}
    for path in *(kernels / name for name in sources), next(kernels.glob("cpu/*.so")):
        path.write_bytes(path.read_bytes() + b"\n")
        keys.add(key.cache_key(deployment, ""))
    assert len(keys) == len(sources) + 2


def test_a_checkpoint_that_changes_while_it_is_packed_is_not_saved(copied, cache):
    def touch(reader):
        os.utime(copied / "model.safetensors", (0, 0))
        return reader

    load_layer(copied, change=touch)
    assert not cache.exists()


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-5],
    "weight": flipped(100),
    "swapped blocks": lambda data: data[4096:8192] + data[:4096] + data[8192:],
    "index": flipped(HUGE_PAGE + 5),
    "version": flipped(-file.FOOTER.size),
    "size": flipped(-5),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_rebuilt(damage, llama, cache, caplog):
    right = load_layer(llama)
    (path,) = cache.iterdir()
    data = path.read_bytes()
    path.write_bytes(DAMAGE[damage](data))
    assert torch.equal(load_layer(llama).weight, right.weight)
    assert "cannot be used" in caplog.text
    assert path.read_bytes() == data


def test_another_users_file_is_not_loaded(cache, monkeypatch, caplog):
    files = CacheFolder(cache, 1 << 30, "key")
    files.save("a", contents())
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not files.load("a")
    assert "another user" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"), [("MIN_BYTES", 1 << 30), ("DISK_BYTES_PER_SECOND", 1e-3)]
)
def test_weights_that_are_quick_to_pack_are_not_saved(name, value, llama, cache, monkeypatch):
    monkeypatch.setattr(loader, name, value)
    load_layer(llama)
    assert not cache.exists()


def test_with_the_cache_off_a_start_packs_and_shows_progress(llama, reads, monkeypatch, caplog):
    load_layer(llama)
    monkeypatch.setattr(loader, "PROGRESS_SECONDS", 0)
    with caplog.at_level(logging.INFO):
        load_layer(llama, weight_cache_bytes=0)
    assert len(reads) == 2
    (message,) = caplog.messages
    assert message.startswith("Packing weights: 1 of ")


def test_the_suite_runs_with_the_cache_off(llama):
    assert deploy(llama).target.weight_cache_bytes == 0


def test_verify_turns_the_cache_off(llama, monkeypatch):
    limits = []

    def pipeline(settings):
        limits.append(settings.weight_cache_bytes)
        raise StartError("the test ends here")

    monkeypatch.setattr("vlm_server.tools.verify.run.Pipeline", pipeline)
    with pytest.raises(StartError):
        run_in_process("verify", llama, "--weight-cache-bytes", 1 << 30)
    assert limits == [0]


def test_the_least_recently_used_file_goes_and_so_does_an_abandoned_one(cache):
    a, b, c = (CacheFolder(cache, 2 * contents().size + 1, name) for name in "abc")
    a.save("x", contents())
    b.save("x", contents())
    (cache / "killed.partial").touch()
    (cache / "notes.txt").touch()
    for date, name in enumerate(["notes.txt", "a-x.weights", "b-x.weights", "killed.partial"]):
        os.utime(cache / name, (date, date))
    assert a.load("x")
    c.save("x", contents())
    assert names(cache) == ["a-x.weights", "c-x.weights", "notes.txt"]


def test_loading_deletes_what_an_interrupted_save_has_left(cache):
    files = CacheFolder(cache, 1 << 30, "key")
    files.save("a", contents())
    (cache / "key-a-killed.partial").touch()
    os.utime(cache / "key-a-killed.partial", (0, 0))
    assert files.load("a")
    assert names(cache) == ["key-a.weights"]


def test_a_file_that_cannot_fit_evicts_nothing(cache, caplog):
    a, b = (CacheFolder(cache, 2 * contents().size, name) for name in "ab")
    a.save("x", contents())
    b.save("x", contents())
    b.save("y", contents(2))
    assert names(cache) == ["a-x.weights", "b-x.weights"]
    assert f"--weight-cache-bytes of at least {contents().size + contents(2).size}" in caplog.text


def test_a_nearly_full_disk_is_not_written_to(llama, cache, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=HUGE_PAGE))
    load_layer(llama)
    assert not names(cache)
    assert "nearly full" in caplog.text


def test_a_failed_write_leaves_nothing(llama, cache, monkeypatch, caplog):
    def write(_, stream):
        stream.write(b"some")
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(Contents, "write", write)
    load_layer(llama)
    assert not names(cache)
    assert "No space left" in caplog.text


def test_a_read_only_cache_is_used_and_stops_no_start(llama, reads, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    load_layer(llama)
    with monkeypatch.context() as patch:
        for name in "utime", "open", "unlink":
            patch.setattr(os, name, refuse)
        load_layer(llama)
        assert (len(reads), caplog.text) == (1, "")
        load_layer(llama, quantization="int8")
    assert "Read-only" in caplog.text


def test_servers_that_save_and_load_at_once_see_only_whole_files(cache, caplog):
    def start(_):
        files = CacheFolder(cache, 1 << 30, "key")
        files.save("a", contents())
        return files.load("a")

    with ThreadPoolExecutor(4) as threads:
        loaded = [entries["call"] for entries in threads.map(start, range(12)) if entries]
    assert (names(cache), caplog.text) == (["key-a.weights"], "")
    shutil.rmtree(cache)
    assert loaded
    assert all(torch.equal(x.layers.weight, torch.arange(HUGE_PAGE // 8)) for x in loaded)


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 1 << 30])
def test_compile_says_whether_and_where_weights_are_cached(llama, cache, capsys, size):
    run_in_process("compile", llama, "--device", "cpu", "--weight-cache-bytes", size)
    assert (f"cached in {cache}" if size else "nothing is kept") in capsys.readouterr().out
