"""What a chat format defines: its reasoning tags, and a parser and a grammar for its tool calls.

A family names its format in `Architecture.chat_format`. The reasoning and the tool calls are each
enabled only if the checkpoint's chat template contains their opening tag. A tag may be a special
token, an ordinary added token, or plain text.
"""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from vlm_server.chat_formats.deltas import Delta
from vlm_server.chat_formats.lark import LarkBuilder
from vlm_server.types.errors import StartError

Schemas = Mapping[str, Any]  # each function's JSON schema by its name; None if it has none


class ReasoningTags(NamedTuple):
    """The tags around the reasoning. A reasoning budget needs both to be single tokens."""

    open: str
    close: str
    label: str = ""  # text that the model writes after `open` and that is not reasoning
    gap: str = ""  # white space after `close`, which the model may write before a grammar starts
    recurs: bool = False  # whether the model may open the reasoning again after it has ended


class CallParser(Protocol):
    """Parses one tool call as it streams, from the character after its opening tag.

    Its deltas are the function's name, once, and then fragments that join to a JSON object. They
    must join to the same result however often `take_deltas` is called.
    """

    def add(self, character: str) -> bool:
        """Reads a character. Returns True at the closing tag's end, or if the text is no call."""

    def take_deltas(self) -> list[Delta]:
        """Returns the deltas that can be sent now. Once any is sent, the call must stay a call."""

    def finish(self) -> list[Delta] | None:
        """Returns the remaining deltas, or None if the text is no call and becomes content.

        It is called once `add` has returned True, or when the output ends before that.
        """


@dataclass(frozen=True)
class ToolCallSyntax:
    """The syntax of a tool call: `open`, `padding`, function and arguments, `padding`, `close`.

    The record is pickled for the grammar workers, so its callables must be importable.
    """

    open: str
    close: str
    # Takes the call's index, the request's schemas, and whether a grammar makes the call valid.
    parser: Callable[[int, Schemas, bool], CallParser]
    # Takes a function's name, its schema, and whether that is strict, and returns the expression
    # for what lies between the paddings. It raises SchemaError if it cannot enforce the schema. If
    # a non-strict schema fails so, or does not compile, `grammar` is called again with a schema
    # that accepts any object.
    grammar: Callable[[LarkBuilder, str, dict[str, Any], bool], str]
    padding: str = ""  # white space just inside each tag
    separator: str = ""  # white space between two calls
    inner_tags: tuple[str, ...] = ()  # other tags in a call that may be tokens, such as quotes
    # The start of a call, from `open` on, that also ends reasoning which the model left open. It is
    # longer than `open`, so that reasoning may mention that tag. If empty, no call ends reasoning.
    ends_reasoning: str = ""

    @property
    def tags(self) -> tuple[str, ...]:
        return self.open, self.close, *self.inner_tags


@dataclass(frozen=True)
class ChatFormat:
    name: str  # for error messages, as in "Qwen's format"
    reasoning: ReasoningTags | None = None
    tool_calls: ToolCallSyntax | None = None
    stop_tokens: tuple[str, ...] = ()  # they end an answer even if the checkpoint omits their ids


def load_chat_format(path: str) -> ChatFormat:
    """Imports a format by its "package.module:NAME" path."""
    try:
        chat_format = pkgutil.resolve_name(path)
    except Exception as error:  # importing runs another package's code
        raise StartError(f"the chat format {path!r} does not load: {error}") from error
    if not isinstance(chat_format, ChatFormat):
        raise StartError(f"{path!r} is not a ChatFormat")
    return chat_format
