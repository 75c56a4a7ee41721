"""The cpu image, built and run by buildah, which needs neither an engine nor a registry."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from chats import picture, user
from live import running, wait_for
from vlm_server import Client
from vlm_server.kernels.cpu.library import runnable_variants

HAS_TOOLS = shutil.which("buildah") and shutil.which("debootstrap") and os.geteuid() == 0
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not HAS_TOOLS, reason="needs buildah, debootstrap and root"),
]
ROOT = Path(__file__).parents[2]


def call(*words):
    words = [str(word) for word in words]
    return subprocess.check_output(words, text=True, timeout=1800).strip()


def pips_variables():
    """Yields buildah's flags that pass on this machine's pip variables, and mount their files."""
    for name in "PIP_CERT", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_INDEX_URL":
        value = os.environ.get(name, "")
        if value.startswith("/"):
            yield from (f"--volume={value}:/mnt/{name}:ro", f"--build-arg={name}=/mnt/{name}")
        elif value:
            yield f"--build-arg={name}={value}"


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """The command's first words, for a store of its own that holds the image `cpu`."""
    folder = tmp_path_factory.mktemp("image")
    words = "buildah", "--storage-driver=vfs", f"--root={folder}/store", f"--runroot={folder}/run"
    try:
        call("debootstrap", "--variant=minbase", "bookworm", folder / "debian")
        base = call(*words, "from", "scratch")
        call(*words, "add", base, folder / "debian", "/")
        call(*words, "commit", "--rm", base, "base")
        options = "--isolation=chroot", "--format=docker", "--build-arg=BASE=localhost/base"
        call(*words, "build", *options, *pips_variables(), "--target=cpu", "--tag=cpu", ROOT)
        yield words
    finally:
        shutil.rmtree(folder)  # gigabytes


def test_the_cpu_image_serves_as_docker_would_run_it(buildah, qwen, server, tmp_path):
    config = json.loads(call(*buildah, "inspect", "--type=image", "cpu"))["Docker"]["config"]
    assert ([*config["Volumes"]], [*config["ExposedPorts"]]) == (["/cache"], ["8000/tcp"])
    model = shutil.copytree(qwen, tmp_path / "model")
    call("chmod", "-R", "a+rX", model)
    container = call(*buildah, "from", "cpu")
    inside = *buildah, "run", "--isolation=chroot", f"--volume={model}:/model:ro", container, "--"
    call(*inside, "sh", "-c", 'touch "$XDG_CACHE_HOME/a" && test "$XDG_CACHE_HOME" = /cache')
    call(*inside, "sh", "-c", "ls /usr/share/fonts/*/noto/NotoSansCJK-Regular.ttc")
    stranger = *buildah, "run", "--isolation=chroot", "--user=4321", container, "--"
    call(*stranger, "python", "-c", "import getpass, os; getpass.getuser(); os.mkdir('/cache/b')")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = "/model", "--port", str(port), "--api-key", (key := os.urandom(16).hex())

    with (log := tmp_path / "log").open("w") as file:
        outer = psutil.Popen([*inside, *config["Entrypoint"], *flags], stderr=file)
    processes = []
    try:
        wait_for(lambda: "Serving" in log.read_text() or outer.poll() is not None)
        assert outer.poll() is None, log.read_text()
        processes = outer.children(recursive=True)
        (first,) = (each for each in processes if each.name() == "tini")
        (front_end,) = first.children()
        assert front_end.uids().effective == 10001
        listening = [one.laddr for one in front_end.net_connections() if one.status == "LISTEN"]
        assert listening == [("0.0.0.0", port)]
        assert all(variant in log.read_text() for variant in runnable_variants()[:1])

        photo, client = picture(301, 173), Client(f"127.0.0.1:{port}", api_key=key)
        answer = client.ask("What?", photo, temperature=0, max_tokens=8)
        assert answer == server.text([user(photo, "What?")])
        assert "<textarea" in client.openai.get(f"http://127.0.0.1:{port}/", cast_to=str)

        # A chroot has no process 1 of its own.
        check = [*inside, *config["Healthcheck"]["Test"][1:], str(first.pid)]
        assert subprocess.run(check).returncode == 0
        front_end.suspend()
        assert subprocess.run(check).returncode == 1
        front_end.resume()

        first.terminate()
        assert outer.wait(60) == 0
        wait_for(lambda: not any(map(running, processes)), 30)
    finally:
        for process in filter(running, [*processes, outer]):
            process.kill()
