"""A real server on loopback."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = Path(sys.executable).with_name("vlm-server")
PATIENCE = 300


@dataclass
class Server:
    process: psutil.Popen
    log_file: Path
    url: str = ""

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def client(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE
        )

    def chat(self, messages, **options):
        options = {"model": "", "temperature": 0, "max_tokens": 8} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def text(self, messages, **options):
        return self.chat(messages, **options).choices[0].message.content

    def post(self, path, **fields):
        status, reply = self.raw(path, json.dumps(fields).encode())
        assert status == 200, reply
        return json.loads(reply)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.raw("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        (value,) = (
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )
        return value

    def raw(self, path, body=None):
        """The status and the body."""
        try:
            with urllib.request.urlopen(self.url + path, body, PATIENCE) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def serving(*arguments, command=COMMAND, **options):
    with tempfile.NamedTemporaryFile() as log:
        words = [str(word) for word in (command, "serve", *arguments, "--port", 0)]
        process = psutil.Popen(words, stdout=log, stderr=log, **options)
        server = Server(process, Path(log.name))

        def address():
            assert process.poll() is None, server.log
            return re.search(r"Serving .* on (http://\S+)\n", server.log)

        try:
            server.url = wait_for(address)[1]
            yield server
        finally:
            if process.poll() is None:
                process.terminate()
            process.wait(30)


def run(*arguments, **options):
    words = [str(word) for word in (COMMAND, *arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, **options)


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
