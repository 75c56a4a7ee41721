"""The command line's entry point. Imports are lazy, so that --help is fast."""

import argparse
import importlib
import os
import re
import sys
from types import ModuleType
from typing import NoReturn

from vlm_server.api.cli.api_keys import hide_keys, refuse_joined_key
from vlm_server.engine.child import ChildProcess
from vlm_server.engine.early_rank import start_early_rank
from vlm_server.engine.heap import paused_collection
from vlm_server.settings.system import refuse_windows, require_linux
from vlm_server.settings.target import NO_OPENMP_BINDING
from vlm_server.types.errors import StartError

INTERRUPTED, PIPE_CLOSED = 130, 141
COMMANDS_BY_GROUP = {
    "use a model": {
        "serve": "Serve a model behind OpenAI's API, with a playground.",
        "chat": "Ask about images, PDFs and videos, once or in a conversation.",
        "batch": "Run a prompt over a folder of files, or an OpenAI batch JSONL file.",
    },
    "prepare and measure": {
        "plan": "Show the ranks, memory and graphs that serving would use.",
        "compile": "Fill the cache ahead of serving: a CPU's weights, or Trainium's graphs.",
        "verify": "Compare a model with transformers, and name the layer that diverges.",
        "bench": "Measure latency and throughput, here or on any OpenAI-compatible server.",
        "profile": "Trace vision, prefill or decode, and show the time of each op.",
    },
}
COMMANDS = {name: about for group in COMMANDS_BY_GROUP.values() for name, about in group.items()}
# Commands whose modules add flags. Parsing does not import the others, which are slow to import.
WITH_OWN_FLAGS = ("chat", "batch", "plan", "verify", "bench", "profile")
WITHOUT_POSITIONAL_MODEL = ("chat", "batch")
WITH_BRIEF_HELP = ("chat", "batch", "bench", "profile")
NOT_ON_WINDOWS = ("batch", "plan")  # batch locks its results file, and plan calls sysconf
EXAMPLES = """examples:
  vlm-server serve Qwen/Qwen3-VL-2B-Instruct
  vlm-server chat cat.jpg "What is this?"
  vlm-server batch photos --prompt "Write a caption."

'vlm-server COMMAND --help' lists a command's flags."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Prints the error without argparse's usage text, which would list every setting."""
        self.exit(2, f"{self.prog}: {hide_keys(message, sys.argv)}\n")


def main() -> None:
    os.environ.update(NO_OPENMP_BINDING)
    try:
        words = sys.argv[1:]
        will_serve = words[:1] == ["serve"] and {"-h", "--help"}.isdisjoint(words)
        early_rank = _prepare_to_serve() if will_serve else None
        arguments = parse(words)
        arguments.early_rank = early_rank
        if arguments.command != "plan" and vars(arguments).get("url") is None:
            require_linux()
        from vlm_server.api.cli.flags import read_settings
        from vlm_server.settings.logs import log_to_stderr

        log_to_stderr()
        _module(arguments.command).run(read_settings(arguments), arguments)
        sys.stdout.flush()
    except StartError as error:
        sys.exit(f"vlm-server: {hide_keys(str(error), sys.argv)}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # as with `| head`; a normal exit would flush stdout and raise again
        os._exit(PIPE_CLOSED)


def _prepare_to_serve() -> ChildProcess | None:
    """Starts rank 0, and imports the front end while that imports torch."""
    require_linux()
    early_rank = start_early_rank()
    with paused_collection():
        _module("serve")
    return early_rank


def parse(words: list[str]) -> argparse.Namespace:
    refuse_joined_key(words)
    name = _command(words[0].partition("=")[0] if words else None)
    if name in NOT_ON_WINDOWS:
        refuse_windows(name)
    from vlm_server.api.cli import flags, spellings
    from vlm_server.settings.keys import unknown_keys_message

    parser = Parser(f"vlm-server {name}", description=COMMANDS[name], allow_abbrev=False)
    parser.set_defaults(command=name, positional_model=None)
    if name not in WITHOUT_POSITIONAL_MODEL:
        parser.usage = "%(prog)s [MODEL] [flags]"
        about = "Checkpoint folder or Hugging Face model name. The same as --model."
        parser.add_argument("positional_model", nargs="?", metavar="MODEL", help=about)
    if name in WITH_OWN_FLAGS:
        _module(name).add_flags(parser)
    flags.add_settings(parser, brief=name in WITH_BRIEF_HELP)
    known = parser._option_string_actions
    given, dotted = spellings.split_off_dotted(
        list(map(spellings.usual_spelling, words[1:])), known
    )
    arguments, extra = parser.parse_known_intermixed_args(given)
    if unknown := [word.partition("=")[0] for word in extra if re.match(r"-+[^\d.]", word)]:
        raise StartError(unknown_keys_message(unknown, known))
    for (setting, *path), value in dotted:
        if setting not in flags.setting_names(name):
            raise StartError(f"{flags.flag(setting)} takes no dotted keys")
        setattr(arguments, setting, spellings.with_value(vars(arguments).get(setting), path, value))
    if extra:
        raise StartError(
            f"{extra[0]!r} is one argument too many for: {parser.format_usage()[7:-1]}"
        )
    return arguments


def _command(word: str | None) -> str:
    """Returns the command's name, or handles --help, --version or an unknown word and exits."""
    if word in COMMANDS:
        return word
    if word == "--version":
        from importlib.metadata import version

        print(version("vlm-server"))
    elif word in ("-h", "--help", "help"):
        print(_overview())
    else:
        known = ", ".join(COMMANDS)
        message = _overview() if word is None else f"vlm-server: {word!r} is not one of {known}"
        print(message, file=sys.stderr)
        sys.exit(2)
    sys.exit()


def _overview() -> str:
    groups = (
        "\n".join([f"{title}:", *(f"  {name:9}{about}" for name, about in commands.items())])
        for title, commands in COMMANDS_BY_GROUP.items()
    )
    return "\n\n".join(["usage: vlm-server COMMAND [flags] | --version", *groups, EXAMPLES])


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{command}")


if __name__ == "__main__":
    main()
