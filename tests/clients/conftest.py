"""The servers and their models come from the project's environment, not from the clients'."""

import os
import subprocess
from functools import partial
from pathlib import Path

import pytest

import live

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv/bin"
WRITE_MODELS = """
import checkpoints, pathlib, sys, tools
folder = pathlib.Path(sys.argv[1])
checkpoints.write_qwen(folder / "random")
checkpoints.write_qwen(folder / "scripted", thinking=True, script=tools.SCRIPT)
"""
# No link that a test makes up can then be fetched.
NO_LINKS = "--allowed-media-domains", "none.invalid"
serving = partial(live.serving, command=BIN / "vlm-server")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/support")}
    subprocess.run([BIN / "python", "-Pc", WRITE_MODELS, folder], env=environment, check=True)
    return folder


@pytest.fixture(scope="session")
def server(models):
    flags = "--served-model-name", "tiny", "--max-model-len", 1024, *NO_LINKS
    with serving(models / "random", *flags) as one:
        yield one


@pytest.fixture(scope="session")
def scripted(models):
    """It thinks, says "One moment." and calls zoom and reset."""
    with serving(models / "scripted", "--served-model-name", "tiny", *NO_LINKS) as one:
        yield one


@pytest.fixture(scope="session")
def smolvlm():
    """The default model, with real weights."""
    flags = "--served-model-name", "smol", "--mm-processor-kwargs", '{"do_image_splitting": false}'
    with serving(*flags, *NO_LINKS) as one:
        yield one


@pytest.fixture(scope="session")
def embedder(models):
    with serving(models / "random", "--convert", "embed", "--max-model-len", 512, *NO_LINKS) as one:
        yield one


@pytest.fixture(scope="session")
def brief(models):
    """A server whose short context soon ends every answer."""
    with serving(models / "random", "--max-model-len", 128, *NO_LINKS) as one:
        yield one
