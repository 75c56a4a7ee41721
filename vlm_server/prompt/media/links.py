"""Fetches HTTP and HTTPS links."""

import asyncio
import errno
import io
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.media.addresses import is_listed, is_public
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.proxies import proxy_for
from vlm_server.types.errors import RequestError

TIMEOUT_SECONDS = 30
MAX_REDIRECTS = 10
MAX_CONNECTIONS = 16
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"User-Agent": f"vlm-server/{version('vlm-server')}"}
UNESCAPED = "%/?:@!$&'()*+,;=[]"


@dataclass
class Download:
    """Fetches one request's links, within one deadline and one limit on bytes."""

    domains: Collection[str]
    max_bytes: int
    budget: RequestBudget
    seconds: float = TIMEOUT_SECONDS
    received: int = 0

    async def fetch_all(self, params_by_url: Mapping[str, str]) -> dict[str, bytes]:
        deadline = asyncio.get_running_loop().time() + self.seconds
        connections = asyncio.Semaphore(MAX_CONNECTIONS)

        async def fetch(url: str, param: str) -> bytes:
            try:
                async with asyncio.timeout_at(deadline), connections:
                    return await self._follow(_parse_keeping_escapes(url))
            except RequestError:
                raise
            except TimeoutError:
                raise RequestError(f"the link took more than {self.seconds} s", param) from None
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise RequestError(_cause(error), param) from None

        tasks = [asyncio.create_task(fetch(*link)) for link in params_by_url.items()]
        try:
            return dict(zip(params_by_url, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()

    async def _follow(self, url: URL) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with self._session(url) as session, await self._get(session, url) as response:
                if response.status in REDIRECTS and "Location" in response.headers:
                    url = _parse_keeping_escapes(urljoin(str(url), response.headers["Location"]))
                elif response.status == 407:
                    raise MediaError("the server's proxy answered with status 407")
                elif response.status != 200:
                    raise MediaError(f"the link's server answered with status {response.status}")
                else:
                    return await self._read(response)
        raise MediaError(f"the link redirects more than {MAX_REDIRECTS} times")

    async def _get(self, session: aiohttp.ClientSession, url: URL) -> aiohttp.ClientResponse:
        # A proxy is used only with --allowed-media-domains. The proxy resolves host names, so the
        # check for private addresses could not see where a link leads.
        proxy = proxy_for(url) if self.domains else None
        try:
            return await session.get(url, allow_redirects=False, proxy=proxy)
        except (aiohttp.ClientProxyConnectionError, aiohttp.ClientConnectorDNSError):
            if proxy is None:
                raise
            raise MediaError("the server's proxy cannot be reached") from None

    def _session(self, url: URL) -> aiohttp.ClientSession:
        if url.scheme not in ("http", "https") or not url.host:
            raise MediaError("the link, or a redirect, is not an http or https URL")
        if self.domains and not any(
            is_listed(h, self.domains) for h in (url.host, url.raw_host or "")
        ):
            raise MediaError("the link leads to a host that --allowed-media-domains does not name")

        def checked_socket(address_info: Any) -> socket.socket:
            """Checks the address of the connection itself, so that DNS rebinding cannot pass."""
            family, kind, protocol, _, address = address_info
            if not self.domains and not is_public(address[0]):
                raise PermissionError(errno.EACCES, "private address")
            return socket.socket(family, kind, protocol)

        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=checked_socket),
            headers=HEADERS,
        )

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        self._check_size(self.received + (response.content_length or 0))
        body = io.BytesIO()  # it grows in place, and `getvalue` makes no copy
        async for block in response.content.iter_any():
            self.received += len(block)
            self._check_size(self.received)
            self.budget.reserve_bytes(len(block))
            body.write(block)
        return body.getvalue()

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise MediaError(f"the request's links hold more than {self.max_bytes:,} bytes")


def _parse_keeping_escapes(link: str) -> URL:
    """Parses a link and keeps its escapes. yarl would normalise them, and break a signed link."""
    url, parts = URL(link), urlsplit(link)
    path, query = (quote(part, UNESCAPED, errors="surrogateescape") for part in parts[2:4])
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )


def _cause(error: Exception) -> str:
    """Describes a failed fetch. aiohttp's messages quote the URL, which may hold a secret."""
    if isinstance(error, MediaError):
        return str(error)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the server's proxy answered with status {error.status}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the link's server has no valid TLS certificate"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the link's host name is not known"
    if isinstance(error, aiohttp.ClientConnectorError) and error.errno == errno.EACCES:
        return "the link leads to a private address; --allowed-media-domains can allow its host"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "the link's server cannot be reached"
    if isinstance(error, ValueError):
        return "the link is not a valid URL"
    return "the link's server closed the connection early, or its answer is not valid HTTP"
