"""Writes the grammar of a JSON schema's values, in JSON or in a syntax of the same structure."""

import json
from itertools import takewhile
from typing import Any

from vlm_server.chat_formats.lark import MAX_REPEATS, LarkBuilder, json_value, literal, regex
from vlm_server.chat_formats.schemas import Alternative, Flattener, SchemaError, property_of

MAX_UNORDERED = 64  # the parameter of an llguidance rule has this many bits


class ValueGrammar:
    """The grammar of JSON. A subclass may spell strings, keys and commas in another way."""

    comma = literal(", ")

    def __init__(self, lark: LarkBuilder, root: dict[str, Any], strict: bool) -> None:
        self.lark, self.root, self.strict = lark, root, strict
        self.flattener = Flattener(root, strict)
        self._rules: dict[str, str] = {}  # by schema, which also ends the recursion of a $ref

    def arguments(self) -> str:
        """Returns the expression for the members of the root, which is an object."""
        found = [
            each for each in self.flattener.alternatives(self.root) if each["type"] == "object"
        ]
        if not found:
            raise SchemaError("no object is valid")
        return self.lark.rule(" | ".join(map(self.members, found)))

    def value(self, schema: Any) -> str | None:
        """Returns the rule for a schema's values, or None if it has none."""
        if (key := json.dumps(schema)) not in self._rules:
            if not (alternatives := self.flattener.alternatives(schema)):
                return None
            name = self._rules[key] = self.lark.rule("")
            self.lark.rule(" | ".join(map(self.typed, alternatives)), name)
        return self._rules[key]

    def typed(self, alternative: Alternative) -> str:
        if alternative["type"] == "object":
            return f'"{{" {self.members(alternative)} "}}"'
        if alternative["type"] == "array":
            return f'"[" {self._items(alternative)} "]"'
        if alternative["type"] == "string":
            return self.string(alternative)
        return self._json_scalar(alternative)

    def string(self, alternative: Alternative) -> str:
        return self._json_scalar(alternative)

    def member(self, key: str, schema: Any) -> str | None:
        """Returns the expression for a key and its value, or None if no value is valid."""
        value = self.value(schema)
        return value and f"{_json_key(key)} {value}"

    def other_member(self, listed: list[str], schema: Any) -> str | None:
        """Like `member`, for any key that is not in `listed`."""
        value = self.value(schema)
        key = self.key_except(r'"[^"\\\x00-\x1f]*": ', list(map(_json_key, listed)))
        return value and f"{key} {value}"

    def key_except(self, pattern: str, literals: list[str]) -> str:
        excluded = f" & ~({' | '.join(literals)})" if literals else ""
        return self.lark.terminal(regex(pattern) + excluded)

    def members(self, alternative: Alternative) -> str:
        """Returns the rule for an object's members.

        They may come in any order. Gemma sorts them by key, and a fixed order would make a model
        skip the optional ones that it meant to write later.
        """
        names = dict.fromkeys(alternative.get("required", ()))
        keys = list(dict.fromkeys([*names, *alternative.get("properties", ())]))
        required, optional = list[str](), list[str]()
        for key in keys:
            if member := self.member(key, property_of(alternative, key)):
                (required if key in names else optional).append(member)
            elif key in names:
                raise SchemaError(f"no value of the required property {key!r:.80} is valid")
        # A rule can track only so many members. Further required ones come first, in order, and
        # further optional ones come last.
        first, required = required[:-MAX_UNORDERED], required[-MAX_UNORDERED:]
        num_optional = MAX_UNORDERED - len(required)
        optional, last = optional[:num_optional], optional[num_optional:]
        # A key that no schema describes is of no use to a function that lists its parameters.
        other_schema = alternative.get("additionalProperties", not keys)
        last += filter(None, [self.other_member(keys, other_schema)])

        other = last and self.lark.rule(" | ".join(last))
        others = f"({self.comma} {other})*" if other else ""
        options = [] if required else ['""', *([f"{other} {others}"] if other else [])]
        if required or optional:
            leading = "".join(f"{member} {self.comma} " for member in first)
            options.append(f"{leading}{self._any_order(required, optional)} {others}")
        return self.lark.rule(" | ".join(options))

    def _any_order(self, required: list[str], optional: list[str]) -> str:
        """Matches one or more members, none twice. Bit n of the parameter marks member n."""
        members = [*required, *optional]
        rest = self.lark.parametric_rule("")
        options = (f"{m} {rest}::set_bit({n}) %if bit_clear({n})" for n, m in enumerate(members))
        one = self.lark.parametric_rule(" | ".join(options))
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        more = f"{self.comma} {one}::_ %if not(is_ones([0:{len(members)}]))"
        self.lark.parametric_rule(f"{end} | {more}", rest)
        return f"{one}::0x0"

    def _items(self, alternative: Alternative) -> str:
        low = alternative.get("minItems", 0)
        high = min(alternative.get("maxItems", MAX_REPEATS), MAX_REPEATS)
        prefix = alternative.get("prefixItems", [])[:high]
        leading = list(takewhile(bool, map(self.value, prefix)))
        has_rest = len(leading) == len(prefix) < high
        rest = self.value(alternative.get("items", True)) if has_rest else None
        if low > (high if rest else len(leading)):
            raise SchemaError(f"no array of {low} items is valid")
        expression = ""
        if rest:
            leading = leading or [rest]  # the first item has no comma
            min_more, max_more = max(0, low - len(leading)), high - len(leading)
            if max_more:
                expression = (
                    f"({self.comma} {rest}){{{min_more},{max_more if high < MAX_REPEATS else ''}}}"
                )
        for index in reversed(range(len(leading))):
            rule = self.lark.rule(f"{self.comma if index else ''} {leading[index]} {expression}")
            expression = rule if index < low else f"{rule}?"
        return expression

    def _json_scalar(self, alternative: Alternative) -> str:
        return self.lark.shared_rule(json_value(alternative, lenient=not self.strict))


def _json_key(key: str) -> str:
    return literal(json.dumps(key, ensure_ascii=False) + ": ")
