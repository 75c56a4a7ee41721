"""The command line's entry point."""

import argparse
import sys
from importlib.metadata import version

from vlm_server.api.cli import flags
from vlm_server.settings.logs import log_to_stderr
from vlm_server.types.errors import StartError

INTERRUPTED = 130


def main() -> None:
    parser = argparse.ArgumentParser(prog="vlm-server", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("vlm-server"))
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Serve a model behind OpenAI's chat API."
    flags.add_settings(
        commands.add_parser("serve", help=about, description=about, allow_abbrev=False)
    )
    arguments = parser.parse_args([flags.underscores_as_dashes(word) for word in sys.argv[1:]])

    log_to_stderr()
    try:
        from vlm_server.api.cli.serve import serve  # slow, and --help does not need it

        serve(flags.read_settings(arguments))
    except StartError as error:
        sys.exit(f"vlm-server: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
