import socket
import subprocess
import sys
from pathlib import Path

import pytest

import live
from vlm_server import Client

pytestmark = pytest.mark.slow
CHECK = sys.executable, Path(__file__).parents[2] / "deploy/health.py"


def test_it_finds_the_port_and_scheme_in_the_servers_own_flags(qwen, tmp_path, monkeypatch):
    pem = tmp_path / "both.pem"
    words = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split(), "-out", pem, "-keyout", pem], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (config := tmp_path / "config.yaml").write_text(f"port: {port}")
    flags = "--config", config, "--ssl-certfile", pem, "--api-key", "key"
    process = subprocess.Popen([live.COMMAND, "serve", qwen, *flags])
    try:
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        Client(f"https://127.0.0.1:{port}", api_key="key").model_name()
        assert subprocess.run([*CHECK, str(process.pid)]).returncode == 0
    finally:
        process.kill()
        process.wait()


def test_it_fails_while_nothing_listens_on_the_port():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        port = str(not_listening.getsockname()[1])
        words = [sys.executable, "-c", "import sys; sys.stdin.read()", "serve", "--port", port]
        with subprocess.Popen(words, stdin=subprocess.PIPE) as process:
            result = subprocess.run([*CHECK, str(process.pid)], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"127.0.0.1:{port}: ")
