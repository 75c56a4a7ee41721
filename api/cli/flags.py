"""Makes a flag of each setting."""

import argparse
import json
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import SettingsError

from vlm_server.settings.settings import Settings
from vlm_server.types.errors import StartError


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="The same as --model.")
    for name, field in Settings.model_fields.items():
        shown = f" Default: {field.default}." if isinstance(field.default, str | int) else ""
        parser.add_argument(
            _flag(name),
            default=argparse.SUPPRESS,
            help=f"{field.description}{shown}",
            **_form(field),
        )


def underscores_as_dashes(word: str) -> str:
    """vLLM takes either in a flag's name."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def read_settings(arguments: argparse.Namespace) -> Settings:
    given = {
        name: value for name, value in vars(arguments).items() if name in Settings.model_fields
    }
    if (model := arguments.positional_model) and given.setdefault("model", model) != model:
        raise StartError(f"two models are named: {model} and {given['model']}")
    try:
        return Settings(**given)
    except SettingsError as error:
        raise StartError(f"a VLM_SERVER_ variable is not valid JSON: {error}") from None
    except ValidationError as error:
        fault = error.errors()[0]
        place = [_flag(str(step)) if not n else str(step) for n, step in enumerate(fault["loc"])]
        raise StartError(": ".join([*place, fault["msg"].removeprefix("Value error, ")])) from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _form(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(field.annotation) is Literal:
        return {"choices": get_args(field.annotation)}
    if get_origin(field.annotation) is list:
        return {"nargs": "+", "metavar": "NAME"}
    if isinstance(field.default, BaseModel):
        return {"type": _json, "metavar": "JSON"}
    return {} if field.annotation is str else {"metavar": "N"}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
