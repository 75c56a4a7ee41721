"""The format of Gemma 4: a channel for reasoning, and calls in a syntax like JSON.

    <|channel>thought
    REASONING<channel|><|tool_call>call:NAME{city:<|"|>Bern<|"|>,days:[1,2]}<tool_call|>

Keys are bare, and a string lies between two quote tokens, without escapes.
"""

import re
from typing import Any

from vlm_server.chat_formats.base import ChatFormat, ReasoningTags, Schemas, ToolCallSyntax
from vlm_server.chat_formats.lark import LarkBuilder, literal
from vlm_server.chat_formats.schemas import Alternative, SchemaError
from vlm_server.chat_formats.strings import ANYTHING, bare_string
from vlm_server.chat_formats.translating import TranslatingParser, as_json, quoted
from vlm_server.chat_formats.values import ValueGrammar

CALL_OPEN, CALL_CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
BEFORE_NAME = "call:"
# The keys that the grammar leaves bare. It puts any other between quotes.
BARE_KEY = r'[^\s\x00-\x1f:,{}\[\]<"](?:[^\x00-\x1f:,{}<"]*[^\s\x00-\x1f:,{}<"])?'
CLOSERS = {"{": "}", "[": "]"}
CONTROL = re.compile(r"[\x00-\x1f]")


class GemmaCallParser(TranslatingParser):
    before_name, after_name = BEFORE_NAME, "{"

    def __init__(self, index: int, schemas: Schemas, is_constrained: bool) -> None:
        super().__init__(index, schemas, is_constrained)
        self._read = self._read_structure
        self._held = ""  # the text since the last delimiter, or what may be the start of a quote
        self._closers = ["}"]  # for each open bracket; emptied if the call is malformed
        self._is_first = True  # whether the innermost bracket has no value yet
        self._quoted_key: str | None = None
        self.write("{")

    def read(self, character: str) -> bool:
        self._held += character
        is_quoted = self._read in (self._read_string, self._read_quoted_key)
        if not is_quoted and self._held.endswith(CALL_CLOSE):
            return True
        if self._closers:
            self._read()
        return False

    @property
    def _in_object(self) -> bool:
        return self._closers[-1] == "}"

    def _read_structure(self) -> None:
        if self._held.endswith(QUOTE):
            before, self._held = self._held.removesuffix(QUOTE), ""
            if self._in_object and self._quoted_key is None and not before.strip():
                self._read = self._read_quoted_key
            elif self._begin_value(before, '"'):
                self._read = self._read_string
            return
        if (delimiter := self._held[-1]) not in ',{}[]"':
            return
        before = self._held[:-1].strip()
        if delimiter == '"':
            if not before or before.endswith(":"):
                self._read = self._read_json_string
            return
        if self._in_object and before and ":" not in before:
            return  # a key such as "filter[name]" may contain delimiters
        self._held = ""
        if delimiter in CLOSERS:
            if self._begin_value(before, delimiter):
                self._closers.append(CLOSERS[delimiter])
                self._is_first = True
            return
        has_value = before or self._quoted_key is not None
        if (has_value and not self._write_bare_value(before)) or delimiter == ",":
            return
        if delimiter == self._closers.pop():
            self.write(delimiter)
            self._is_first = False
        else:
            self._closers = []

    def _write_bare_value(self, text: str) -> bool:
        """Writes a number or another literal. Other text is a string that lacks its quotes."""
        key, colon, value = text.rpartition(":") if self._in_object else ("", "", text)
        if self._in_object and (as_json(value) is None or self._runs_past_a_parameter(key)):
            key, colon, value = text.partition(":")
        value = value.strip()
        escaped = CONTROL.sub(lambda match: quoted(match[0])[1:-1], value)
        return self._begin_value(key + colon, as_json(escaped) or quoted(value))

    def _runs_past_a_parameter(self, key: str) -> bool:
        """Whether `key` is a parameter's name and the start of its value, as in `at:12:30`."""
        names = (self.schemas.get(self.name or "") or {}).get("properties")
        if len(self._closers) > 1 or not isinstance(names, dict):
            return False
        return key not in names and key.partition(":")[0] in names

    def _begin_value(self, before: str, start: str) -> bool:
        """Writes a value's key and `start`. Returns False if the text `before` it is malformed."""
        before, key = before.strip(), ""
        if not (before.endswith(":") if self._in_object else not before):
            self._closers = []
            return False
        if self._in_object:
            bare = before[:-1].strip().strip('"')
            key = quoted(bare if self._quoted_key is None else self._quoted_key) + ": "
        self.write(f"{'' if self._is_first else ', '}{key}{start}")
        self._is_first, self._quoted_key = False, None
        return True

    def _read_json_string(self) -> None:
        """Holds a string that the model has put in JSON's quotes, with any delimiters in it."""
        if self._held.endswith('"'):
            backslashes = len(self._held) - 1 - len(self._held[:-1].rstrip("\\"))
            if backslashes % 2 == 0:
                self._read = self._read_structure

    def _read_quoted_key(self) -> None:
        if self._held.endswith(QUOTE):
            self._quoted_key = self._held.removesuffix(QUOTE)
            self._read, self._held = self._read_structure, ""

    def _read_string(self) -> None:
        while not QUOTE.startswith(self._held):
            self.write_escaped(self._held[0])
            self._held = self._held[1:]
        if self._held == QUOTE:
            self.write('"')
            self._read, self._held = self._read_structure, ""


class GemmaValueGrammar(ValueGrammar):
    comma = literal(",")

    def typed(self, alternative: Alternative) -> str:
        expression = super().typed(alternative)
        # The first published template prints Python's literal.
        return f'({expression} | "None")' if alternative["type"] == "null" else expression

    def string(self, alternative: Alternative) -> str:
        # The parser reads text, so it would end the string at a quote in ordinary tokens too.
        has_quote = f"{ANYTHING} {literal(QUOTE)} {ANYTHING}"
        return self._quoted(self.lark.terminal(bare_string(alternative, [has_quote], self.strict)))

    def member(self, key: str, schema: Any) -> str | None:
        if QUOTE in key:
            raise SchemaError(f"a key cannot contain the quote token: {key!r:.80}")
        is_bare = re.fullmatch(BARE_KEY, key)
        written = literal(f"{key}:") if is_bare else f'{self._quoted(literal(key))} ":"'
        value = self.value(schema)
        return value and f"{written} {value}"

    def other_member(self, listed: list[str], schema: Any) -> str | None:
        key = self.key_except(f"{BARE_KEY}:", [literal(f"{key}:") for key in listed])
        value = self.value(schema)
        return value and f"{key} {value}"

    def _quoted(self, expression: str) -> str:
        return f"{self.lark.tag(QUOTE)} {expression} {self.lark.tag(QUOTE)}"


def gemma_call_grammar(lark: LarkBuilder, name: str, schema: dict[str, Any], strict: bool) -> str:
    header = literal(f"{BEFORE_NAME}{name}{{")
    return f'{header} {GemmaValueGrammar(lark, schema, strict).arguments()} "}}"'


FORMAT = ChatFormat(
    "Gemma 4",
    ReasoningTags("<|channel>", "<channel|>", label="thought\n", recurs=True),
    ToolCallSyntax(
        CALL_OPEN,
        CALL_CLOSE,
        GemmaCallParser,
        gemma_call_grammar,
        inner_tags=(QUOTE,),
        ends_reasoning=f"{CALL_OPEN}call",
    ),
    # After its calls the model opens their results, which are part of its own turn.
    stop_tokens=("<eos>", "<turn|>", "<|tool_response>"),
)
