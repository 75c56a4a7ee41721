"""Formats an analysis as text and as an HTML page."""

from collections.abc import Iterator

import jinja2

from vlm_server.tools.bench.client import Json
from vlm_server.tools.tables import format_table

HEADINGS = "graph", "op", "calls", "ms a step", "time", "GFLOP/s", "of peak", "GB/s", "of peak"
MAX_ROWS, MAX_NAME_LENGTH = 20, 48
PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{{ summary[0] }}</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.3rem; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin-top: 2rem }
.chart { display: grid; grid-template-columns: fit-content(45%) 1fr auto; gap: .25rem .8rem }
.chart span { overflow-wrap: anywhere } .chart div { align-self: center; height: .9rem }
.op { background: #3b78c4 } .collective { background: #d98324 } .host { background: #8a8a8a }
section { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #8884 }
th:nth-child(-n+2), td:nth-child(-n+2) { text-align: left }
</style>
<h1>{{ summary[0] }}</h1>
{% for line in summary[1:] %}<p>{{ line }}</p>{% endfor %}
{% if bars %}<h2>Where a step's time goes</h2>
<figure class="chart" style="margin: 0">
{% for name, kind, share in bars %}<span>{{ name }}</span>
<div class="{{ kind }}" style="width: {{ 100 * share / widest }}%"></div>
<span>{{ "%.1f" % (100 * share) }}%</span>
{% endfor %}</figure>{% endif %}
<h2>{{ title }}</h2>
<section><table><tr>{% for cell in headings %}<th>{{ cell }}{% endfor %}
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}{% endfor %}
{% endfor %}</table></section></html>
"""


def as_text(analysis: Json) -> str:
    if "balance" in analysis:
        table = format_table(*_balance_table(analysis), left=2)
        return "\n".join([*_balance_summary(analysis), "", table])
    rows = (_row(analysis, op, MAX_NAME_LENGTH) for op in analysis["ops"][:MAX_ROWS])
    return "\n".join([*_summary(analysis), "", format_table(HEADINGS, rows, left=2)])


def as_html(analysis: Json) -> str:
    page: jinja2.Template = jinja2.Template(PAGE, autoescape=True)
    if "balance" in analysis:
        headings, rows = _balance_table(analysis)
        summary = list(_balance_summary(analysis))
        return page.render(summary=summary, title="Balance", headings=headings, rows=rows)
    bars = [
        (f"{op['graph']}: {op['op'][:MAX_NAME_LENGTH]}", _kind(op), op["share_of_time"])
        for op in analysis["ops"][:MAX_ROWS]
    ]
    if analysis["bound_by"]:
        bars.append(("the host", "host", analysis["host_seconds"] / analysis["seconds"]))
    return page.render(
        title="Each op against the ceilings",
        summary=list(_summary(analysis)),
        bars=sorted(bars, key=lambda bar: -bar[2]),
        widest=max(share for *_, share in bars),
        headings=HEADINGS,
        rows=[_row(analysis, op, None) for op in analysis["ops"]],
    )


def _summary(analysis: Json) -> Iterator[str]:
    bound, steps, seconds = analysis["bound_by"], analysis["steps"], analysis["seconds"]
    yield "{phase} of {model} on {device}".format(**analysis) + (
        f": bound by {bound}" if bound else ""
    )
    at_once = analysis["workload"]["conc"]
    yield f"{steps} steps of {1000 * seconds / steps:,.2f} ms, for {at_once} at once."
    if not bound:
        yield "These are the host's calls. The device's profile is in neuron/, for Neuron Explorer."
        return
    host, collectives = (analysis[f"{key}_seconds"] / seconds for key in ("host", "collective"))
    yield f"The host takes {host:.1%} of a step, and collectives {collectives:.1%}."
    if ceilings := analysis["ceilings"]:
        _, arithmetic, _, bandwidth = _rates(analysis)
        gigabytes, gigaflops = (value / 1e9 for value in ceilings.values())
        reading = f"{bandwidth} of {gigabytes:,.1f} GB/s"
        yield f"It reaches {arithmetic} of {gigaflops:,.0f} GFLOP/s, and {reading}."


def _balance_summary(analysis: Json) -> Iterator[str]:
    balance, steps = analysis["balance"], analysis["steps"]
    yield "{phase} of {model}".format(**analysis) + f" on {balance['kernels']}"
    for each in balance["by_threads"]:
        if each["balance"] is not None:
            work = f"{1000 * each['work_seconds'] / steps:,.1f} ms of work"
            step = f"A step has {work}, in {each['hand_overs'] / steps:,.0f} hand-overs."
            yield f"Balance at {each['threads']}: {each['balance']:.1%}. {step}"
    yield "This leaves out the hand-overs' time, memory bandwidth, Python and collectives."


def _balance_table(analysis: Json) -> tuple[list[str], list[list[str]]]:
    """Returns the headings, and a row for each stage that is followed by those of its ops."""

    def row(of: Json) -> list[str]:
        shares = of["share_of_work"], *(each["balance"] for each in of["by_threads"])
        weights = f"{size / 1e6:,.1f}" if (size := of.get("weight_bytes")) else ""
        cells = ("" if share is None else f"{share:.1%}" for share in shares)
        return [of["stage"], of.get("op", "all"), weights, *cells]

    balance, rows = analysis["balance"], list[list[str]]()
    for stage in balance["stages"]:
        rows += row(stage), *(row(op) for op in balance["ops"] if op["stage"] == stage["stage"])
    counts = (f"at {each['threads']}" for each in balance["by_threads"])
    return ["stage", "op", "weights, MB", "work", *counts], rows


def _row(analysis: Json, op: Json, longest: int | None) -> tuple[str, ...]:
    times = f"{1000 * op['seconds'] / analysis['steps']:,.3f}", f"{op['share_of_time']:.1%}"
    return op["graph"], op["op"][:longest], f"{op['calls']:,}", *times, *_rates(op)


def _rates(of: Json) -> Iterator[str]:
    for rate, share in ("operations", "arithmetic"), ("bytes", "bandwidth"):
        yield f"{value / 1e9:,.1f}" if (value := of[f"{rate}_per_second"]) else ""
        yield f"{value:.0%}" if (value := of[f"share_of_{share}"]) else ""


def _kind(op: Json) -> str:
    return "collective" if op["is_collective"] else "op"
