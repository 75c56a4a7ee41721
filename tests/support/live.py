"""Runs real servers on loopback, and sends requests to them."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

COMMAND = Path(sys.executable).with_name("vlm-server")
TIMEOUT_SECONDS = 300

# Every suite imports this file. The user's weight cache could hide a planted fault, or store it.
os.environ["VLM_SERVER_WEIGHT_CACHE_BYTES"] = "0"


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
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=TIMEOUT_SECONDS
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
        (value,) = self._values(name, labels)
        return value

    def total(self, name, **labels):
        return sum(self._values(name, labels))

    def _values(self, name, labels):
        families = text_string_to_metric_families(self.raw("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    @property
    def address(self):
        return "127.0.0.1", int(self.url.rpartition(":")[2])

    @property
    def ranks(self):
        return ranks_of(self.process)

    @property
    def workers(self):
        return _children(self.process, "vlm_server.prompt.workers")

    def begin(self, path="/v1/chat/completions", **fields):
        """Sends a request, and returns its socket without reading the response."""
        body = json.dumps(fields).encode()
        link = socket.create_connection(self.address, TIMEOUT_SECONDS)
        link.sendall(head(path, len(body)) + body)
        return link

    def wait_until_idle(self, seconds=TIMEOUT_SECONDS):
        gauges = ["vlm_server:queued_requests", "vlm_server:queued_bytes"]
        gauges += [
            "vllm:num_requests_running",
            "vllm:num_requests_waiting",
            "vllm:kv_cache_usage_perc",
        ]
        wait_for(lambda: not any(map(self.metric, gauges)), seconds)

    def raw(self, path, body=None):
        """Sends a request, and returns the status and the body."""
        try:
            with urllib.request.urlopen(self.url + path, body, TIMEOUT_SECONDS) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()


def ask(server, method, path, headers=None, body=None):
    """Sends a request on a new connection, and returns the status, the headers and the body."""
    if trust := getattr(server, "trust", None):
        link = http.client.HTTPSConnection(*server.address, timeout=TIMEOUT_SECONDS, context=trust)
    else:
        link = http.client.HTTPConnection(*server.address, timeout=TIMEOUT_SECONDS)
    link.request(method, path, body, {"Connection": "close"} | (headers or {}))
    reply = link.getresponse()
    return reply.status, reply.headers, reply.read()


def head(path, length):
    """Returns a POST request up to its body."""
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def response(link):
    """Reads the next response from a socket, and returns its status, headers and body."""
    reply = http.client.HTTPResponse(link)
    reply.begin()
    return reply.status, reply.headers, reply.read()


@contextlib.contextmanager
def fetching(server, **fields):
    """Sends a request whose image URL never answers. Yields the client's and the URL's sockets."""
    with socket.create_server(("127.0.0.1", 0)) as origin:
        origin.settimeout(30)
        link = {"image_url": f"http://127.0.0.1:{origin.getsockname()[1]}/"}
        messages = [{"role": "user", "content": [link]}]
        with server.begin(messages=messages, **fields) as client, origin.accept()[0] as fetch:
            fetch.settimeout(30)
            assert fetch.recv(9999).startswith(b"GET")
            yield client, fetch


def ranks_of(process):
    return _children(process, "vlm_server.engine.process")


def _children(process, module):
    """Lists children that already run `module`. Suspending one before exec freezes its parent.

    They are sorted by their arguments, of which a rank's first is its number. Process ids wrap.
    """
    found = {}
    for child in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if module in (words := child.cmdline()):
                found[child] = words
    return sorted(found, key=found.get)


def wait_for(condition, seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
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
            return re.search(r"Serving .* on (https?://\S+)\n", server.log)

        try:
            server.url = wait_for(address)[1]
            yield server
        finally:
            if process.poll() is None:
                process.kill()  # its children then exit
            process.wait(30)


@contextlib.contextmanager
def hosting(app):
    """Serves an application on a thread of this process."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield Server(None, None, f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()


def run(*arguments, **options):
    words = [str(word) for word in (COMMAND, *arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
