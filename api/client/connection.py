"""A server's address, key and model name, and the retries while it starts."""

import json
import logging
import os
import ssl
import time
from typing import Any
from urllib.parse import urlsplit

import openai

DEFAULT_URL = "http://127.0.0.1:8000"
CHAT = "/v1/chat/completions"
DEFAULT_WAIT = 300.0
CONNECT_SECONDS = 5.0
POLL_SECONDS = 0.25
POLL: dict[str, Any] = {"max_retries": 0, "timeout": openai.Timeout(30, connect=CONNECT_SECONDS)}
STARTING_STATUSES = (502, 503, 504)  # a proxy answers 502 or 504 while the server starts

log = logging.getLogger(__name__)


class Connection:
    def __init__(
        self, url: str, api_key: str | None, model: str | None = None, timeout: float | None = None
    ) -> None:
        self._given_model = model
        self.model: str | None = None  # stays None until the server has listed its models
        address = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
            raise ValueError(f"the server's address must be a URL such as {DEFAULT_URL}")
        if address.username or address.query:  # a secret in the address would appear in errors
            raise ValueError("the server's address cannot hold a password or query; use an API key")
        path = address.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self.root = f"{address.scheme}://{address.netloc}{path}"
        # Loopback addresses bypass HTTP_PROXY, because a proxy cannot reach them.
        is_loopback = address.hostname in ("localhost", "127.0.0.1", "0.0.0.0", "::1")
        self.direct_routes = {f"all://{address.netloc}": None} if is_loopback else {}
        # The key is never None, because openai would then send OPENAI_API_KEY to this server.
        key = (api_key or os.environ.get("VLM_SERVER_API_KEY", "")).strip() or "none"
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key has a character that cannot go in a header")
        self.openai_options: dict[str, Any] = {
            "base_url": f"{self.root}/v1",
            "api_key": key,
            "timeout": openai.Timeout(timeout, connect=CONNECT_SECONDS),
        }

    def read_models(self, listing: str) -> None:
        try:
            first = str(json.loads(listing)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise _no_api(self.root) from None
        self.model = self._given_model or first


class StartupWait:
    """Decides whether to poll again for a server that may still be starting."""

    def __init__(self, root: str, seconds: float) -> None:
        self._root, self._seconds = root, seconds
        self._began = time.monotonic()
        self._has_warned = False

    def delay_after(self, error: openai.APIError) -> float:
        """Returns the seconds until the next attempt, or raises if the error is final."""
        if isinstance(error, openai.NotFoundError):
            raise _no_api(self._root) from error
        if isinstance(error, openai.APIStatusError) and error.status_code not in STARTING_STATUSES:
            raise error
        cause = str(error.__cause__ or "") or error.message
        if _is_tls_error(error):
            raise ConnectionError(f"TLS with {self._root} failed: {cause}") from error
        if time.monotonic() - self._began >= self._seconds:
            message = f"no server answered at {self._root} within {self._seconds:g} s: {cause}"
            raise ConnectionError(message) from error
        if not self._has_warned:
            log.warning("Waiting up to %g s for a server at %s", self._seconds, self._root)
            self._has_warned = True
        return POLL_SECONDS


def _no_api(root: str) -> ConnectionError:
    return ConnectionError(f"{root}/v1/models lists no model; is it the right address?")


def _is_tls_error(error: BaseException | None) -> bool:
    """Tells whether TLS itself failed.

    A closed connection does not count: Docker's port proxy closes connections while a server
    starts.
    """
    if error is None or isinstance(error, ssl.SSLEOFError | ssl.SSLWantReadError):
        return False
    return isinstance(error, ssl.SSLError) or _is_tls_error(error.__cause__ or error.__context__)
