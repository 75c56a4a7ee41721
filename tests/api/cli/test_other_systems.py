"""macOS and Windows, as imitated by a process that lacks their missing modules and functions."""

import json
import subprocess
import sys

import pytest

import other_system
from chats import picture, saved
from files import pdf
from live import TIMEOUT_SECONDS
from vlm_server.api.cli.main import COMMANDS

DOCKER = "use the `cpu` Docker image (docs/docker.md)"


def outcomes_on(platform, lines, folder):
    """Returns each line's refusal, or None, and its output."""
    words = json.dumps([line.split() for line in lines])
    command = [sys.executable, other_system.__file__, platform, words]
    output = subprocess.check_output(command, cwd=folder, timeout=TIMEOUT_SECONDS)
    return dict(zip(lines, json.loads(output), strict=True))


@pytest.mark.parametrize("platform", ["darwin", pytest.param("win32", marks=pytest.mark.slow)])
def test_clients_work_and_all_else_says_what_to_do(platform, server, tmp_path):
    (tmp_path / "a.png").write_bytes(saved(picture(64, 64)))
    (tmp_path / "a.pdf").write_bytes(pdf("One", "Two"))
    url = f"--url {server.url} --max-tokens 2"
    working = [
        "--help",
        *(f"{command} --help" for command in COMMANDS),
        f"chat a.png a.pdf What? {url}",
        f"batch a.png --prompt What? {url}",
        f"bench --url {server.url} --image-size 64x64 --output-len 2 --num-prompts 1",
        f"Client {server.url}",
    ]
    engines = "serve", "compile", "verify", "profile", "bench", "chat", "batch a.png", "LLM a/b"
    refused = dict.fromkeys(engines, "running a model needs Linux")
    refused[f"chat a.pdf What? --pages 1 {url}"] = "splitting a document into pages needs Linux"
    if platform == "win32":
        for line in [*working, *refused, "plan"]:
            if (command := line.split()[0]) in ("batch", "plan"):
                refused[line] = f"{command} needs Linux or macOS"
    for line, (refusal, output) in outcomes_on(platform, [*working, *refused], tmp_path).items():
        if line in refused:
            assert refusal.removeprefix("vlm-server: ") == f"{refused[line]}: {DOCKER}"
        else:
            assert refusal is None, line
            assert output or line.startswith("batch"), line
    if platform == "darwin":
        (results,) = tmp_path.glob("*.results.jsonl")
        assert json.loads(results.read_text())["response"]["status_code"] == 200


@pytest.mark.slow
def test_plan_works_on_macos(qwen, tmp_path):
    ((refusal, output),) = outcomes_on("darwin", [f"plan {qwen} --json"], tmp_path).values()
    assert refusal is None
    assert json.loads(output)["world_size"] == 1
