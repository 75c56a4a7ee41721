"""Plots latency against throughput, with a point for each load."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from vlm_server.tools.bench.client import Json
from vlm_server.tools.bench.workloads import Load
from vlm_server.types.errors import StartError

PANELS = {
    "ttft": "Time to first token",
    "followup_ttft": "Time to first token of a follow-up",
    "time_between_tokens": "Time between tokens",
}


def check_plot(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise StartError(f"--plot needs a name that ends in .png, .svg or .pdf, not {path}")
    if not path.parent.is_dir():
        raise StartError(f"cannot write {path}: there is no folder {path.parent}")


def save_plot(report: Json, path: Path) -> None:
    results = report["results"]
    names = [name for name in PANELS if any(result["latency"][name] for result in results)]
    figure = Figure(figsize=(5 * max(1, len(names)), 4.2), layout="constrained")
    accelerator = report["device"] != "cpu" and report["device"]
    where = report["url"] or accelerator or report["processor"]
    title = f"{report['model']}\n{report['settings']['workload']} workload, {where}"
    figure.suptitle(title, fontsize="medium", parse_math=False)
    for index, name in enumerate(names):
        _draw(figure.add_subplot(1, len(names), index + 1), name, results)
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise StartError(f"cannot write {path}: {error.strerror}") from None


def _draw(axes: Axes, name: str, results: list[Json]) -> None:
    results = [result for result in results if result["latency"][name]]
    rates = [result["output_tokens_per_second"] for result in results]
    medians, p99s = ([1000 * r["latency"][name][key] for r in results] for key in ("p50", "p99"))
    axes.plot(rates, medians, "o-", label="median")
    axes.plot(rates, p99s, "^--", label="99th percentile", alpha=0.6)
    for result, point in zip(results, zip(rates, medians, strict=True), strict=True):
        label = Load(**result["load"]).label
        label += f", {result['failed']} failed" if result["failed"] else ""
        axes.annotate(label, point, (6, -11), textcoords="offset points", fontsize="small")
    axes.set(title=PANELS[name], xlabel="output tokens a second", ylabel="ms")
    axes.set(xlim=(0, 1.35 * max(rates)), ylim=(0, 1.15 * max(p99s)))
    axes.grid(alpha=0.3)
    axes.legend()
