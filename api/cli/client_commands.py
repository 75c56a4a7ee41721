"""What chat and batch share: their flags, and the server that they ask."""

import argparse
import contextlib
import importlib
import logging
import secrets
import socket
import threading
from collections.abc import Iterator
from typing import Any

from vlm_server.api.cli.flags import refuse_unused_settings
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

OPTIONS = ("system", "max_tokens", "temperature", "seed", "detail", "reasoning_effort")
WAIT = 60


def add_flags(parser: argparse.ArgumentParser, title: str) -> None:
    parser.add_argument("--url", help="Ask this server, and run no model here.")
    add = parser.add_argument_group(title).add_argument
    add("--system", metavar="TEXT", help="A system prompt.")
    add("--max-tokens", type=int, metavar="N", help="The most tokens in an answer.")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token.")
    add("--seed", type=int, metavar="N", help="Makes an answer repeatable.")
    add("--detail", choices=("auto", "low", "high"), help="low is quicker, with fewer tokens.")
    efforts = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    add("--reasoning-effort", choices=efforts, help="How long a thinking model may think.")


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, as the client names them."""
    return {name: value for name in OPTIONS if (value := getattr(arguments, name)) is not None}


def check(arguments: argparse.Namespace) -> None:
    """Refuses what it can before a model is loaded."""
    try:
        importlib.import_module("vlm_server.api.client")
    except ModuleNotFoundError as error:
        raise StartError(str(error)) from None
    from vlm_server.api.client.connection import Connection
    from vlm_server.types.sampling import SamplingParams

    refuse_unused_settings(arguments)
    drawing = {"max_tokens", "temperature", "seed"}
    try:
        SamplingParams(
            **{key: value for key, value in options(arguments).items() if key in drawing}
        )
        if arguments.url is not None:
            Connection(arguments.url, vars(arguments).get("api_key"))
    except ValueError as error:
        raise StartError(str(error)) from None


@contextlib.contextmanager
def server(settings: Settings, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Gives a client's keywords, for --url or else for a model that runs as long as the block."""
    if arguments.url is None:
        key = secrets.token_urlsafe()  # the port is open to this machine's other users
        with _own_server(settings.model_copy(update={"api_key": key})) as url:
            yield {"url": url, "api_key": key}
    else:
        given = vars(arguments)
        yield {name: given.get(name) for name in ("url", "api_key", "model")} | {"wait": WAIT}


@contextlib.contextmanager
def failures_as_one_line() -> Iterator[None]:
    import openai

    try:
        yield
    except BrokenPipeError:  # our own stdout's
        raise
    except openai.AuthenticationError:
        raise StartError("the server wants its key, in --api-key or VLM_SERVER_API_KEY") from None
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


@contextlib.contextmanager
def _own_server(settings: Settings) -> Iterator[str]:
    """On a thread, not in a child: if this process is killed, the ranks leave with it."""
    import uvicorn

    from vlm_server.api.http.app import create_app
    from vlm_server.llm.pipeline import Pipeline

    with (
        contextlib.closing(Pipeline(settings)) as pipeline,
        socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener,
    ):
        logging.getLogger("vlm_server").setLevel(logging.WARNING)  # no line for each request
        app = create_app(pipeline, settings)
        http = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        thread = threading.Thread(target=http.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            http.should_exit = True
            thread.join()
