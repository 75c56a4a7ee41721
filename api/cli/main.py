"""The command line's entry point."""

import argparse
import importlib
import os
import sys
from importlib.metadata import version
from typing import NoReturn

from vlm_server.api.cli import bench, flags, plan
from vlm_server.settings.keys import unknown
from vlm_server.settings.logs import log_to_stderr
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

INTERRUPTED, PIPE_CLOSED = 130, 141
COMMANDS = {
    "serve": "Serve a model behind OpenAI's chat API.",
    "plan": "Show the ranks, memory and graphs that serving would use, from config files alone.",
    "compile": "Compile every graph into the cache that serving on Trainium starts from.",
    "bench": "Measure the latency and throughput of a model, or of any OpenAI-compatible server.",
}
OWN_FLAGS = {"plan": plan.add_flags, "bench": bench.add_flags}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, which would bury the cause under every setting."""
        self.exit(2, f"{self.prog}: {message}\n")


def main() -> None:
    try:
        arguments = parse(sys.argv[1:])
        log_to_stderr()
        # A command's imports are slow, and --help does not need them.
        command = importlib.import_module(f"{__package__}.{arguments.command}")
        command.run(flags.read_settings(arguments), arguments)
        sys.stdout.flush()
    except StartError as error:
        sys.exit(f"vlm-server: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # as into `head`; a flush on the way out would raise it again
        os._exit(PIPE_CLOSED)


def parse(words: list[str]) -> argparse.Namespace:
    parser = Parser(prog="vlm-server", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("vlm-server"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, about in COMMANDS.items():
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        if name in OWN_FLAGS:
            OWN_FLAGS[name](command)
        flags.add_settings(command)
    arguments, extra = parser.parse_known_args([flags.underscores_as_dashes(w) for w in words])
    if extra:
        known = {*Settings.model_fields, *vars(arguments)} - {"command", "positional_model"}
        raise StartError(unknown(extra[0].partition("=")[0], map(flags.flag, known)))
    return arguments


if __name__ == "__main__":
    main()
