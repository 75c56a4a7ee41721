"""The `vlm-server bench` command."""

import argparse
import importlib.util
import json
import math
import random
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vlm_server.api.cli.flags import refuse_unused_settings
from vlm_server.api.cli.interrupts import interrupt_on_sigterm
from vlm_server.api.cli.values import MAX_COUNT, count, image_size
from vlm_server.settings.settings import Settings
from vlm_server.tools.bench.workloads import WORKLOADS, Load, Workload
from vlm_server.tools.tables import format_table
from vlm_server.types.errors import StartError

LATENCIES = {
    "ttft": "first token",
    "text_ttft": "first token, no picture",
    "followup_ttft": "first token, follow-up",
    "time_between_tokens": "between tokens",
    "pause": "pause in a stream",
    "request": "whole request",
}
COLUMNS = "mean", "p50", "p90", "p99", "max"


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the benchmark")
    add, add_load = group.add_argument, group.add_mutually_exclusive_group().add_argument
    number: dict[str, Any] = {"type": count, "metavar": "N"}
    about = "Address of a running OpenAI-compatible server. Without it, a server is started."
    add("--url", type=_url, help=about)
    about = "Kind of requests to send. Default: image."
    add("--workload", choices=WORKLOADS, default="image", help=about)
    about = "Size of each image in pixels. Default: 1024x768."
    add("--image-size", type=image_size, metavar="WxH", help=about)
    add("--input-len", help="Approximate number of text tokens in each prompt.", **number)
    add("--output-len", help="Number of tokens in each answer.", **number)
    add("--num-prompts", help="Number of requests or conversations to send at each load.", **number)
    about = "Number of requests in flight at once. Give several values for a sweep."
    add_load("--max-concurrency", nargs="+", help=about, **number)
    about = "Requests per second, with Poisson arrivals. Give several values for a sweep."
    add_load("--request-rate", nargs="+", type=_rate, metavar="RATE", help=about)
    about = "Seed for the prompts, images and arrival times. Default: a random one."
    add("--seed", type=_seed, metavar="N", help=about)
    add("--json", action="store_true", help="Print the report as JSON.")
    add("--plot", type=Path, metavar="FILE", help="Save a chart of latency against throughput.")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    refuse_unused_settings(arguments)
    if "api_key" in arguments and not arguments.url:
        raise StartError("--api-key needs --url")
    workload = _workload(arguments)
    loads = _loads(arguments, workload)
    if arguments.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise StartError("--plot needs matplotlib: pip install 'vlm-server[plot]'")
        from vlm_server.tools.bench.plot import check_plot, save_plot

        check_plot(arguments.plot)
    from vlm_server.tools.bench.run import Job, bench_model, bench_url

    interrupt_on_sigterm()
    seed = random.randrange(2**32) if arguments.seed is None else arguments.seed
    job = Job(arguments.workload, workload, loads, seed)
    if arguments.url:
        named = settings.model if "model" in settings.model_fields_set else None
        # A key from the environment is for our own server, and is not sent to another.
        key = settings.api_keys[0] if "api_key" in arguments else None
        report = bench_url(job, arguments.url, key, named)
    else:
        report = bench_model(job, settings)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    if arguments.plot:
        save_plot(report, arguments.plot)
    if failures := [pair for result in report["results"] for pair in result["failures"].items()]:
        sys.exit(f"vlm-server: {sum(n for _, n in failures)} failed: {failures[0][0]}")


def _workload(arguments: argparse.Namespace) -> Workload:
    default = WORKLOADS[arguments.workload]
    if arguments.image_size and not default.image_size:
        raise StartError(f"the {arguments.workload} workload has no pictures for --image-size")
    return default._replace(
        image_size=arguments.image_size or default.image_size,
        input_len=arguments.input_len or default.input_len,
        output_len=arguments.output_len or default.output_len,
    )


def _loads(arguments: argparse.Namespace, workload: Workload) -> list[Load]:
    prompts = arguments.num_prompts
    if arguments.request_rate:
        return [Load(prompts or 16, request_rate=rate) for rate in arguments.request_rate]
    levels = arguments.max_concurrency or [min(workload.concurrency, prompts or MAX_COUNT)]
    if prompts and prompts < max(levels):
        raise StartError(f"--num-prompts {prompts} cannot fill a concurrency of {max(levels)}")
    return [Load(prompts or max(4, 2 * level), max_concurrency=level) for level in levels]


def _lines(report: dict[str, Any]) -> Iterable[str]:
    settings = report["settings"]
    pictures = "{}x{} pictures, ".format(*settings["image_size"]) if settings["image_size"] else ""
    accelerator = report["device"] != "cpu" and report["device"]
    yield f"{report['model']} on {report['url'] or accelerator or report['processor']}"
    yield f"{settings['workload']} workload, {pictures}seed {settings['seed']}"
    if ceilings := report["ceilings"]:
        gigabytes, gigaflops = (value / 1e9 for value in ceilings.values())
        yield f"Ceilings: {gigabytes:,.1f} GB/s, {gigaflops:,.0f} GFLOP/s"
    for result in report["results"]:
        counts = "{completed} completed and {failed} failed in {seconds:,.2f} s".format(**result)
        yield f"\n{Load(**result['load']).label}: {counts}"
        yield from (f"  {n} failed: {cause}" for cause, n in result["failures"].items())
        if result["completed"]:
            yield from _figures(result)


def _figures(result: dict[str, Any]) -> Iterable[str]:
    shares = result["shares"] or {}
    shares = shares | {"time_between_tokens": shares.get("decode")}
    each = {kind: total / result["completed"] for kind, total in result["tokens"].items()}
    yield "  Tokens a request: {prompt:,.0f} in ({cached:,.0f} cached), {output:,.0f} out".format(
        **each
    )
    yield (
        "  Throughput: {output_tokens_per_second:,.1f} output tokens/s, "
        "{requests_per_second:,.3f} requests/s"
    ).format(**result) + (f", {shares['throughput']:.1%} of the limit" if result["shares"] else "")
    header = ["ms", *COLUMNS, "of the limit" if result["shares"] else ""]
    rows = (
        [
            title,
            *(f"{1000 * seconds[key]:,.1f}" for key in COLUMNS),
            f"{shares[name]:.1%}" if shares.get(name) else "",
        ]
        for name, title in LATENCIES.items()
        if (seconds := result["latency"][name])
    )
    yield format_table(header, rows, indent=2)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _rate(text: str) -> float:
    if not (re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text) and 0 < float(text) < math.inf):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite rate above 0")
    return float(text)


def _url(text: str) -> str:
    """Parses --url. Credentials and queries are refused, because reports show the address."""
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", text):
        raise argparse.ArgumentTypeError("it must be a plain address such as http://127.0.0.1:8000")
    base = text.rstrip("/").removesuffix("/chat/completions")
    return base if re.search(r"[^/]/v\d", base) else f"{base}/v1"
