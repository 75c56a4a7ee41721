"""Starts Ray or joins it, and has Serve run the replicas."""

import contextlib
import logging
import os
import secrets
import signal
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any
from unittest import mock

from fastapi import FastAPI

from vlm_server.api.cluster import resources
from vlm_server.api.cluster.proxy import create_proxy
from vlm_server.api.cluster.replica_pool import ReplicaPool
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import EngineError, StartError

NO_RAY = "replicas need Ray: pip install 'vlm-server[ray]'"
# Ray reads these variables when it is imported, so this module imports Ray lazily.
RAY_ENV = {
    # With auto-connect, a Serve thread could start a new Ray while this one shuts down.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
}
LOCAL_RAY_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # by default, Ray runs its workers at a low CPU priority
}
NEW_RAY = {
    "address": "local",
    "include_dashboard": False,
    "object_store_memory": 100 << 20,  # small, since requests reach the replicas over HTTP
}
# Ray would set OMP_NUM_THREADS to a replica's logical CPUs, which would hide a user's own value.
OWN_THREAD_COUNT = {"env_vars": {"RAY_NUM_THREADS_ENV_VARS": ""}}
LOGGING = {"log_level": "WARNING", "enable_access_log": False}
# The proxy applies these settings, so replicas keep their defaults.
PROXY_SETTINGS = "allowed_origins", "allowed_hosts", "data_parallel_size", "ray_address"

log = logging.getLogger(__name__)


@contextlib.contextmanager
def cluster_app(settings: Settings) -> Iterator[FastAPI]:
    """Starts the replicas, and yields the proxy's app once all of them have loaded the model."""
    if not find_spec("ray"):
        raise StartError(NO_RAY)
    key = secrets.token_urlsafe()
    with _connected(settings.ray_address), _deployed(settings, key) as handles:
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        async def locate(index: int) -> str:
            try:
                url = await handles[index].address.remote()
            except (RayError, RayServeException) as error:
                raise EngineError(str(error)) from error
            if isinstance(url, StartError):
                log.error("Replica %d cannot start: %s", index, url)
                raise EngineError(str(url))
            return str(url)

        urls = []
        for pending in [handle.address.remote() for handle in handles]:
            try:
                urls.append(url := pending.result())
            except (RayError, RayServeException) as error:
                raise StartError(f"a replica was lost while starting: {error}") from None
            if isinstance(url, StartError):
                raise url
        yield create_proxy(ReplicaPool(urls, locate, key, settings), settings)


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[None]:
    os.environ.update(RAY_ENV)
    if not address:
        os.environ.update(LOCAL_RAY_ENV, RAY_AUTH_TOKEN=secrets.token_hex())
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # Skip Ray's API server, which Serve does not need and Ray has no option to disable. It
        # queries cloud metadata addresses even with the dashboard and usage statistics off.
        with mock.patch("ray._private.node.Node.start_api_server"):
            try:
                ray.init(**({"address": address} if address else NEW_RAY), logging_level="WARNING")
            except Exception as error:  # Ray raises plain Exception
                doing = f"join Ray at {address}" if address else "start Ray"
                raise StartError(f"cannot {doing}: {error}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # restore the handler that ray.init replaced
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _deployed(settings: Settings, key: str) -> Iterator[list[Any]]:
    """Deploys the replicas, and yields their handles.

    Each replica is a separate Serve application, because a handle cannot choose among the replicas
    of one.
    """
    import ray
    from ray import serve

    from vlm_server.api.cluster.replica_actor import NAMESPACE, RETRY_SECONDS, Owner, ReplicaActor

    count = settings.data_parallel_size
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    device = resources.device_for(settings, nodes)
    per_replica = resources.resources_for(settings, device, nodes)
    amounts = " and ".join(f"{n} {name}" for name, n in per_replica.items())
    wanted = f"{count} replicas with {amounts}"
    if (capacity := resources.capacity(per_replica, nodes)) < count:
        if not settings.ray_address:
            raise StartError(
                f"{wanted} each do not fit this machine, which has room for {capacity}"
            )
        log.warning("The cluster has room for %d replicas; waiting for it to grow", capacity)
    log.info("Starting %s each", wanted)

    defaults = {name: Settings.model_fields[name].default for name in PROXY_SETTINGS}
    replica_settings = settings.model_copy(update=defaults | {"device": device})
    cpus, gpus = per_replica.pop("CPU"), per_replica.pop("GPU", 0)
    needs = {"num_cpus": cpus, "num_gpus": gpus, "resources": per_replica}
    deployment = serve.deployment(
        ray_actor_options=needs | ({"runtime_env": OWN_THREAD_COUNT} if device == "cpu" else {}),
        health_check_period_s=1,
        health_check_timeout_s=settings.engine_timeout + 2 * RETRY_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,  # the proxy has already drained the requests
        graceful_shutdown_timeout_s=1,
        logging_config=LOGGING,
    )(ReplicaActor)
    name = f"vlm-server-{secrets.token_hex(4)}"
    apps = [f"{name}-{index}" for index in range(count)]
    with contextlib.ExitStack() as cleanup:
        if settings.ray_address:  # a local Ray needs no cleanup: it ends with this process
            owner: Any = ray.remote(Owner)
            options = {"name": name, "namespace": NAMESPACE, "num_cpus": 0, "max_restarts": -1}
            cleanup.callback(ray.kill, owner.options(**options).remote())
            for app in apps:
                cleanup.callback(serve.delete, app, _blocking=False)
        serve.start(proxy_location="Disabled", logging_config=LOGGING)
        owner_name = name if settings.ray_address else None
        actors = [
            deployment.bind(replica_settings, key, owner_name, n, count) for n in range(count)
        ]
        targets = [
            serve.RunTarget(actor, app, route_prefix=None)
            for actor, app in zip(actors, apps, strict=True)
        ]
        yield serve.run_many(targets, wait_for_applications_running=False)
