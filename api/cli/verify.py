"""The `vlm-server verify` command."""

import argparse
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vlm_server.settings.settings import Settings
from vlm_server.tools.tables import format_table
from vlm_server.tools.verify.report import Check, Report
from vlm_server.types.errors import StartError

SETUP_LABELS = {
    "device": "device",
    "degree": "tensor-parallel size",
    "vision_degree": "vision tensor-parallel size",
    "back_end": "back end",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, about = parser.add_argument, "Also run the checks on these images, at full detail."
    add("--image", type=Path, nargs="+", action="extend", default=[], metavar="FILE", help=about)
    about = "Check a small copy of the model with random weights. Only config files are needed."
    add("--random-weights", action="store_true", help=about)
    add("--json", action="store_true", help="Print the report as JSON, with every component.")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from vlm_server.api.http.app import create_app
    from vlm_server.engine.early_rank import SHORT_SPIN_ENV

    # Shorten OpenMP's spin-wait for transformers' model. This must be set before torch is imported.
    os.environ.update(SHORT_SPIN_ENV | os.environ)
    from vlm_server.tools.verify.run import verify  # imports torch and transformers

    logging.getLogger("vlm_server.api").setLevel(logging.WARNING)  # no line for each request
    report = verify(settings, create_app, arguments.image, arguments.random_weights)
    print(json.dumps(report.json(), indent=2) if arguments.json else "\n".join(_lines(report)))
    if failed := [check for check in report.checks if not check.passed]:
        if place := report.first_divergence:
            raise StartError(f"verify failed; the first component to diverge is: {place}")
        raise StartError(f"verify failed at {failed[0].step}: {failed[0].name}")


def _lines(report: Report) -> Iterator[str]:
    facts = ["shrunk, with random weights"] * report.random_weights
    facts += (f"{SETUP_LABELS[key]} {value}" for key, value in report.setup.items() if value)
    yield ", ".join([report.model, *facts]) + "\n"
    header = ["step", "check", "", "error", "tolerance", report.yardstick or "", "ratio", ""]
    rows = []
    for check in _condensed(report.checks):
        figures = check.error, check.tolerance, check.yardstick_error
        rows.append(
            [
                check.step,
                check.name,
                "ok" if check.passed else "FAILED",
                *("" if figure is None else f"{figure:.2g}" for figure in figures),
                "" if check.ratio is None else f"{check.ratio:.2f} of {check.most_ratio:g}",
                check.note,
            ]
        )
    yield format_table(header, rows, left=len(header))
    if report.passed:
        yield f"\nAll {len(report.checks)} checks passed."


def _condensed(checks: list[Check]) -> Iterator[Check]:
    """Yields one check for each group: the first that failed, or else the worst."""
    groups: dict[object, list[Check]] = {}
    for check in checks:
        groups.setdefault(check.group or check, []).append(check)
    for group in groups.values():
        if len(group) == 1:
            yield group[0]
        elif failed := [check for check in group if not check.passed]:
            note = f"the first of {len(failed)} to fail, among {len(group)}"
            yield replace(failed[0], note=failed[0].note or note)
        else:
            worst = max(group, key=lambda check: check.ratio or check.error or 0)
            yield replace(worst, name=worst.group, note=f"the worst of {len(group)}: {worst.name}")
