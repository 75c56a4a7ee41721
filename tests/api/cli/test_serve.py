import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from live import COMMAND, ranks_of, run, wait_for
from vlm_server.api.cli import flags, main
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError


def parse(*words):
    return flags.read_settings(main.parse(["serve", *map(str, words)]))


def test_it_starts_without_the_slow_imports_that_it_may_never_need():
    program = "import sys, vlm_server.api.cli.serve; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "fastapi" in modules
    assert not {"aiohttp", "rich", "torch", "transformers", "vlm_server.api.cluster"} & set(modules)


def test_flags_take_vllms_spellings_and_beat_variables(monkeypatch):
    monkeypatch.setenv("VLM_SERVER_PORT", "1")
    monkeypatch.setenv("VLM_SERVER_MAX_NUM_SEQS", "3")
    settings = parse(
        "a_b", "--port=2", '--limit_mm_per_prompt={"image": 7}', "--no-enable-prefix-caching"
    )
    assert (settings.model, settings.port, settings.max_num_seqs) == ("a_b", 2, 3)
    assert (settings.limit_mm_per_prompt.image, settings.enable_prefix_caching) == (7, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_holds_the_same_settings_and_flags_win(tmp_path, encoding):
    lines = [
        "model: café",
        "port: 1",
        "max_num_seqs: 3",
        "no-enable-prefix-caching: true",
        "served-model-name: one",
        "prefill-buckets: [64, 128]",
        "limit-mm-per-prompt: '{\"image\": 7}'",
        "mm-processor-kwargs:",
        "  max_pixels: 5000",
    ]
    (path := tmp_path / "config.yaml").write_text("\r\n".join(lines), encoding)
    assert parse("--config", path, "--port", 2) == parse(
        *("café", "--port", 2, "--max-num-seqs", 3, "--no-enable-prefix-caching"),
        *("--served-model-name", "one", "--prefill-buckets", 64, 128),
        *('--limit-mm-per-prompt={"image": 7}', '--mm-processor-kwargs={"max_pixels": 5000}'),
    )


@pytest.mark.parametrize("text", ["", "port=1", "port: [1"])
def test_a_config_file_without_settings_is_refused(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(StartError, match=r"config\.yaml"):
        parse("--config", path)


def test_a_config_file_in_a_windows_code_page_is_refused_with_the_cause(tmp_path):
    (path := tmp_path / "config.yaml").write_text("model: café\n", "cp1252")
    with pytest.raises(StartError, match=r"not UTF-8.* at position 10"):
        parse("--config", path)


def test_every_setting_is_in_the_docs():
    page = (Path(__file__).parents[3] / "docs/settings.md").read_text()
    for name, field in Settings.model_fields.items():
        assert f"{name.replace('_', '-')}` |" in page
        assert " ".join(field.description.split()) in page


def failure(*arguments, **options):
    result = run("serve", "--port", 0, *arguments, **options)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--max-model-len", 5000], "5000 is beyond the model's 4096"),
        (["--block-size", 10], "block_size: Input should be a multiple of 16"),
        (["--mm-processor-kwargs", '{"max_pixel": 9}'], "max_pixel"),
        (["--max-model-length", 9], "did you mean '--max-model-len'?"),
        (["--tensor-parallel-size", 3], "these do: 1, 2, 4"),
        (["--kv-cache-memory-bytes", 100], "a max_model_len of 4096 needs"),
        (["--kv-cache-memory-bytes", 2**50], "too little memory"),
        (["--api-key", " "], "api_key: it is empty"),
        (["--ssl-certfile", __file__], "a certificate and its key in PEM"),
    ],
)
def test_a_bad_setting_is_one_line(qwen, words, cause):
    assert cause in failure(qwen, *words)


def test_a_port_in_use_is_one_line(qwen):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in failure(qwen, "--port", taken.getsockname()[1])


def test_a_port_is_taken_while_the_model_loads_and_sigterm_ends_that(qwen):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [COMMAND, "serve", qwen, "--port", str(port)]
    with psutil.Popen(words, stderr=subprocess.PIPE, text=True) as first:
        try:
            (rank,) = wait_for(lambda: ranks_of(first))
            rank.suspend()
            wait_for(
                lambda: len(first.children()) == 2
            )  # the log relay starts just before the bind
            assert "already in use" in failure(qwen, "--port", port)
        finally:
            first.terminate()
        assert (first.wait(30), first.stderr.read()) == (0, "")
    assert not rank.is_running()


@pytest.mark.parametrize(("words", "warns"), [([], True), (["--api-key", "sesame"], False)])
def test_an_open_address_without_a_key_is_warned_of(tmp_path, words, warns):
    """The folder has no model, so the port is never listened on."""
    result = run("serve", tmp_path, "--host", "0.0.0.0", "--port", 0, *words)
    assert ("no --api-key" in result.stderr) == warns
    assert "config.json" in result.stderr


def test_an_unknown_architecture_is_one_line_and_its_code_is_not_run(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "'own' is not one of" in failure(folder, "--trust-remote-code")
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_not_loaded(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "no other format is loaded" in failure(folder)


def test_a_missing_model_is_one_line():
    assert "no/such is no folder" in failure("no/such", env=os.environ | {"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_was_cut_short_is_named(qwen, tmp_path, name):
    folder = shutil.copytree(qwen, tmp_path / "model")
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    assert name in failure(folder)
