"""The address rule as a pure function, and fetching from a mock on loopback."""

import asyncio
import base64
import contextlib
import gzip
import os
import socket
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version

import pytest

from chats import picture, saved, user
from rig import Prompts
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.media.addresses import is_listed, is_public
from vlm_server.prompt.media.links import Download
from vlm_server.types.errors import RequestError

PNG = saved(picture(64, 64))
LARGE = bytes(16 << 20)
NOT_PUBLIC = """127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1
    224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 ::ffff:10.0.0.1
    ::127.0.0.1 64:ff9b::a00:1 2002:7f00:1::"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address", ["93.184.215.14", "172.32.0.1", "2606:2800::1", "::ffff:9.9.9.9"]
)
def test_public_addresses(address):
    assert is_public(address)


def test_a_host_must_be_listed_exactly():
    assert is_listed("Pictures.Example.", ["pictures.example"])
    assert is_listed("::1", ["[::1]"])
    assert not any(
        is_listed(host, ["a.example"]) for host in ("b.a.example", "a.example.b", "aa.example")
    )


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.agents.append(self.headers["User-Agent"])
        self.server.paths.append(self.path)
        self.server.logins.append(
            (self.headers["Proxy-Authorization"], self.headers["Authorization"])
        )
        name, _, rest = self.path[1:].partition("/")
        if name == "together":
            self.server.barrier.wait(20)
        status, headers, body = {
            "missing": (404, {}, b""),
            "hop": (302, {"Location": "/" + rest}, b""),
            "loop": (307, {"Location": "/loop"}, b""),
            "away": (301, {"Location": f"http://localhost:{self.server.server_port}/a"}, b""),
            "to-file": (302, {"Location": "file:///picture.png"}, b""),
            "zipped": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(10**6))),
            "large": (200, {}, LARGE),
            "short": (200, {"Content-Length": "5000"}, b"abc"),
        }.get(name, (200, {"Content-Type": "text/html"}, PNG))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)
            while name == "drip" and not self.server.closing.wait(0.02):
                self.wfile.write(b".")

    def do_CONNECT(self):
        self.server.paths.append(self.path)
        self.server.logins.append((self.headers["Proxy-Authorization"], None))
        self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.agents, server.barrier, server.closing = [], threading.Barrier(3), threading.Event()
        server.paths, server.logins = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_links_are_fetched_side_by_side_through_redirects(qwen, mock):
    prompts = Prompts(qwen, allowed_media_domains=["127.0.0.1"])
    paths = ["/together/a", "/together/b c", "/hop/hop/together", "/together/a"]
    prompt = prompts.build([user(*(link(mock.url + path) for path in paths))])
    assert prompt.spans == prompts.build([user(*[PNG] * 4)]).spans
    assert mock.agents == [f"vlm-server/{version('vlm-server')}"] * 5


def test_a_signed_link_is_sent_as_written(mock):
    signed = "/a%2Fb%7E%3D?key=x%2Fy%3A%2C+z&name="
    download = Download(["127.0.0.1"], 100_000, RequestBudget.unlimited())
    asyncio.run(download.fetch_all({f"{mock.url}/hop{signed}é 1#top": "there"}))
    assert mock.paths == [f"{start}{signed}%C3%A9%201" for start in ("/hop", "")]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_before_any_connection(qwen, mock, host):
    with pytest.raises(RequestError, match=r"content\[0\]: .*private address"):
        Prompts(qwen).tokenize([user(link(f"http://{host}:{mock.server_port}/a"))])
    assert not mock.agents


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing", "status 404"),
        ("loop", "redirects more than 10"),
        ("away", "does not name"),
        ("to-file", "not an http or https URL"),
        ("zipped", "more than 100,000 bytes"),
        ("short", "closed the connection early"),
        ("drip", "took more than 2 s"),
    ],
)
def test_a_bad_link_is_named_without_its_url(mock, path, cause):
    download = Download(["127.0.0.1"], 100_000, RequestBudget.unlimited(), seconds=2)
    with pytest.raises(RequestError, match=f"^there: .*{cause}") as refusal:
        asyncio.run(download.fetch_all({f"{mock.url}/{path}/secret": "there"}))
    assert "secret" not in str(refusal.value)


def fetched(url, domains=("127.0.0.1",)):
    return asyncio.run(
        Download(domains, 100_000, RequestBudget.unlimited()).fetch_all({url: "there"})
    )[url]


def test_a_links_bytes_are_held_once(mock):
    async def is_whole():  # asyncio.run would make a repr of the bytes
        download = Download(["127.0.0.1"], len(LARGE), RequestBudget.unlimited())
        return await download.fetch_all({url: "there"}) == {url: LARGE}

    url = f"{mock.url}/large"
    tracemalloc.start()
    try:
        assert asyncio.run(is_whole())
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(LARGE)
    finally:
        tracemalloc.stop()


# The mock is the proxy too. A proxy is asked for a whole URL, and a link's own server for a path.


@pytest.mark.parametrize(("name", "scheme"), [("http_proxy", "http://"), ("HTTP_PROXY", "")])
def test_an_allowed_host_is_reached_through_the_proxy(mock, monkeypatch, tmp_path, name, scheme):
    (netrc := tmp_path / "netrc").write_text("default login other password private")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv(name, f"{scheme}me:p%40ss@127.0.0.1:{mock.server_port}")
    assert fetched(url := f"{mock.url}/a%2Fb?key=%7E") == PNG
    assert mock.paths == [url]
    assert mock.logins == [("Basic " + base64.b64encode(b"me:p@ss").decode(), None)]


def test_an_https_link_asks_the_proxy_for_a_tunnel(mock, monkeypatch):
    address = f"127.0.0.1:{mock.server_port}"
    monkeypatch.setenv("https_proxy", f"http://me:secret@{address}")
    with pytest.raises(RequestError, match=r"^there: the server's proxy answered with status 403$"):
        fetched(f"https://{address}/a")
    assert mock.paths == [address]
    assert mock.logins[0][0] == "Basic " + base64.b64encode(b"me:secret").decode()


@pytest.mark.parametrize("exempt", ["*", "a.example, 127.0.0.1", "::1,127.0.0.0/8", "10.0.0.0/8"])
def test_no_proxy_is_obeyed(mock, monkeypatch, exempt):
    monkeypatch.setenv("http_proxy", mock.url)
    monkeypatch.setenv("NO_PROXY", exempt)
    fetched(f"{mock.url}/a")
    assert mock.paths == [f"{mock.url}/a" if exempt == "10.0.0.0/8" else "/a"]


def test_a_proxy_does_not_open_private_addresses(mock, monkeypatch):
    monkeypatch.setenv("http_proxy", mock.url)
    with pytest.raises(RequestError, match="private address"):
        fetched(f"{mock.url}/a", domains=[])
    assert not mock.paths


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [("http", "proxy cannot be reached"), ("socks5", "http_proxy is not an http")],
)
def test_a_proxy_that_does_not_work_is_named_without_its_password(mock, monkeypatch, scheme, cause):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "http_proxy", f"{scheme}://me:secret@127.0.0.1:{closed_port.getsockname()[1]}"
        )
        with pytest.raises(RequestError, match=cause) as refusal:
            fetched(f"{mock.url}/a")
    assert "secret" not in str(refusal.value)


def test_files_come_only_from_the_allowed_folder(qwen, tmp_path):
    (folder := tmp_path / "open").mkdir()
    for path in folder / "a b#é.png", tmp_path / "closed.png":
        path.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "closed.png")
    prompts, good = Prompts(qwen, allowed_local_media_path=folder), (folder / "a b#é.png").as_uri()
    for url in good, f"file://{folder}/a b#é.png":
        assert prompts.build([user(link(url))]).spans == prompts.build([user(PNG)]).spans
    for name in "../closed.png", "link.png", "../absent.png":
        with pytest.raises(RequestError, match="outside --allowed-local-media-path"):
            prompts.tokenize([user(link(f"file://{folder}/{name}"))])
    with pytest.raises(RequestError, match="need the server's --allowed-local-media-path"):
        Prompts(qwen).tokenize([user(link(good))])
