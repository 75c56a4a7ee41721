"""Helpers for writing grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

# The grammar fixes JSON's white space, because a small model may otherwise write only white space.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LarkBuilder:
    """Collects the rules of one grammar."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the id of each of the format's tags that is a single token."""
        self._token_ids = token_ids
        self._rules: dict[str, str] = {}

    def tag(self, text: str) -> str:
        """Returns the expression for a tag: its id if it is a single token, or else its text."""
        return f"<[{self._token_ids[text]}]>" if text in self._token_ids else literal(text)

    def rule(self, expression: str, name: str | None = None) -> str:
        """Adds a rule and returns its name. A recursive rule needs a `name` to refer to itself."""
        name = name or f"rule_{len(self._rules)}"
        self._rules[name] = expression
        return name

    def build(self, start: str) -> str:
        """Returns the grammar that matches the expression `start`."""
        rules = {"start": start} | self._rules
        return "\n".join(f"{name}: {expression}" for name, expression in rules.items())


def literal(text: str) -> str:
    """Returns the expression that matches exactly `text`."""
    return json.dumps(text)


def json_value(schema: Mapping[str, Any], lenient: bool = False) -> str:
    """Returns the expression for JSON of a schema. `lenient` ignores unsupported keywords."""
    return "%json " + json.dumps({**schema, "x-guidance": JSON_LAYOUT | {"lenient": lenient}})
