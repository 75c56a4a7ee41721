"""The `vlm-server profile` command."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any, get_args

from vlm_server.api.cli.flags import flag
from vlm_server.api.cli.interrupts import interrupt_on_sigterm
from vlm_server.api.cli.values import count, image_size
from vlm_server.settings.profiling import Phase
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

DEFAULT_SIZES = {"isl": 128, "osl": 32, "conc": 1, "image_size": (1024, 768)}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the capture").add_argument
    number: dict[str, Any] = {"type": count, "metavar": "N"}
    add("--phase", choices=get_args(Phase), help="Phase of inference to trace.")
    add("--isl", help="Approximate input length in tokens. Default: 128.", **number)
    add("--osl", help="Number of decode steps to trace. Default: 32.", **number)
    add(
        "--conc",
        help="Number of concurrent requests, and the decode batch size. Default: 1.",
        **number,
    )
    about = "Size of each image in the vision phase, in pixels. Default: 1024x768."
    add("--image-size", type=image_size, metavar="WxH", help=about)
    about = "Show how evenly these numbers of CPU threads, such as 16,64, would share the work."
    add("--balance-threads", type=_counts, metavar="N,N", help=about)
    add("--run-spec", type=Path, metavar="FILE", help="Repeat a run from its run_spec.json.")
    about = "Folder for the trace and the reports. Default: ./profile-PHASE-TIME."
    add("--output-dir", type=Path, metavar="DIR", help=about)


def _counts(text: str) -> list[int]:
    return [count(each.strip()) for each in text.split(",")]


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from vlm_server.tools.profile.report import as_text
    from vlm_server.tools.profile.run import profile
    from vlm_server.tools.profile.spec import RunSpec

    given = {key: value for key, value in vars(arguments).items() if value is not None}
    now = time.strftime("%Y%m%d-%H%M%S")
    if arguments.run_spec:
        if others := sorted(given.keys() - {"command", "run_spec", "output_dir"}):
            other = "a model" if others[0] == "positional_model" else flag(others[0])
            raise StartError(f"--run-spec describes the whole run, so {other} cannot go with it")
        spec = RunSpec.read(arguments.run_spec)
    elif arguments.phase:
        sizes = {key: given.get(key, default) for key, default in DEFAULT_SIZES.items()}
        name, thread_counts = f"{arguments.phase}-{now}", arguments.balance_threads or ()
        spec = RunSpec.of(name, arguments.phase, settings, thread_counts, **sizes)
    else:
        raise StartError("give --phase vision, prefill or decode, or --run-spec FILE")
    folder = (arguments.output_dir or Path(f"profile-{spec.phase}-{now}")).expanduser()
    interrupt_on_sigterm()
    print(as_text(profile(spec, folder.absolute(), settings.hf_token)))
    print(f"The trace, report.html and the other records are in {folder}", file=sys.stderr)
