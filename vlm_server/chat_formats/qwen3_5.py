"""The format of Qwen3.5 and its successors: <think> tags, and calls in a form like XML.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

A string is bare text without escapes, and any other value is JSON. So only the function's schema
tells the string "7" from the number 7.
"""

import re
from functools import cached_property
from typing import Any, NamedTuple

from vlm_server.chat_formats.base import ChatFormat, ReasoningTags, Schemas, ToolCallSyntax
from vlm_server.chat_formats.deltas import Delta
from vlm_server.chat_formats.lark import LarkBuilder, literal, regex
from vlm_server.chat_formats.schemas import (
    ANY_TYPE,
    Alternative,
    Flattener,
    SchemaError,
    property_of,
)
from vlm_server.chat_formats.strings import ANYTHING, bare_string
from vlm_server.chat_formats.translating import TranslatingParser, as_json, quoted
from vlm_server.chat_formats.values import ValueGrammar

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
VALUE_OPEN, VALUE_CLOSE = "<parameter=", "</parameter>"
# A value may contain any one tag. Only these runs of tags end it; the last two lack a closing tag
# that models sometimes forget.
VALUE_ENDS = (
    VALUE_CLOSE + VALUE_OPEN,
    VALUE_CLOSE + FUNCTION_CLOSE + CALL_CLOSE,
    VALUE_CLOSE + CALL_CLOSE,
    FUNCTION_CLOSE + CALL_CLOSE,
)
SPACE = r"[ \t\r\n]"
AFTER_TAG = re.compile(f">{SPACE}{{0,16}}")  # the bound limits how much text is held back
# How a value of each type starts, or is spelled whole, where it could also be a string.
BRACKETS = {"array": "[", "object": "{"}
SPELLINGS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(?:0|[1-9][0-9]*)",
    "number": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
}
MAY_BECOME_SCALAR = re.compile(r"[a-zA-Z]{0,5}|[-+.0-9eE]*")


class ValueType(NamedTuple):
    """How to read the text of one parameter."""

    kinds: frozenset[str] = frozenset(ANY_TYPE)
    constants: frozenset[str] = frozenset()  # strings in an `enum`, which win over other types

    def looks_typed(self, text: str) -> bool:
        """Whether `text` is spelled like a value of one of the types other than string."""
        return any(
            text[:1] == BRACKETS[kind] if kind in BRACKETS else re.fullmatch(SPELLINGS[kind], text)
            for kind in self.kinds - {"string"}
        )

    def is_surely_string(self, start: str) -> bool:
        """Whether every value that begins with `start` is a string, and so can be streamed."""
        if self.kinds == {"string"}:
            return True
        is_undecided = "string" not in self.kinds or MAY_BECOME_SCALAR.fullmatch(start)
        return not (is_undecided or self.looks_typed(start))

    def to_json(self, text: str) -> str:
        """Returns a parameter's text as JSON.

        It becomes a string if it is one of `constants`, if it is not JSON, or if strings are
        allowed and it looks like no other allowed type. Otherwise it keeps its JSON type.
        """
        is_typed = "string" not in self.kinds or self.looks_typed(text)
        return (is_typed and text not in self.constants and as_json(text)) or quoted(text)


class ValueTypes:
    """Finds the types of a function's parameters. The parser and the grammar must agree on them."""

    def __init__(self, schema: dict[str, Any] | None) -> None:
        self._root = (schema or {}) | {"type": "object"}
        self._flattener = Flattener(self._root, strict=False)
        self._known: dict[str | None, ValueType] = {}

    @cached_property
    def objects(self) -> list[Alternative]:
        return [a for a in self._flattener.alternatives(self._root) if a["type"] == "object"]

    def of(self, key: str | None) -> ValueType:
        """Returns a parameter's type. None stands for any key that the schema does not list."""
        if not any(key in each.get("properties", ()) for each in self.objects):
            key = None
        if key not in self._known:
            schemas = (property_of(each, key) for each in self.objects)
            found = [each for schema in schemas for each in self._flattener.alternatives(schema)]
            constants = (c for a in found if a["type"] == "string" for c in a.get("enum", ()))
            kinds = frozenset(each["type"] for each in found)
            self._known[key] = ValueType(kinds, frozenset(constants)) if kinds else ValueType()
        return self._known[key]


class XmlCallParser(TranslatingParser):
    before_name, after_name = FUNCTION_OPEN, ">"

    def __init__(self, index: int, schemas: Schemas, is_constrained: bool) -> None:
        super().__init__(index, schemas, is_constrained)
        self._read = self._read_before_parameters
        self._held = ""  # a key so far, or text that may be the start of a tag
        self._num_values = 0
        self._type = ValueType()
        self._value: str | None = ""  # the value so far; None once it streams as a string
        self._is_at_start = self._in_json_string = self._escaped = False

    def read(self, character: str) -> bool:
        self._held += character
        return self._read()

    def finish(self) -> list[Delta] | None:
        # A call that lacks only its last tag is complete.
        tags = AFTER_TAG.sub(">", self._held.lstrip())
        if self._read == self._read_value and tags.startswith(VALUE_CLOSE + FUNCTION_CLOSE):
            self._end_value()
            self.write("}")
        elif self._read == self._read_before_parameters and tags.startswith(FUNCTION_CLOSE):
            self.write("{}")
        return super().finish()

    @cached_property
    def _types(self) -> ValueTypes:
        return ValueTypes(self.schemas.get(self.name or ""))

    def _read_before_parameters(self) -> bool:
        if self._held.endswith(VALUE_OPEN):
            self._read, self._held = self._read_key, ""
        elif self._held.endswith(CALL_CLOSE):
            # Any text in place of the parameters is passed on, since "{}" would hide it.
            body = self._held.removesuffix(CALL_CLOSE).replace(FUNCTION_CLOSE, "")
            self.write(body.strip() or "{}")
            self._held = ""
            return True
        return False

    def _read_key(self) -> bool:
        if self._held.endswith(">"):
            key, self._held = self._held[:-1], ""
            try:
                self._type = self._types.of(key)
            except SchemaError:
                self._type = ValueType()
            self.write(f"{', ' if self._num_values else '{'}{quoted(key)}: ")
            self._num_values += 1
            self._read, self._value, self._is_at_start = self._read_value, "", True
            self._in_json_string = self._escaped = False
        return False

    def _read_value(self) -> bool:
        # One newline at each end belongs to the tags. All other white space belongs to the value.
        is_at_start, self._is_at_start = self._is_at_start, False
        if is_at_start and self._held == "\n":
            self._held = ""
        while self._held:
            tags = AFTER_TAG.sub(">", self._held.removeprefix("\n"))
            if tags in VALUE_ENDS:
                self._end_value()
                self._read, self._held = self._read_key, ""
                if is_last := tags.endswith(CALL_CLOSE):
                    self.write("}")
                return is_last
            is_quoted = self._in_json_string and not self._held.startswith("\n")
            if not is_quoted and any(end.startswith(tags) for end in VALUE_ENDS):
                break
            self._add_to_value(self._held[0])
            self._held = self._held[1:]
        return False

    def _add_to_value(self, character: str) -> None:
        if self._value is None:
            self.write_escaped(character)
            return
        self._value += character
        if self._value[0] in "[{" and self._type.looks_typed(self._value[0]):
            # Tags within a JSON string are text. No such string goes on past the end of its line.
            is_quote = character == '"' and not self._escaped
            self._in_json_string = self._in_json_string != is_quote and character != "\n"
            self._escaped = character == "\\" and not self._escaped
        elif self._type.is_surely_string(self._value):
            self.write(quoted(self._value)[:-1])
            self._value = None

    def _end_value(self) -> None:
        self.write('"' if self._value is None else self._type.to_json(self._value))


class XmlCallGrammar(ValueGrammar):
    """The grammar of a call's parameters. Values other than strings use JSON's grammar."""

    comma = ""

    def __init__(self, lark: LarkBuilder, root: dict[str, Any], strict: bool) -> None:
        super().__init__(lark, root, strict)
        self._json, self._types = ValueGrammar(lark, root, strict), ValueTypes(root)

    def member(self, key: str, schema: Any) -> str | None:
        if ">" in key:
            raise SchemaError(f"a parameter's name cannot contain '>': {key!r:.80}")
        value = self._parameter(schema, self._types.of(key))
        return value and f"{_opening(key)} {value}"

    def other_member(self, listed: list[str], schema: Any) -> str | None:
        # A key that only another branch of a union lists has other types.
        others = [key for each in self._types.objects for key in each.get("properties", ())]
        key = self.key_except(rf"{VALUE_OPEN}[^<>\n]+>\n", list(map(_opening, listed + others)))
        value = self._parameter(schema, self._types.of(None))
        return value and f"{key} {value}"

    def _parameter(self, schema: Any, read_as: ValueType) -> str | None:
        """Returns the rule for a value and its closing tag. All its texts parse to valid values."""
        found = self.flattener.alternatives(schema)
        end = literal(f"\n{VALUE_CLOSE}\n")
        unconstrained_kinds = {each["type"] for each in found if len(each) == 1}
        if unconstrained_kinds >= read_as.kinds | {"string"}:  # any reading of any text is valid
            return self._text({"type": "string"}, [], end)
        allowed_constants = {
            c for each in found if each["type"] == "string" for c in each.get("enum", ())
        }
        if clash := sorted(filter(read_as.looks_typed, read_as.constants - allowed_constants)):
            raise SchemaError(f"the text {clash[0]!r:.80} has two types in a union")
        # A string must not look like another type, nor may its first line. The lexer is greedy,
        # and would take the newline after a number for a part of the string.
        lookalikes = [
            f"{literal(BRACKETS[kind])} {ANYTHING}"
            if kind in BRACKETS
            else rf'{regex(SPELLINGS[kind])} ("\n" {ANYTHING})?'
            for kind in sorted(read_as.kinds - {"string"})
        ]
        options = []
        for each in found:
            if each["type"] == "string":
                options.append(self._text(each, [] if "enum" in each else lookalikes, end))
                continue
            options.append(f"{self._json.typed(each)} {end}")
            if each["type"] in ("null", "boolean"):  # Qwen3.5's template prints Python's literals
                values = each.get("enum", [None] if each["type"] == "null" else [True, False])
                options += [f"{literal(str(value))} {end}" for value in values]
        return self.lark.rule(" | ".join(options)) if options else None

    def _text(self, alternative: Alternative, lookalikes: list[str], end: str) -> str:
        ends = regex("|".join(each.replace("><", f">{SPACE}*<") for each in VALUE_ENDS))
        tags = [
            f"{ANYTHING} {ends} {ANYTHING}",
            rf'({ANYTHING} "\n")? {literal(VALUE_CLOSE)} {ANYTHING}',
        ]
        text = bare_string(alternative, tags + lookalikes, self.strict)
        return self.lark.terminal(f"({text}) {end}")


def _opening(key: str) -> str:
    return literal(f"{VALUE_OPEN}{key}>\n")


def xml_call_grammar(lark: LarkBuilder, name: str, schema: dict[str, Any], strict: bool) -> str:
    header = literal(f"{FUNCTION_OPEN}{name}>\n")
    return f"{header} {XmlCallGrammar(lark, schema, strict).arguments()} {literal(FUNCTION_CLOSE)}"


FORMAT = ChatFormat(
    "Qwen3.5",
    ReasoningTags("<think>", "</think>", gap="\n\n"),
    ToolCallSyntax(
        CALL_OPEN,
        CALL_CLOSE,
        XmlCallParser,
        xml_call_grammar,
        padding="\n",
        separator="\n",
        # Without "=", which shares a token with the start of the name.
        ends_reasoning=f"{CALL_OPEN}\n<function",
    ),
    stop_tokens=("<|im_end|>",),
)
