"""The flags, checks and server connection that the chat and batch commands share."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_server.api.cli.flags import refuse_unused_settings
from vlm_server.settings.settings import Settings
from vlm_server.tools.batch.pages import PageRanges
from vlm_server.tools.batch.schemas import read_schema
from vlm_server.types.errors import StartError

OPTIONS = ("system", "max_tokens", "temperature", "seed", "detail", "reasoning_effort")
REQUEST_FLAGS = (*OPTIONS, "schema", "choice", "keep_special_tokens", "pages")
# Parts of the server's messages about a prompt that is too large, and one that has too many pages.
OVERFLOW_MESSAGES = ("maximum context length", "more images fit")
WAIT_SECONDS = 60  # how long to wait for the server at --url to start


def add_flags(parser: argparse.ArgumentParser, title: str) -> None:
    about = "Address of a running server. Without it, the model is loaded on this machine."
    parser.add_argument("--url", help=about)
    add = parser.add_argument_group(title).add_argument
    add("--system", metavar="TEXT", help="System prompt to send with each request.")
    add("--max-tokens", type=int, metavar="N", help="Maximum number of tokens per answer.")
    add("--temperature", type=float, metavar="T", help="Sampling temperature; 0 is greedy.")
    add("--seed", type=int, metavar="N", help="Sampling seed, for repeatable answers.")
    about = "Resolution of images. low uses fewer tokens and is faster."
    add("--detail", choices=("auto", "low", "high"), help=about)
    efforts = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    add("--reasoning-effort", choices=efforts, help="How much a reasoning model may reason.")
    about = "JSON Schema that each answer must follow. Name its fields in the prompt too."
    add("--schema", type=lambda name: read_schema(Path(name)), metavar="FILE", help=about)
    about = "Labels, one of which is the whole answer. Name them in the prompt too."
    add("--choice", nargs="+", action="extend", metavar="LABEL", help=about)
    about = "Pages to send of each PDF or TIFF, such as 1-3,7,10-. Default: all."
    add("--pages", type=_page_ranges, metavar="RANGES", help=about)
    about = "Keep special tokens in the answer, such as the tags of granite-docling."
    add("--keep-special-tokens", action="store_true", default=None, help=about)


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the request options that were given as flags, under the client's names."""
    given = {name: value for name in OPTIONS if (value := getattr(arguments, name)) is not None}
    fields: dict[str, Any] = {}
    if arguments.schema and arguments.choice:
        raise StartError("give --schema or --choice, not both")
    if arguments.schema:
        json_schema = {"name": "answer", "schema": arguments.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    if arguments.choice:
        fields["structured_outputs"] = {"choice": _labels(arguments.choice)}
    if arguments.keep_special_tokens:
        fields["skip_special_tokens"] = False
    return given | ({"extra_body": fields} if fields else {})


def is_overflow(message: str) -> bool:
    return any(words in message for words in OVERFLOW_MESSAGES)


def print_stderr(text: str) -> None:
    print(text, file=sys.stderr)


def _labels(words: list[str]) -> list[str]:
    """Reads --choice. A single word is split at its commas, since at least two are needed."""
    labels = words if words[1:] else [label.strip() for label in words[0].split(",")]
    if len(labels) < 2 or not all(labels):
        raise StartError("--choice takes two or more labels, as in --choice invoice letter")
    if files := [label for label in labels if "." in label and os.path.isfile(label)]:  # noqa: PTH113
        raise StartError(f"--choice would take {files[0]!r} as a label: put the files before it")
    return labels


def _page_ranges(text: str) -> PageRanges:
    try:
        return PageRanges.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def check(arguments: argparse.Namespace) -> None:
    """Validates the flags before a model is loaded."""
    try:
        importlib.import_module("vlm_server.api.client")
    except ModuleNotFoundError as error:
        raise StartError(str(error)) from None
    from vlm_server.api.client.connection import Connection
    from vlm_server.types.sampling import SamplingParams

    refuse_unused_settings(arguments)
    sampling = {"max_tokens", "temperature", "seed"}
    try:
        SamplingParams(
            **{key: value for key, value in options(arguments).items() if key in sampling}
        )
        if arguments.url is not None:
            Connection(arguments.url, vars(arguments).get("api_key"))
    except ValueError as error:
        raise StartError(str(error)) from None


@contextlib.contextmanager
def server(settings: Settings, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields a client's keyword arguments, for --url or for a private server that it starts."""
    if arguments.url is None:
        from vlm_server.tools.server_process import ServerProcess, without_replicas

        # Only the lines of a JSONL file can name an adapter.
        names_no_model = (
            arguments.command == "chat" or arguments.prompt is not None or arguments.embed
        )
        if settings.lora_modules and names_no_model:
            raise StartError(
                "only the base model would answer, and none of --lora-modules: give the adapter as "
                "--model, or serve them and give --url and --model NAME"
            )
        with ServerProcess(without_replicas(settings), log_requests=False) as private:
            yield {"url": private.wait_until_serving(), "api_key": private.key}
    else:
        given = {name: vars(arguments).get(name) for name in ("url", "api_key", "model")}
        yield given | {"wait": WAIT_SECONDS}


@contextlib.contextmanager
def failures_as_one_line() -> Iterator[None]:
    """Turns connection, API and file errors into a StartError with a one-line message."""
    import openai

    try:
        yield
    except BrokenPipeError:  # stdout was closed; main() handles that
        raise
    except openai.AuthenticationError:
        cause = "the API key is missing or wrong; give it in --api-key or VLM_SERVER_API_KEY"
        raise StartError(cause) from None
    except openai.APIConnectionError:
        raise StartError("the connection to the server was lost") from None
    except openai.APIError as error:
        if isinstance(error.body, dict) and "message" in error.body:
            raise StartError(str(error.body["message"])) from None
        status = getattr(error, "status_code", "unknown")  # the body may be a proxy's whole page
        raise StartError(f"{error.request.url} answered with status {status}") from None
    except UnicodeEncodeError as error:
        raise StartError(f"some text is not valid {error.encoding}") from None
    except OSError as error:
        raise StartError(str(error)) from None
