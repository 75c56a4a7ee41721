"""Other sites' pages, and names that are not the server's."""

import json

import pytest
from fastapi import FastAPI

from live import ask, hosting
from vlm_server.api.http.access import add_access_control
from vlm_server.api.http.errors import handle_errors, with_request_ids
from vlm_server.settings.settings import Settings

BODY = json.dumps({"prompt": "Hi"})
PROXY = {"allowed_hosts": "https://LLM.example/, other.example:8443"}
NETWORK = {"host": "0.0.0.0"}  # only the setting: the test's own socket is on loopback


@pytest.mark.parametrize(
    ("host", "origin", "code"),
    [
        ("127.0.0.1:8000", None, None),
        ("127.0.0.1:8000", "http://127.0.0.1:8000", None),
        ("127.0.0.1:8000", "http://localhost:8000", None),
        ("[::1]:8000", "http://[::1]:8000", None),
        ("[::1]", None, None),
        ("192.0.2.7", "http://192.0.2.7", None),
        ("LocalHost.:9", None, None),
        ("app.localhost", "https://app.localhost", None),
        ("127.0.0.1:8000", "https://other.example", "origin_not_allowed"),
        ("127.0.0.1:8000", "null", "origin_not_allowed"),
        ("127.0.0.1:8000", "", "origin_not_allowed"),
        ("127.0.0.1:8000", "http://127.0.0.1:3000", "origin_not_allowed"),
        ("localhost:8000", "http://localhost", "origin_not_allowed"),
        ("localhost:8000", "http://192.0.2.7:8000", "origin_not_allowed"),
        ("other.example:8000", "http://other.example:8000", "host_not_allowed"),
        ("localhost.other.example", None, "host_not_allowed"),
        ("127.0.0.1.other.example", None, "host_not_allowed"),
        ("notlocalhost", None, "host_not_allowed"),
    ],
)
def test_by_default(server, host, origin, code):
    headers = {"Host": host} | ({} if origin is None else {"Origin": origin})
    status, _, body = ask(server, "POST", "/tokenize", headers, BODY)
    error = json.loads(body).get("error", {})
    assert (status, error.get("code")) == (403 if code else 200, code)
    assert not code or f"--allowed-{code.partition('_')[0]}s" in error["message"]
    assert ask(server, "GET", "/metrics", headers)[0] == status
    assert ask(server, "GET", "/health", headers)[0] == 200
    assert "other.example" not in server.log


@pytest.mark.parametrize(
    ("given", "host", "origin", "status"),
    [
        (PROXY, "llm.example", "https://llm.example", 200),
        (PROXY, "127.0.0.1:8000", "https://llm.example", 200),
        (PROXY, "other.example", "https://other.example:8443", 200),
        (PROXY, "llm.example", "https://llm.example:3000", 403),
        (PROXY, "third.example", None, 403),
        (PROXY | NETWORK, "third.example", None, 403),
        (NETWORK, "gpu-box:8000", "http://gpu-box:8000", 200),
        (NETWORK, "gpu-box:8000", "https://other.example", 403),
        ({"allowed_hosts": "*"}, "any.example", None, 200),
        ({"allowed_hosts": "*"}, "any.example", "https://other.example", 403),
        ({"allowed_origins": "https://a.example"}, "localhost", "https://a.example", 200),
        ({"allowed_origins": "https://a.example"}, "localhost", "https://b.example", 403),
        ({"allowed_origins": "*"}, "localhost", "null", 200),
        ({"allowed_origins": "*"}, "other.example", None, 403),
        ({"api_key": ["first", "second"]}, "any.example", "https://other.example", 200),
        ({"api_key": ["second", "third"]}, "localhost", None, 200),
        ({"api_key": ["first", "third"]}, "localhost", None, 401),
    ],
)
def test_with_settings(given, host, origin, status):
    app = FastAPI()
    add_access_control(app, Settings(**given), refuse := handle_errors(app, lambda _: None))
    app.add_middleware(with_request_ids, refuse)
    headers = {"Host": host, "Authorization": "Bearer second"}
    headers |= {"Origin": origin} if origin else {}
    with hosting(app) as own:
        assert ask(own, "GET", "/openapi.json", headers)[0] == status
