"""Tracks which replicas are up, and sends the proxy's requests to them."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import cached_property
from typing import Any

import aiohttp
from yarl import URL

from vlm_server.api.cluster.routing import Replica, choose
from vlm_server.api.http.connection import drop_stalled_peers
from vlm_server.api.http.request_log import RELAYED_ID_HEADER
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import EngineError

MAX_ATTEMPTS = 2  # so that a request which kills a replica does not kill them all
HEALTH_INTERVAL_SECONDS = 1
PROBE_SECONDS = 5
LOST = "the replica has stopped; try again"

Locate = Callable[[int], Awaitable[str]]

log = logging.getLogger(__name__)


class ReplicaPool:
    def __init__(self, urls: list[str], locate: Locate, key: str, settings: Settings) -> None:
        """`locate` returns a replica's URL once it serves. `key` is the replicas' API key."""
        self.replicas = [Replica(url) for url in urls]
        self.failure: str | None = None
        self._locate, self._key, self._settings = locate, key, settings
        self._open_responses: set[aiohttp.ClientResponse] = set()

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_up]

    def stop(self, cause: str) -> None:
        self.failure = cause
        for response in list(self._open_responses):
            response.close()

    @contextlib.asynccontextmanager
    async def request_to_replica(
        self, request_id: str, method: str, path: str, body: bytes | bytearray, cache_keys: set[int]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a request to the best replica, or to a second if that fails. Yields the response.

        Leaving the block closes the connection, which aborts the request on the replica.
        """
        tried: list[Replica] = []
        while len(tried) < MAX_ATTEMPTS and (untried := [r for r in self.up if r not in tried]):
            tried.append(replica := choose(untried, cache_keys, self._settings.max_num_seqs))
            replica.remember(cache_keys)
            async with contextlib.AsyncExitStack() as held:
                held.enter_context(_counted(replica))
                url = URL(replica.url + path, encoded=True)
                headers = {RELAYED_ID_HEADER: request_id}
                sending = self._session.request(
                    method, url, data=body or None, headers=headers, allow_redirects=False
                )
                try:
                    response = await held.enter_async_context(sending)
                except aiohttp.ClientError:
                    replica.is_up = False
                    continue
                if response.status == 503 and len(untried) > 1 and len(tried) < MAX_ATTEMPTS:
                    continue
                self._open_responses.add(response)
                held.callback(self._open_responses.discard, response)
                yield response
                return
        raise EngineError(LOST if self.up else "no replica is up; try again")

    async def probe(self, url: str, path: str) -> str | None:
        """Returns the body of a GET if its status is 200, and None otherwise."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(PROBE_SECONDS), self._session.get(url + path) as response:
                return await response.text() if response.status == 200 else None
        return None

    @contextlib.asynccontextmanager
    async def health_checks(self) -> AsyncIterator[None]:
        """Runs a health check loop for each replica for the duration of the block."""
        async with self._session, asyncio.TaskGroup() as group:
            watches = [group.create_task(self._watch(n)) for n in range(len(self.replicas))]
            yield
            for watch in watches:
                watch.cancel()

    async def _watch(self, index: int) -> None:
        was_up = True
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_SECONDS)
            replica = self.replicas[index]
            replica.is_up = await self.probe(replica.url, "/health") is not None
            if replica.is_up != was_up:
                log.warning("Replica %d is %s", index, "up again" if replica.is_up else "down")
            if not (was_up := replica.is_up):
                with contextlib.suppress(EngineError, TimeoutError):
                    url = await asyncio.wait_for(self._locate(index), PROBE_SECONDS)
                    if url != replica.url:
                        self.replicas[index] = Replica(url)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        def open_socket(address: Any) -> socket.socket:
            sock = socket.socket(*address[:3])
            # Time the connection out if the replica's machine disappears without closing it.
            drop_stalled_peers(sock, self._settings.client_timeout)
            return sock

        return aiohttp.ClientSession(
            # Connections are not reused: a replica that closed an idle one would seem dead.
            connector=aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=open_socket),
            headers={"Authorization": f"Bearer {self._key}"},
            timeout=aiohttp.ClientTimeout(sock_connect=PROBE_SECONDS),
        )


@contextlib.contextmanager
def _counted(replica: Replica) -> Iterator[None]:
    replica.open_requests += 1
    try:
        yield
    finally:
        replica.open_requests -= 1
