"""The checkpoint's chat template, in the environment that such templates are written for."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vlm_server.families.checkpoint import Checkpoint
from vlm_server.types.errors import RequestError, StartError

Message = dict[str, Any]


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, trust: Callable[[str], str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        for name, token in checkpoint.json("tokenizer_config.json", optional=True).items():
            if name.endswith("_token") and isinstance(token, str | dict):
                spelling = token if isinstance(token, str) else token["content"]
                environment.globals[name] = trust(spelling)
        try:
            self._template = environment.from_string(trust(checkpoint.chat_template()))
        except jinja2.TemplateSyntaxError as error:
            raise StartError(f"line {error.lineno} of the chat template: {error}") from error

    def render(self, messages: list[Message]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError, LookupError) as error:
            cause = f"the model's chat template does not take them: {error}"
            raise RequestError(cause, "messages") from error


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
