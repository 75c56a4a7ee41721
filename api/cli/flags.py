"""Generates a command-line flag for each setting, and builds Settings from the parsed flags."""

import argparse
import json
import os
import re
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from vlm_server.api.cli.api_keys import split_off_model
from vlm_server.api.cli.config_file import read_config
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

SHORT = {"tensor_parallel_size": ["-tp"]}
# Headings in --help, by the first setting under each. Settings are listed in field order.
GROUPS = {
    "model": "the model",
    "host": "the server",
    "device": "device and precision",
    "tensor_parallel_size": "parallelism",
    "max_model_len": "capacity and scheduling",
    "vision_buckets": "buckets",
    "limit_mm_per_prompt": "media",
    "additional_config": "accelerators",
    "trust_remote_code": "accepted for compatibility with vLLM, without effect",
}
BRIEF = ("model", "api_key")
ONE_KEY = {"help": "API key of the server at --url."}
FULL_EPILOG = "Each setting can also be an environment variable, as in VLM_SERVER_MAX_NUM_SEQS=8."
BRIEF_EPILOG = "This command also takes the settings that 'vlm-server serve --help' lists."


def add_settings(parser: argparse.ArgumentParser, brief: bool) -> None:
    """Adds a flag for each setting.

    `brief` is for commands that act as a client: their help hides most settings, and --api-key
    takes one key.
    """
    parser.epilog = BRIEF_EPILOG if brief else FULL_EPILOG
    about = "YAML file of settings. Flags override the file."
    parser.add_argument("--config", action="append", metavar="FILE", help=about)
    for name, field in Settings.model_fields.items():
        if name in GROUPS and (name in BRIEF or not brief):
            group = parser.add_argument_group(GROUPS[name])
        shown = (
            f" Default: {field.default}." if isinstance(field.default, str | float | int) else ""
        )
        about = f"{field.description}{shown}".replace("%", "%%")
        options: dict[str, Any] = {
            "default": argparse.SUPPRESS,
            "help": argparse.SUPPRESS if brief and name not in BRIEF else about,
        }
        if name == "api_key":
            options |= ONE_KEY if brief else {"nargs": "+"}
        group.add_argument(
            flag(name), *SHORT.get(name, ()), **options | _argparse_options(name, field)
        )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def underscores_as_dashes(word: str) -> str:
    """Replaces underscores in a flag's name, since vLLM accepts both spellings."""
    return re.sub(r"^--[\w-]+(?==|$)", lambda name: name[0].replace("_", "-"), word)


def read_settings(arguments: argparse.Namespace) -> Settings:
    given = {key: value for key, value in vars(arguments).items() if key in Settings.model_fields}
    if (model := arguments.positional_model) and given.setdefault("model", model) != model:
        raise StartError(f"two models are named: {model} and {given['model']}")
    from_file = _read_config(arguments.config) if arguments.config else {}
    if isinstance(words := given.get("api_key"), list):
        has_fallback = "model" in from_file or "VLM_SERVER_MODEL" in os.environ
        given["api_key"], model = split_off_model(words, given.get("model"), has_fallback)
        given |= {"model": model} if model else {}
    return Settings.read(from_file | given)


def refuse_unused_settings(arguments: argparse.Namespace) -> None:
    """Refuses flags that a client command would ignore.

    Those are --host and --port, and with --url every server setting.
    """
    for_servers = Settings.model_fields.keys() - {"model", "api_key"}
    given = [name for name in vars(arguments) if name in for_servers]
    given += ["config"] if arguments.config else []
    if address := [name for name in given if name in ("host", "port")]:
        raise StartError(f"{flag(address[0])} is for serve: give a running server's --url")
    if arguments.url is not None and given:
        cause = f"is for a server that {arguments.command} starts, not for --url"
        raise StartError(f"{flag(given[0])} {cause}")


def _read_config(paths: list[str]) -> dict[str, Any]:
    """Reads the --config file. A second one is refused, since ignoring it could drop an API key."""
    if len(paths) > 1 or not (path := paths[0]):
        raise StartError("--config takes the name of one file")
    given = read_config(path)
    for name, value in given.items():
        if name in Settings.model_fields and _takes_json(name) and isinstance(value, str):
            try:
                given[name] = _json(value)
            except argparse.ArgumentTypeError as error:
                raise StartError(f"{path}: {name} is {error}") from None
    return given


def _takes_json(name: str) -> bool:
    return isinstance(Settings.model_fields[name].default, BaseModel) or name.endswith("_config")


def _argparse_options(name: str, field: FieldInfo) -> dict[str, Any]:
    """Returns the argparse options that suit a setting's type."""
    kinds = field.annotation, *get_args(field.annotation)
    if bool in kinds:
        return {"action": argparse.BooleanOptionalAction}
    if _takes_json(name):
        return {"type": _json, "metavar": "JSON"}
    if choices := next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), None):
        return {"metavar": "{" + ",".join(choices) + "}"}
    if get_origin(field.annotation) is list or name.endswith("_buckets"):
        return {"nargs": "+", "metavar": "NAME" if str in kinds else "N"}
    is_text = str in kinds or name.endswith(("dtype", "path", "file", "certs"))
    return {"metavar": name.rpartition("_")[2].upper() if is_text else "N"}


def _json(text: str) -> Any:
    try:
        # An argument such as "$(cat FILE)" may start with the file's byte order mark.
        return json.loads(text.removeprefix("\N{BYTE ORDER MARK}"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
