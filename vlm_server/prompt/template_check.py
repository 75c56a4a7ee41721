"""Checks that a chat template writes all of a chat's text and tool calls into the prompt.

The chat is rendered with a numbered probe in place of each text, so the check does not depend on
how the template trims or escapes. Earlier reasoning is not checked: templates drop it on purpose.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any

from vlm_server.chat_formats.base import ReasoningTags
from vlm_server.prompt.messages import Chat, Message
from vlm_server.prompt.normalise import REASONING_KEYS
from vlm_server.types.errors import RequestError


def check_coverage(
    messages: list[Message], chat: Chat, render: Callable[..., str], tags: ReasoningTags | None
) -> None:
    """Raises if the template drops content. `messages` are normalised, with template parts."""
    prefix = f"probe{secrets.token_hex(4)}n"
    subjects: list[tuple[str, str]] = []  # each probe's description and field name, for the error

    def probe(subject: str, param: str) -> str:
        subjects.append((subject, param))
        return f"{prefix}{len(subjects) - 1}x"

    probed = [
        _probed(message, chat.message_param(n), probe, tags) for n, message in enumerate(messages)
    ]
    if chat.continue_final_message and probed[-1].get("reasoning_content"):
        field = chat.message_param(len(messages) - 1)
        reasoning = probe("the reasoning that is to be continued", field)
        # Templates differ in which key they read first.
        probed[-1] |= {key: reasoning for key in REASONING_KEYS if key in probed[-1]}
    shown = set(map(int, re.findall(rf"{prefix}(\d+)x", render(probed, chat))))
    for number, (subject, param) in enumerate(subjects):
        if number not in shown:
            raise RequestError(f"the model's chat template would drop {subject}", param)


def _probed(
    message: Message, param: str, probe: Callable[[str, str], str], tags: ReasoningTags | None
) -> Message:
    def text(given: str) -> str:
        subject = f"text of this {message['role']} message"
        if tags:
            # Templates cut the text at the reasoning tags, so each side gets its own probe.
            before, found, rest = given.partition(tags.open)
            if found and before.strip() and tags.close in rest:
                after = rest.rpartition(tags.close)[2]
                return (
                    text(before)
                    + tags.open
                    + tags.close
                    + (probe(subject, f"{param}.content") if after.strip() else "")
                )
        return probe(subject, f"{param}.content") if given.strip() else given

    def call(number: int, given: dict[str, Any]) -> dict[str, Any]:
        field = f"{param}.tool_calls[{number}]"
        function = given["function"] | {"name": probe("this tool call", field)}
        if arguments := function["arguments"]:
            value = probe("this tool call's arguments", field)
            function["arguments"] = {"value": value} if isinstance(arguments, dict) else value
        return given | {"function": function}

    if isinstance(content := message["content"], str):
        probed = message | {"content": text(content)}
    else:
        parts = [
            part | {"text": text(part["text"])} if "text" in part else part for part in content
        ]
        probed = message | {"content": parts}
    if "tool_calls" in message:
        probed["tool_calls"] = [call(*each) for each in enumerate(message["tool_calls"])]
    return probed
