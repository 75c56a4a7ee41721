"""A family from another package, whose chat format shares nothing with Qwen's.

[NOTE]scratch
The reasoning.[/NOTE]The content.[CALL]label(text=[S]a, b[/S], count=2)[/CALL]

A value is between the string tags, or it is bare and takes its type from the tool's schema.
"""

import json
import re
from dataclasses import replace

from vlm_server.chat_formats.base import ChatFormat, ReasoningTags, ToolCallSyntax
from vlm_server.chat_formats.deltas import Delta
from vlm_server.chat_formats.lark import json_value, literal
from vlm_server.families import qwen3_vl
from vlm_server.types.errors import RequestError

HEAD = re.compile(r"(\w+)\(")
ARGUMENT = re.compile(r" ?(\w+)=(?:\[S\](.*?)\[/S\]|([^,)\[]+))[,)]")


class BracketCallParser:
    """Streams the name at its opening parenthesis, and each argument once it is complete."""

    def __init__(self, index, schemas, is_constrained):
        self._index, self._schemas = index, schemas
        self._unread, self._deltas = "", []
        self._properties, self._separator = None, "{"

    def add(self, character):
        self._unread += character
        if self._properties is None:
            if (head := HEAD.fullmatch(self._unread)) and head[1] in self._schemas:
                self._properties = (self._schemas[head[1]] or {}).get("properties", {})
                self._emit("name", head[1])
        elif argument := ARGUMENT.fullmatch(self._unread):
            key, value, bare = argument.groups()
            if bare:
                value = int(bare) if self._properties[key]["type"] == "integer" else bare
            self._emit("arguments", f"{self._separator}{json.dumps(key)}: {json.dumps(value)}")
            self._separator = ", "
        return self._unread.endswith("[/CALL]")

    def take_deltas(self):
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self):
        if self._properties is None:
            return None
        self._emit("arguments", "{}" if self._separator == "{" else "}")
        return self.take_deltas()

    def _emit(self, kind, text):
        self._deltas.append(Delta(kind, text, self._index))
        self._unread = ""


def call_grammar(lark, name, schema, strict):
    def value(field):
        if field["type"] == "string":
            return f"{lark.tag('[S]')} /[a-z,)]{{1,4}}/ {lark.tag('[/S]')}"
        if field["type"] != "integer" and strict:
            raise RequestError(f"the strict tool {name!r} has a nested argument", "tools")
        return lark.rule(json_value(field, lenient=not strict))

    fields = schema.get("properties", {}).items()
    arguments = ' ", " '.join(f"{literal(key + '=')} {value(field)}" for key, field in fields)
    return f'{literal(name + "(")} {arguments} ")"'


FORMAT = ChatFormat(
    "Bracket",
    ReasoningTags("[NOTE]", "[/NOTE]", label="scratch\n"),
    ToolCallSyntax(
        "[CALL]", "[/CALL]", BracketCallParser, call_grammar, inner_tags=("[S]", "[/S]")
    ),
)


def describe(checkpoint):
    return replace(qwen3_vl.describe(checkpoint), chat_format=f"{__name__}:FORMAT")
