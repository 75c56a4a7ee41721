"""The `vlm-server chat` command."""

import argparse
import contextlib
import importlib
import io
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from vlm_server.api.cli import client_commands
from vlm_server.api.cli.client_commands import print_stderr
from vlm_server.settings.settings import Settings
from vlm_server.tools.batch.page_worker import PageWorker
from vlm_server.tools.batch.pages import PageRanges
from vlm_server.types.errors import StartError

if TYPE_CHECKING:
    from vlm_server.api.client.blocking import Conversation

HELP = "/attach FILE ... adds files to the next question, /new starts over, /exit or Ctrl-D quits."
OVERFLOW_ADVICE = "In chat, --pages and --detail low send less, and /new forgets earlier turns."
NOT_UTF8 = "the input is not UTF-8; save it as UTF-8"
LINK = re.compile(r"(https?|file)://\S+|data:\S+", re.IGNORECASE)
FILE_NAME = re.compile(r"\S+\.[a-z][a-z0-9]{2,3}", re.IGNORECASE)
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Attached(NamedTuple):
    name: str
    part: dict[str, Any]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FILE ...] [QUESTION] [flags]"
    about = "Files or URLs, and a question in quotes. Without a question, a conversation starts."
    parser.add_argument("words", nargs="*", metavar="FILE, QUESTION", help=about)
    client_commands.add_flags(parser, "request options")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    client_commands.check(arguments)
    from vlm_server.api.client.blocking import Client

    names, question = _files_and_question(arguments.words)
    files = _attached(names, arguments)
    with client_commands.server(settings, arguments) as keywords, Client(**keywords) as client:
        with client_commands.failures_as_one_line():
            model = client.model_name()
        conversation = client.conversation(**client_commands.options(arguments))
        if question is None:
            _converse(conversation, model, files, arguments)
        else:
            _answer(conversation, question, files)


def _files_and_question(words: list[str]) -> tuple[list[str], str | None]:
    files = [word for word in words if _is_file(word)]
    others = [word for word in words if not _is_file(word)]
    if len(others) > 1:
        raise StartError(f"there is no file {others[0]!r}; if it begins the question, use quotes")
    return files, others[0] if others else None


def _is_file(word: str) -> bool:
    # os.path is used because Path.exists raises on a question that is too long for a file name.
    return bool(os.path.exists(word) or LINK.fullmatch(word) or FILE_NAME.fullmatch(word))  # noqa: PTH110


def _attached(names: list[str], arguments: argparse.Namespace) -> list[Attached]:
    from vlm_server.api.client.media import part

    files = []
    for name in names:
        try:
            for shown, medium in _pages(name, arguments.pages) or [(name[:200], name)]:
                files.append(Attached(shown, part(medium, arguments.detail)))
        except (OSError, ValueError) as error:
            raise StartError(f"{name}: {getattr(error, 'strerror', None) or error}") from None
    return files


def _pages(name: str, ranges: PageRanges | None) -> list[tuple[str, Any]]:
    """Returns the name and file of each page of --pages, or nothing to send the file whole."""
    if ranges is None:
        return []
    if LINK.fullmatch(name):
        raise ValueError("--pages cannot be taken from a link; download the file")
    path = Path(name).expanduser()
    with contextlib.closing(PageWorker()) as reader:
        numbers = reader.select(path, ranges)
        return [(f"{name[:200]}, page {n}", reader.page(path, n)) for n in numbers]


def _answer(conversation: "Conversation", question: str, files: list[Attached]) -> None:
    """Streams one answer to stdout, and its reasoning to stderr."""
    open_line: TextIO | None = None  # the stream whose last line has no newline yet

    def show(text: str, file: TextIO) -> None:
        nonlocal open_line
        if file is not open_line:
            if not (text := text.lstrip() if text.isspace() else text.removeprefix(" ")):
                return
            end_line()
        # Control characters are removed for a terminal, which would act on escape codes.
        print(CONTROLS.sub("", text) if file.isatty() else text, end="", file=file, flush=True)
        open_line = file

    def end_line() -> None:
        if open_line:
            print(file=open_line, flush=True)

    parts = (file.part for file in files)
    stream = conversation.stream(question, *parts, on_reasoning=lambda text: show(text, sys.stderr))
    try:
        with client_commands.failures_as_one_line(), stream:
            for text in stream:
                show(text, sys.stdout)
    except StartError as error:
        place = rf"^messages\[\d+\]\.content\[({'|'.join(map(str, range(len(files)))) or '-'})\]"
        message = re.sub(place, lambda at: files[int(at[1])].name, str(error))
        advice = f"\n{OVERFLOW_ADVICE}" if client_commands.is_overflow(message) else ""
        raise StartError(message + advice) from None
    finally:
        end_line()
    if stream.answer.finish_reason == "length":
        print_stderr("The answer was cut off at the token limit.")


def _converse(
    conversation: "Conversation", model: str, files: list[Attached], arguments: argparse.Namespace
) -> None:
    """Runs a conversation with one turn for each line of stdin.

    At a terminal, an error or Ctrl-C ends only the current turn. With piped input it ends the
    program.
    """
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        print_stderr(f"Talking to {model}.\n{HELP}")
    for line in _input_lines():
        word, _, rest = line.partition(" ")
        try:
            if line == "/exit":
                return
            if line == "/new":
                conversation.messages, files = [], []
            elif word == "/attach":
                files += _attached(_names(rest.strip()), arguments)
                print_stderr(f"With the next question: {', '.join(file.name for file in files)}")
            elif re.fullmatch(r"/\w+", line):
                print_stderr(HELP)
            else:
                _answer(conversation, line, files)
                files = []
        except StartError as error:
            if not at_terminal:
                raise
            print_stderr(str(error))
            files = [file for file in files if not str(error).startswith(f"{file.name}: ")]
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            print_stderr("Stopped. The model will not remember this turn.")


def _names(text: str) -> list[str]:
    """Parses the argument of /attach: one existing path, or several names in shell quoting.

    Terminals use shell quoting for files that are dragged onto them.
    """
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        return [text]
    try:
        return shlex.split(text) if text else []
    except ValueError:
        return [text]


def _input_lines() -> Iterator[str]:
    """Yields the non-empty lines of stdin."""
    assert isinstance(sys.stdin, io.TextIOWrapper)
    editable = sys.stdin.isatty() and sys.stdout.isatty()
    if editable:
        importlib.import_module("readline")  # gives input() arrow keys and a history
    elif not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    while True:
        if sys.stdin.isatty() and not editable:  # input() would put its prompt among the answers
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " if editable else "").strip()
        except EOFError:
            if sys.stdin.isatty():
                print_stderr("")
            return
        except UnicodeDecodeError:
            raise StartError(NOT_UTF8) from None
        if "\0" in line:  # UTF-16 without a byte-order mark decodes, but is full of NUL bytes
            raise StartError(NOT_UTF8)
        if line:
            yield line
