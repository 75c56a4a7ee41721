"""Renders the checkpoint's chat template, in a Jinja environment like that of transformers."""

import contextlib
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NoReturn, get_args

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vlm_server.families.checkpoint import Checkpoint
from vlm_server.prompt.messages import Chat, Effort, Message, parts_of, text_part
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.types.errors import RequestError, StartError

PROBE = "probe"
PROBE_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}


class GenerationTag(jinja2.ext.Extension):
    """Renders the body of {% generation %}, with which a fine-tune marks the text to train on."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's own attribute)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class ChatTemplate:
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: GuardedTokenizer, defaults: dict[str, Any]
    ) -> None:
        """`defaults` are the variables that a chat gets unless it sets them."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", GenerationTag],
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._tokenizer, self._defaults = tokenizer, defaults
        self._tokens = {key: tokenizer.trust(t) for key, t in checkpoint.named_tokens().items()}
        self.source = checkpoint.chat_template() or ""
        try:
            self._template = environment.from_string(tokenizer.trust(self.source))
        except jinja2.TemplateSyntaxError as error:
            raise StartError(f"line {error.lineno} of the chat template: {error}") from error
        self._effort_substitutes: dict[str, str] = {}  # `_render` reads it during the probes
        # Many templates take only string content or only lists of parts, and silently drop or
        # garble the other. So probe which form each role takes.
        self._takes_strings = {"user": self._renders_probe([{"role": "user", "content": PROBE}])}
        self._takes_parts: dict[str, bool] = {}
        user = self._turn("user", "Hi")
        called = self._turn("assistant", "") | {"tool_calls": [PROBE_CALL]}
        surroundings: dict[str, tuple[list[Message], list[Message]]] = {
            "user": ([], []),
            "system": ([], [user]),
            "assistant": ([user], [user]),
            "tool": ([user, called], []),
        }
        for role, (before, after) in surroundings.items():
            strings, parts = (
                self._renders_probe([*before, {"role": role, "content": content}, *after])
                for content in (PROBE, [text_part(PROBE)])
            )
            # If neither form rendered, the template may have rejected the surrounding messages.
            # Assume that this role takes the same forms as the user role.
            if role != "user" and not (strings or parts):
                strings, parts = self._takes_strings["user"], self._takes_parts["user"]
            self._takes_strings[role], self._takes_parts[role] = strings, parts
        # Many also take a system message only at the start.
        first, later = self._turn("system", "Hi"), self._turn("system", PROBE)
        self._takes_later_systems = self._renders_probe(
            [first, later, user]
        ) and self._renders_probe([user, self._turn("assistant", "Hi"), later, user])
        as_object, as_text = (
            self._renders_probe([user, called | {"tool_calls": [_with_arguments(PROBE_CALL, x)]}])
            for x in ({"value": PROBE}, PROBE)
        )
        self._needs_object_arguments = as_object and not as_text
        function = {"name": PROBE, "description": "", "parameters": {"properties": {}}}
        self.shows_tools = self._renders_probe([user], [{"type": "function", "function": function}])
        # Gemma 4's templates print a call's text after its results, and then open no new turn.
        self._misplaces_call_text = False
        with contextlib.suppress(RequestError):
            result = {"role": "tool", "tool_call_id": PROBE_CALL["id"], "content": "Result"}
            text = self._render([user, called | {"content": PROBE}, result], Chat([]))
            self._misplaces_call_text = 0 <= text.find("Result") < text.find(PROBE)
        # Qwen3.8's template raises on all but three values of `reasoning_effort`.
        asked = [self._turn("user", PROBE)]
        self._effort_substitutes = _nearest_efforts(
            lambda effort: self._renders_probe(asked, reasoning_effort=effort, enable_thinking=True)
        )

    def render(self, messages: list[Message], chat: Chat) -> str:
        """Renders the prompt's text. `messages` are normalised, with media as template parts."""
        if not self.source:
            cause = "the model has no chat template; use /v1/completions, or --chat-template"
            raise RequestError(cause, chat.param)
        for name in "messages", "tools":
            if chat.template_variables.get(name):
                raise RequestError(f"give {name} in the request itself", "chat_template_kwargs")
        given = chat.template_variables
        unset = {name: value for name, value in self._defaults.items() if given.get(name) is None}
        chat = replace(chat, template_variables=given | unset)
        if not self._takes_later_systems:
            if chat.continue_final_message and messages[-1]["role"] == "system" and messages[1:]:
                raise RequestError("the chat template cannot end in a system message", chat.param)
            messages = _with_one_system(messages)
        if self._misplaces_call_text and messages[-1]["role"] == "tool":
            turn = max((n for n, each in enumerate(messages) if each["role"] == "user"), default=0)
            messages = [*messages[:turn], *map(_with_call_text_as_reasoning, messages[turn:])]
        if not chat.continue_final_message:
            return self._render(list(map(self._adapted, messages)), chat)
        *earlier, last = map(self._adapted, messages)
        mark = secrets.token_hex(12)
        text, found, _ = self._render([*earlier, _marked(last, mark)], chat).partition(mark)
        if not found:
            raise RequestError("the chat template leaves the last message out", chat.param)
        return text

    def text_after(self, index: int, messages: list[Message], chat: Chat) -> str:
        """Renders the part of the prompt that follows one message's content, or "" if it cannot."""
        mark = secrets.token_hex(12)
        marked = [*messages[:index], _marked(messages[index], mark), *messages[index + 1 :]]
        try:
            return self.render(marked, chat).partition(mark)[2]
        except RequestError:  # the template may refuse the mark, as a second part
            return ""

    def _render(self, messages: list[Message], chat: Chat) -> str:
        fixed = {"messages": messages, "add_generation_prompt": chat.add_generation_prompt}
        variables = chat.template_variables
        effort = variables.get("reasoning_effort")
        if isinstance(effort, str) and (substitute := self._effort_substitutes.get(effort)):
            off = {"enable_thinking": False} if effort == "none" else {}
            variables = off | variables | {"reasoning_effort": substitute}
        try:
            return self._template.render(variables | self._tokens | fixed | {"tools": chat.tools})
        except Exception as error:  # a template can raise anything on the user's data
            cause = self._tokenizer.plain(str(error))[:200]
            raise RequestError(
                f"the chat template does not accept them: {cause}", chat.param
            ) from error

    def _adapted(self, message: Message) -> Message:
        if self._needs_object_arguments and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_as_object_call, message["tool_calls"]))}
        role, content = message["role"], message["content"]
        if role not in self._takes_strings:  # a reranker's query or document, which is a string
            return message
        takes_strings, takes_parts = self._takes_strings[role], self._takes_parts[role]
        if isinstance(content, str):
            as_parts = takes_parts and not takes_strings
            return message | {"content": [text_part(content)]} if as_parts else message
        texts = (part.get("text", "") for part in content)
        return message if takes_parts else message | {"content": "\n".join(texts)}

    def _turn(self, role: str, text: str) -> Message:
        return {"role": role, "content": text if self._takes_strings["user"] else [text_part(text)]}

    def _renders_probe(
        self, messages: list[Message], tools: list[dict[str, Any]] | None = None, **variables: Any
    ) -> bool:
        """Whether the probe's text is rendered as text, and not as the repr of its part."""
        try:
            text = self._render(messages, Chat([], tools, variables))
        except RequestError:
            return False
        return PROBE in text and not re.search(rf"""text['"]: ?['"]{PROBE}""", text)


def _with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_object_call(call: dict[str, Any]) -> dict[str, Any]:
    """Wraps arguments that are not an object. Clients send a malformed call back as it was."""
    arguments = call["function"]["arguments"]
    return call if isinstance(arguments, dict) else _with_arguments(call, {"arguments": arguments})


def _marked(message: Message, mark: str) -> Message:
    content = message["content"]
    ending = mark if isinstance(content, str) else [text_part(mark)]
    return message | {"content": content + ending}


def _nearest_efforts(is_accepted: Callable[[str], bool]) -> dict[str, str]:
    """Maps each effort that a template rejects to the next higher one, or else the highest."""
    efforts = get_args(Effort)
    accepted = list(filter(is_accepted, efforts))
    return {
        effort: next((higher for higher in efforts[n:] if higher in accepted), accepted[-1])
        for n, effort in enumerate(efforts)
        if accepted and effort not in accepted
    }


def _with_one_system(messages: list[Message]) -> list[Message]:
    """Merges the system messages into one at the start, with blank lines between them."""
    others = [message for message in messages if message["role"] != "system"]
    if len(messages) - len(others) == (messages[0]["role"] == "system"):
        return messages
    parts: list[dict[str, str]] = []
    for message in messages:
        if message["role"] == "system" and message["content"]:
            parts += [text_part("\n\n")] if parts else []
            parts += parts_of(message)
    is_text = all("text" in part for part in parts)
    merged = "".join(part["text"] for part in parts) if is_text else parts
    return [{"role": "system", "content": merged}, *others]


def _with_call_text_as_reasoning(message: Message) -> Message:
    """Moves the text of a message with calls to the end of its reasoning."""
    parts = parts_of(message)
    if "tool_calls" not in message or not all("text" in part for part in parts):
        return message
    if not (text := "\n".join(filter(str.strip, (part["text"] for part in parts)))):
        return message
    reasoning = "\n".join(filter(str.strip, (str(message.get("reasoning_content", "")), text)))
    return message | {"content": "", "reasoning": reasoning, "reasoning_content": reasoning}


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
