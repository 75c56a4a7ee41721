"""The Ray Serve actor that runs one replica's server in a child process."""

import asyncio
import contextlib
import http.client
import os
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import ray
from ray import serve
from ray.serve._private import replica

from vlm_server.api.cluster import resources
from vlm_server.planning.placement import bind, place
from vlm_server.settings.settings import Settings
from vlm_server.tools.server_process import ServerProcess
from vlm_server.types.errors import StartError

NAMESPACE = "vlm-server"
RETRY_SECONDS = 10  # how long a replica that failed to load stays, so the proxy can read why


class ReplicaActor:
    def __init__(
        self, settings: Settings, key: str, owner: str | None, index: int, count: int
    ) -> None:
        """Starts the server without waiting, so that `address` can report a failure to load.

        `owner` is the name of the proxy's Owner actor, or None on a local Ray. This is replica
        `index` of `count`.
        """
        self._owner, self._timeout = owner, settings.engine_timeout
        self._app = serve.get_replica_context().app_name
        if not owner:
            _keep_serve_on_loopback()
        if settings.device == "cpu":
            threads = _threads_on_cluster() if owner else _bind_to_local_share(index, count)
            os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # the server's ranks divide them
        host = ray.util.get_node_ip_address()
        self._server = ServerProcess(settings, host=host, key=key)
        self._started = ThreadPoolExecutor(1).submit(self._url_or_error)

    async def address(self) -> str | StartError:
        return await asyncio.shield(asyncio.wrap_future(self._started))

    async def check_health(self) -> None:
        await asyncio.to_thread(self._leave_if_orphaned)
        if self._started.done() and not await asyncio.to_thread(self._is_serving):
            self._server.kill()
            # Exit at once. If this raised, Serve would wait for three failures and log each one.
            os._exit(1)

    def __del__(self) -> None:
        self._server.kill()

    def _url_or_error(self) -> str | StartError:
        try:
            return self._server.wait_until_serving()
        except StartError as error:
            return error

    def _is_serving(self) -> bool:
        if isinstance(url := self._started.result(), StartError):
            time.sleep(RETRY_SECONDS)
            return False
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=self._timeout)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.request("GET", "/health")
            # Any status counts as alive: a server that answers 503 logs why and exits by itself.
            connection.getresponse()
            return True
        return False

    def _leave_if_orphaned(self) -> None:
        """Deletes this replica if the proxy is gone.

        Serve's applications outlive their driver, and would otherwise hold their devices for ever.
        """
        try:
            if self._owner:
                ray.get_actor(self._owner, NAMESPACE)
        except ValueError:
            serve.delete(self._app, _blocking=False)


def _bind_to_local_share(index: int, count: int) -> int:
    """Binds this process, and so its server, to its NUMA nodes. Returns its number of threads."""
    bind(placement := place(count)[index])
    return placement.threads


def _threads_on_cluster() -> int:
    """Returns this replica's threads. It is not bound, since Ray does not say which CPUs it has."""
    context = ray.get_runtime_context()
    (machine,) = (node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    assigned = context.get_assigned_resources()
    return resources.threads_for(assigned, machine["Resources"], place(1)[0].threads)


def _keep_serve_on_loopback() -> None:
    """Moves Serve's gRPC port from every interface to loopback. Serve has no setting for it."""
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


class Owner:
    """An empty actor that Ray ends when the proxy exits. Replicas watch it to detect that."""
