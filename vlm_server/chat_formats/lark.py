"""Helpers for writing grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

# The grammar fixes JSON's white space, because a small model may otherwise write only white space.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_REPEATS = 1 << 24  # no output is this long, so a larger bound is left out


class LarkBuilder:
    """Collects the rules of one grammar."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the id of each of the format's tags that is a single token."""
        self._token_ids = token_ids
        self._rules: dict[str, str] = {}
        self._names: dict[str, str] = {}  # of the terminals and shared rules, by expression

    def tag(self, text: str) -> str:
        """Returns the expression for a tag: its id if it is a single token, or else its text."""
        return f"<[{self._token_ids[text]}]>" if text in self._token_ids else literal(text)

    def rule(self, expression: str, name: str | None = None) -> str:
        """Adds a rule and returns its name. A recursive rule needs a `name` to refer to itself."""
        name = name or f"rule_{len(self._rules)}"
        self._rules[name] = expression
        return name

    def shared_rule(self, expression: str) -> str:
        """Like `rule`, but an expression that is added again gets the same rule."""
        if expression not in self._names:
            self._names[expression] = self.rule(expression)
        return self._names[expression]

    def terminal(self, expression: str) -> str:
        """Adds a terminal, which is one lexeme and may use `&` and `~`, and returns its name."""
        if expression not in self._names:
            self._names[expression] = self.rule(expression, f"TERMINAL_{len(self._rules)}")
        return self._names[expression]

    def parametric_rule(self, expression: str, name: str | None = None) -> str:
        """Like `rule`, for a rule that takes a set of bits and is used as `name::BITS`."""
        name = name or f"rule_{len(self._rules)}"
        self._rules[f"{name}::_"] = expression
        return name

    def build(self, start: str) -> str:
        """Returns the grammar that matches the expression `start`."""
        rules = {"start": start} | self._rules
        return "\n".join(f"{name}: {expression}" for name, expression in rules.items())


def literal(text: str) -> str:
    """Returns the expression that matches exactly `text`."""
    return json.dumps(text)


def regex(pattern: str) -> str:
    """Returns the expression for a regex that has no line breaks and no escaped slashes."""
    return "/" + pattern.replace("/", r"\/") + "/"


def json_value(schema: Mapping[str, Any], lenient: bool = False) -> str:
    """Returns the expression for JSON of a schema. `lenient` ignores unsupported keywords."""
    return "%json " + json.dumps({**schema, "x-guidance": JSON_LAYOUT | {"lenient": lenient}})
