"""Runs a benchmark, from starting the server to building the report."""

import asyncio
import logging
import platform
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlm_server.planning.deployment import Deployment
from vlm_server.settings.settings import Settings
from vlm_server.tools.bench.ceilings import ceilings_of
from vlm_server.tools.bench.client import Client, Json, open_session
from vlm_server.tools.bench.content import PromptGenerator
from vlm_server.tools.bench.cost_model import CostModel
from vlm_server.tools.bench.roofline import Roofline
from vlm_server.tools.bench.summary import summarise
from vlm_server.tools.bench.traffic import Trial, run_load, warm_up
from vlm_server.tools.bench.workloads import Load, Workload
from vlm_server.tools.server_process import ADDRESS_AND_TLS, ONE_ENGINE, ServerProcess

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


class Job(NamedTuple):
    name: str
    workload: Workload
    loads: list[Load]
    seed: int


def bench_url(job: Job, url: str, api_key: str | None, model: str | None) -> Json:
    model, trials = asyncio.run(_trials(job, url, api_key, model))
    return _report(job, model, trials, None) | {"url": url}


def bench_model(job: Job, settings: Settings) -> Json:
    deployment = Deployment.resolve(settings.model_copy(update=ONE_ENGINE))
    cost_model = CostModel.of(deployment, job.workload.image_size)
    given = settings.model_dump(mode="json", exclude_unset=True, exclude=ADDRESS_AND_TLS)
    before = ceilings_of(deployment)  # measured first, since the server fills the GPU's memory
    log.info("Starting a server for %s", settings.model)
    trials = _trials_on_private_server(job, settings)
    after = ceilings_of(deployment)
    means = np.mean([before, after], axis=0).tolist() if before and after else None
    report = _report(job, settings.model, trials, Roofline(cost_model, *means) if means else None)
    return report | {"server_settings": given, "device": deployment.target.device}


def _trials_on_private_server(job: Job, settings: Settings) -> list[Trial]:
    """Runs the job, and then prints the warnings and errors that the server logged during it."""
    with (
        tempfile.NamedTemporaryFile("r", errors="replace") as server_log,
        ServerProcess(settings, log_file=Path(server_log.name)) as server,
    ):
        url = server.wait_until_serving()
        server_log.read()  # skip the startup warnings, which this process has already logged
        _, trials = asyncio.run(_trials(job, f"{url}/v1", server.key, None))
        sys.stderr.writelines(line for line in server_log if " INFO " not in line)
    return trials


async def _trials(
    job: Job, url: str, api_key: str | None, model: str | None
) -> tuple[str, list[Trial]]:
    generator = PromptGenerator(np.random.default_rng(job.seed))
    async with open_session(api_key) as session:
        client = Client(session, url)
        client.model = model or await client.first_model()
        await warm_up(client, generator, job.workload)
        return client.model, [
            await run_load(client, generator, job.workload, one) for one in job.loads
        ]


def _report(job: Job, model: str, trials: list[Trial], roofline: Roofline | None) -> Json:
    sizes = ("image_size", "input_len", "output_len", "turns")
    return {
        "version": FORMAT_VERSION,
        "vlm_server_version": version("vlm-server"),
        "processor": _processor(),
        "model": model,
        "url": None,
        "server_settings": None,
        "device": None,
        "settings": {"workload": job.name, "seed": job.seed}
        | {name: getattr(job.workload, name) for name in sizes},
        "ceilings": roofline
        and {
            "bytes_per_second": roofline.bytes_per_second,
            "operations_per_second": roofline.operations_per_second,
        },
        "costs": roofline
        and {
            "image_operations": roofline.cost_model.image_operations,
            "weight_bytes": roofline.cost_model.weight_bytes,
            "kv_bytes_per_token": roofline.cost_model.kv_bytes_per_token,
            "state_bytes": roofline.cost_model.state_bytes,
        },
        "results": [summarise(trial, roofline) for trial in trials],
    }


def _processor() -> str:
    facts = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    named = re.search(r"^model name\s*: (.+)", facts, re.MULTILINE)
    return named[1] if named else platform.machine()
