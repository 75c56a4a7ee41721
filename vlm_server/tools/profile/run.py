"""Runs a profile: starts a server from the spec, sends the load, and writes the records."""

import asyncio
import json
import logging
import math
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from vlm_server.planning.deployment import Deployment
from vlm_server.settings.settings import Settings
from vlm_server.settings.target import NO_OPENMP_BINDING
from vlm_server.tools.bench.ceilings import ceilings_of
from vlm_server.tools.bench.client import Client, Json, open_session
from vlm_server.tools.bench.content import PromptGenerator
from vlm_server.tools.bench.summary import summarise
from vlm_server.tools.bench.traffic import run_load, warm_up
from vlm_server.tools.bench.workloads import Load, Workload
from vlm_server.tools.profile.analysis import analyse
from vlm_server.tools.profile.balance import analyse_balance
from vlm_server.tools.profile.report import as_html
from vlm_server.tools.profile.spec import SCHEMA_VERSION, RunSpec
from vlm_server.tools.server_process import ServerProcess, without_replicas
from vlm_server.types.errors import StartError

FILES = {
    "run_spec": "run_spec.json",
    "trace": "trace.json",
    "bench_result_json": "bench.json",
    "log": "server.log",
    "teardown": "teardown.json",
    "analysis": "analysis.json",
    "report": "report.html",
    "neuron_profile": "neuron",
}
PROMPT_LENGTH_MARGIN = 1.1  # a prompt may come out somewhat longer than was asked for
# A trial that lasts this long is not retried with longer answers, because every request has had
# time to arrive.
LATEST_ARRIVAL_SECONDS = 10

log = logging.getLogger(__name__)


def profile(spec: RunSpec, folder: Path, hf_token: str | None = None) -> Json:
    """Returns the analysis. The manifest is written even if the run fails or is interrupted.

    `hf_token` comes beside the spec, since the spec is written to a file.
    """
    paths = {key: folder / name for key, name in FILES.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if taken := [path for path in (*paths.values(), folder / "manifest.json") if path.exists()]:
            raise StartError(f"{taken[0]} is there already; give another --output-dir")
        _write(paths["run_spec"], spec.model_dump(mode="json"))
    except OSError as error:
        raise StartError(f"cannot write to {folder}: {error.strerror}") from None
    failure: str | None = "interrupted"
    try:
        analysis, failure = _run(spec, paths, hf_token), None
        return analysis
    except Exception as error:
        failure = str(error)
        raise
    finally:
        head = {"schema_version": SCHEMA_VERSION, "vlm_server_version": version("vlm-server")}
        head |= {"run_name": spec.run_name, "phase": spec.phase, "failure": failure}
        found = {key: path.name if path.exists() else None for key, path in paths.items()}
        _write(folder / "manifest.json", head | found)


def _run(spec: RunSpec, paths: dict[str, Path], hf_token: str | None) -> Json:
    variables = spec.environment()
    os.environ.clear()
    os.environ.update(variables | NO_OPENMP_BINDING)
    sizes, folder = spec.workload, paths["trace"].parent
    steps = {"max_iterations": sizes.osl if spec.phase == "decode" else 0}
    capture: Json = {"torch_profiler_dir": str(folder), "phase": spec.phase, **steps}
    capture |= {"batch_size": sizes.steady_state_bs, "balance_threads": spec.balance_threads}
    given = spec.serve_config | {"profiler_config": capture}
    settings = without_replicas(Settings.read(given | {"hf_token": hf_token}))
    deployment = Deployment.resolve(settings, weights=False)
    workloads = _workloads(spec, deployment)

    kernels = _cpu_kernels(spec, deployment) if spec.balance_threads else None
    ceilings = None if spec.balance_threads else ceilings_of(deployment)
    log.info("Starting a server; its log is %s", paths["log"])
    server = ServerProcess(settings, log_file=paths["log"])
    try:
        url = server.wait_until_serving()
        result, trace = asyncio.run(_capture(url, server.key, spec, workloads))
    finally:
        _write(paths["teardown"], server.stop())
    _write(paths["bench_result_json"], result)
    Path(trace).rename(paths["trace"])
    if result["failed"]:
        raise StartError(f"a request failed: {next(iter(result['failures']))}")
    events = json.loads(paths["trace"].read_bytes())["traceEvents"]
    if not any(event.get("cat") == "op" for event in events):
        batch = f" of {sizes.conc} requests, which the KV cache may not hold" * (
            spec.phase == "decode"
        )
        raise StartError(f"the trace is empty: there was no {spec.phase} step{batch}")
    analysis = analyse(spec, deployment, events, ceilings)
    if spec.balance_threads:
        analysis["balance"] = analyse_balance(events, spec.balance_threads) | {"kernels": kernels}
    _write(paths["analysis"], analysis)
    paths["report"].write_text(as_html(analysis), "utf-8")
    return analysis


def _cpu_kernels(spec: RunSpec, deployment: Deployment) -> str:
    """Returns the name of the kernels whose tasks will be recorded."""
    from vlm_server.kernels.choice import choose_backend

    target, tower = deployment.target, deployment.towers[spec.phase == "vision"]
    backend = target.device == "cpu" and choose_backend(tower.dtype, target.cpu_kernels, threads=1)
    if not (backend and backend.has_thread_pool):
        raise StartError("--balance-threads needs the compiled CPU kernels, and so bfloat16")
    return backend.name


def _workloads(spec: RunSpec, deployment: Deployment) -> list[Workload]:
    """Returns the workloads to try in turn, with longer and longer answers.

    A fast decoder can finish a short answer before the last request arrives.
    """
    sizes, limits = spec.workload, deployment.limits
    if spec.phase == "vision" and not deployment.architecture.vision:
        raise StartError("this is a text model, and has no vision phase")
    if sizes.isl + sizes.osl > limits.max_model_len:
        raise StartError(
            f"isl and osl together are beyond the max_model_len of {limits.max_model_len}"
        )
    if spec.phase != "decode":
        return [Workload(sizes.isl, sizes.osl, sizes.image_size)]
    if sizes.conc > limits.max_num_seqs:
        raise StartError(f"conc is {sizes.conc}, but max_num_seqs is {limits.max_num_seqs}")
    # Lengthen the answers, so that the first ones are still decoding when the last prompt has been
    # prefilled, and for `osl` more steps.
    head_start = 1 + (sizes.conc - 1) * (4 + math.ceil(sizes.isl / limits.min_chunk_tokens))
    max_output_len = int(limits.max_model_len - sizes.isl * PROMPT_LENGTH_MARGIN)
    lengths = [max(sizes.osl, min(sizes.osl + head_start, max_output_len))]
    while lengths[-1] < max_output_len:
        lengths.append(min(4 * lengths[-1], max_output_len))
    return [Workload(sizes.isl, length) for length in lengths]


async def _capture(
    url: str, key: str, spec: RunSpec, workloads: list[Workload]
) -> tuple[Json, str]:
    """Sends the load between start_profile and stop_profile. Returns its summary and the trace."""
    sizes = spec.workload
    generator = PromptGenerator(np.random.default_rng(sizes.seed))
    async with open_session(key) as session:
        client = Client(session, f"{url}/v1")

        async def switch(route: str) -> Any:
            try:
                async with session.post(f"{url}/{route}") as response:
                    if not response.ok:
                        raise StartError(f"{route} failed: {await response.text()}")
                    return await response.json()
            except aiohttp.ClientError as error:
                raise StartError(f"the server was lost before {route}: {error}") from None

        client.model = await client.first_model()
        await warm_up(client, generator, workloads[0])
        for workload in workloads:
            await switch("start_profile")
            trial = await run_load(client, generator, workload, Load(sizes.nprompts, sizes.conc))
            result, capture = summarise(trial, None), await switch("stop_profile")
            may_help = workload is not workloads[-1] and trial.seconds < LATEST_ARRIVAL_SECONDS
            if capture["steps"] >= sizes.osl or result["failed"] or not may_help:
                break
            log.info("The answers overlapped for too few steps; trying longer ones")
            Path(capture["trace"]).unlink()
        return result, capture["trace"]


def _write(file: Path, record: object) -> None:
    file.write_text(json.dumps(record, indent=2) + "\n")
