import argparse
import os
import shutil
import socket
from pathlib import Path

import pytest

from live import run
from vlm_server.api.cli import flags
from vlm_server.settings.settings import Settings


def parse(*words):
    parser = argparse.ArgumentParser()
    flags.add_settings(parser)
    return flags.read_settings(parser.parse_args(map(flags.underscores_as_dashes, words)))


def test_flags_take_vllms_spellings_and_beat_variables(monkeypatch):
    monkeypatch.setenv("VLM_SERVER_PORT", "1")
    monkeypatch.setenv("VLM_SERVER_MAX_NUM_SEQS", "3")
    settings = parse(
        "a_b", "--port=2", '--limit_mm_per_prompt={"image": 7}', "--no-enable-prefix-caching"
    )
    assert (settings.model, settings.port, settings.max_num_seqs) == ("a_b", 2, 3)
    assert (settings.limit_mm_per_prompt.image, settings.enable_prefix_caching) == (7, False)


def test_every_setting_is_in_the_docs():
    page = (Path(__file__).parents[3] / "docs/settings.md").read_text()
    for name, field in Settings.model_fields.items():
        assert f"{name.replace('_', '-')}` |" in page
        assert field.description in page


def failure(*arguments, **options):
    result = run("serve", "--port", 0, *arguments, **options)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--max-model-len", 5000], "5000 is beyond the model's 4096"),
        (["--block-size", 10], "--block-size: Input should be a multiple of 16"),
        (["--mm-processor-kwargs", '{"max_pixel": 9}'], "max_pixel"),
        (["--kv-cache-memory-bytes", 100], "a max_model_len of 4096 needs"),
    ],
)
def test_a_bad_setting_is_one_line(qwen, words, cause):
    assert cause in failure(qwen, *words)


def test_a_port_in_use_is_one_line(qwen):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in failure(qwen, "--port", taken.getsockname()[1])


def test_a_missing_model_is_one_line():
    assert "no/such is no folder" in failure("no/such", env=os.environ | {"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_was_cut_short_is_named(qwen, tmp_path, name):
    folder = shutil.copytree(qwen, tmp_path / "model")
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    assert name in failure(folder)
