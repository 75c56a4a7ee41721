"""The package as users get it: from a wheel and from a git URL, far from the checkout."""

import json
import re
import shlex
import subprocess
import sys
import sysconfig
import zipfile
from functools import cache
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from chats import ONE_IMAGE
from live import serving
from vlm_server.kernels.cpu.library import runnable_variants

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
USUAL_URL = "http://127.0.0.1:8000"


def call(*words):
    subprocess.run([str(word) for word in words], check=True, timeout=900)


def wheel(folder):
    call("git", "clone", "--quiet", ROOT, folder / "clone")
    call(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")  # by way of the sdist
    (path,) = folder.glob("*.whl")
    assert all(name.startswith("vlm_server") for name in zipfile.ZipFile(path).namelist())
    return path


def git(_):
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    @cache
    def programs(source):
        folder = tmp_path_factory.mktemp("install")
        home = folder / "environment"
        call(sys.executable, "-m", "venv", home)
        call(home / "bin/pip", "install", "--quiet", "--no-deps", source(folder))
        # Borrows the dependencies. A plain path does not bring the editable install with it.
        (packages,) = home.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        return home / "bin"

    return programs


@pytest.mark.parametrize("source", [wheel, git])
def test_an_install_of_the_last_commit_serves(install, source, tmp_path, qwen, server):
    with serving(qwen, command=install(source) / "vlm-server", cwd=tmp_path) as installed:
        assert installed.text(ONE_IMAGE) == server.text(ONE_IMAGE)
        assert all(variant in installed.log for variant in runnable_variants()[:1])
        assert installed.raw("/playground/page.js")[0] == 200


def test_the_readmes_snippets(install, tmp_path, monkeypatch):
    """All but the one that runs the tests. The picture is a sign, and the port is a free one."""
    programs = install(wheel)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("VLM_SERVER_MM_PROCESSOR_KWARGS", '{"do_image_splitting": false}')
    monkeypatch.setenv("VLM_SERVER_OVERRIDE_GENERATION_CONFIG", '{"temperature": 0}')
    sign = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(sign).text((256, 256), "CAT", "black", anchor="mm", font_size=200)
    Path("photos").mkdir()
    sign.save("cat.jpg")
    sign.save("photos/cat.jpg")

    def output(program, *words):
        return subprocess.check_output([programs / program, *words], text=True, timeout=300).lower()

    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    make, commands, sdk, openai = blocks
    assert [shlex.split(line, comments=True) for line in make.splitlines()] == [
        ["make", "serve"],
        ["make", "test"],
    ]
    chat, batch, serve = map(shlex.split, commands.splitlines())
    assert "cat" in output(*chat)
    output(*batch)
    (record,) = map(json.loads, Path("photos.results.jsonl").read_text().splitlines())
    assert record["response"]["body"]["choices"][0]["message"]["content"]
    assert serve == ["vlm-server", "serve"]
    with serving(command=programs / "vlm-server") as server:
        for program in sdk.replace("Client()", f"Client('{USUAL_URL}')"), openai:
            assert "cat" in output("python", "-c", program.replace(USUAL_URL, server.url))
