"""The package as users get it: from a wheel and from a git URL, far from the checkout."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from chats import ONE_IMAGE
from live import serving
from vlm_server.kernels.cpu.library import runnable_variants

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


def call(*words):
    subprocess.run([str(word) for word in words], check=True, timeout=900)


def wheel(folder):
    call("git", "clone", "--quiet", ROOT, folder / "clone")
    call(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")  # by way of the sdist
    (path,) = folder.glob("*.whl")
    assert all(name.startswith("vlm_server") for name in zipfile.ZipFile(path).namelist())
    return path


@pytest.mark.parametrize("source", [wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_install_of_the_last_commit_serves(source, tmp_path, qwen, server):
    home = tmp_path / "environment"
    call(sys.executable, "-m", "venv", home)
    call(home / "bin/pip", "install", "--quiet", "--no-deps", source(tmp_path))
    # Borrows the dependencies. A plain path does not bring the editable install with it.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    with serving(qwen, command=home / "bin/vlm-server", cwd=tmp_path) as installed:
        assert installed.text(ONE_IMAGE) == server.text(ONE_IMAGE)
        assert all(variant in installed.log for variant in runnable_variants()[:1])
