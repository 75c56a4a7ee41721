"""Generates a command-line flag for each setting, and builds Settings from the parsed flags."""

import argparse
import json
import os
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from vlm_server.api.cli.api_keys import is_model, split_off_model
from vlm_server.api.cli.config_file import read_config
from vlm_server.settings import vllm_flags
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError

SHORT = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"]}
# Headings in --help, by the first setting under each. Settings are listed in field order.
GROUPS = {
    "model": "the model",
    "host": "the server",
    "chat_template": "chat templates",
    "limit_mm_per_prompt": "media",
    "device": "device and precision",
    "tensor_parallel_size": "parallelism",
    "max_model_len": "capacity and scheduling",
    "vision_buckets": "buckets",
    "additional_config": "accelerators",
}
BRIEF_SETTINGS = ("model", "api_key")  # the only ones that a brief --help lists
WITH_OWN_SEED = ("chat", "batch", "bench")  # their --seed is for the requests that they send
METAVARS = {"max_model_len": "N", "download_dir": "DIR", "generation_config": "SOURCE"}
# The argparse options of a vLLM flag that is not one of our settings, by what the flag takes.
VLLM_OPTIONS: dict[str, dict[str, Any]] = {
    "nothing": {"action": argparse.BooleanOptionalAction},
    "value": {},
    "values": {"nargs": "+"},
}
CLIENT_KEY_OPTIONS = {"help": "API key of the server at --url."}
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
    names = setting_names(parser.get_default("command"))
    for name, vllm_flag in vllm_flags.FLAGS.items():
        hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        parser.add_argument(flag(name), **hidden | VLLM_OPTIONS[vllm_flag.takes])
    for name, field in Settings.model_fields.items():
        if name not in names:
            continue
        if name in GROUPS and (name in BRIEF_SETTINGS or not brief):
            group = parser.add_argument_group(GROUPS[name])
        shown = (
            f" Default: {field.default}." if isinstance(field.default, str | float | int) else ""
        )
        about = f"{field.description}{shown}".replace("%", "%%")
        options: dict[str, Any] = {
            "default": argparse.SUPPRESS,
            "help": argparse.SUPPRESS if brief and name not in BRIEF_SETTINGS else about,
        }
        if name == "api_key":
            options |= CLIENT_KEY_OPTIONS if brief else {"nargs": "+"}
        if name == "hf_token":  # as in vLLM, the bare flag means the saved token
            options |= {"nargs": "?", "const": True}
        group.add_argument(
            flag(name), *SHORT.get(name, ()), **options | _argparse_options(name, field)
        )


def setting_names(command: str) -> set[str]:
    """Names the arguments of a command that go to `Settings.read`."""
    own = {"seed"} if command in WITH_OWN_SEED else set()
    return {*Settings.model_fields, *vllm_flags.FLAGS} - own


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(arguments: argparse.Namespace) -> Settings:
    names = setting_names(arguments.command)
    given = {key: value for key, value in vars(arguments).items() if key in names}
    if (model := arguments.positional_model) and given.setdefault("model", model) != model:
        raise StartError(f"two models are named: {model} and {given['model']}")
    from_file = _read_config(arguments.config) if arguments.config else {}
    if isinstance(words := given.get("api_key"), list):
        has_fallback = "model" in from_file or "VLM_SERVER_MODEL" in os.environ
        given["api_key"], model = split_off_model(words, given.get("model"), has_fallback)
        given |= {"model": model} if model else {}
    if "model" not in given and isinstance(token := given.get("hf_token"), str) and is_model(token):
        raise StartError("--hf-token is followed by a model and no token; name the model before it")
    return Settings.read(from_file | given)


def refuse_unused_settings(arguments: argparse.Namespace) -> None:
    """Refuses flags that a client command would ignore.

    Those are --host and --port, and with --url every server setting.
    """
    for_servers = setting_names(arguments.command) - {"model", "api_key"}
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
    annotation = Settings.model_fields[name].annotation
    return get_origin(annotation) is not list and any(
        get_origin(kind) is dict or (isinstance(kind, type) and issubclass(kind, BaseModel))
        for kind in (annotation, *get_args(annotation))
    )


def _argparse_options(name: str, field: FieldInfo) -> dict[str, Any]:
    """Returns the argparse options that suit a setting's type."""
    kinds = field.annotation, *get_args(field.annotation)
    if name in METAVARS:
        return {"metavar": METAVARS[name]}
    if name == "lora_modules":
        return {"nargs": "+", "action": "extend", "metavar": "NAME=PATH"}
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
