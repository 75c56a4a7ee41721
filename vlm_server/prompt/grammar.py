"""Writes the grammars that structured output and enforced tool calls follow, and tries them.

This runs in a worker process.
"""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark
from pydantic_core import from_json

from vlm_server.engine.guide import Grammars
from vlm_server.output.tool_call import CALL_CLOSE, CALL_OPEN
from vlm_server.types.errors import RequestError

MAX_CHARACTERS = 1_000_000
KINDS = ("json", "json_object", "regex", "choice", "grammar")
# With free white space, a small model can write nothing else until its tokens run out.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def for_output(grammars: Grammars, wanted: Mapping[str, Any], param: str) -> str:
    """From vLLM's `structured_outputs`."""
    given = {key: value for key, value in wanted.items() if value not in (None, False)}
    given.pop("disable_any_whitespace", None)  # LAYOUT always does
    if len(given) != 1 or (kind := next(iter(given))) not in KINDS:
        raise RequestError(f"takes exactly one of {', '.join(KINDS)}", param)
    value = given[kind]
    if kind in ("json", "json_object"):
        schema = value if kind == "json" else {"type": "object"}
        return _checked(grammars, f"start: {_json_rule(schema, param)}", param)
    if kind == "choice":
        if not (value and isinstance(value, list) and all(isinstance(one, str) for one in value)):
            raise RequestError("choice must be a list of strings", param)
        return _checked(grammars, "start: " + " | ".join(map(_literal, value)), param)
    if not isinstance(value, str) or (not value.isascii() and _has_surrogates(value)):
        raise RequestError(f"{kind} must be text", param)
    _check_size(value, param)
    try:
        grammar = LLMatcher.grammar_from_regex(value) if kind == "regex" else any_to_lark(value)
    except Exception as error:  # the converter of GBNF raises nothing narrower
        raise RequestError(f"the grammar does not parse: {str(error)[:200]}", param) from None
    return _checked(grammars, grammar, param)


def for_calls(
    grammars: Grammars,
    schemas: Mapping[str, Any],
    several: bool,
    tag_ids: Mapping[str, int | None],
    otherwise: Any = None,
) -> str:
    """Calls of the named functions, or else JSON of the schema `otherwise`."""
    opening, closing = (  # a tag that is a token of its own is matched by its id alone
        _literal(tag) if tag_ids[tag] is None else f"<[{tag_ids[tag]}]>"
        for tag in (CALL_OPEN, CALL_CLOSE)
    )
    start = 'call ("\\n" call)*' if several else "call"
    rules = [f"start: {start}" + (" | other" if otherwise is not None else "")]
    bodies = " | ".join(f"body_{number}" for number in range(len(schemas)))
    rules.append(f'call: {opening} "\\n" ({bodies}) "}}\\n" {closing}')
    for number, (name, schema) in enumerate(schemas.items()):
        header = _literal(f'{{"name": "{name}", "arguments": ')
        arguments = _json_rule(
            (schema or {"additionalProperties": False}) | {"type": "object"}, "tools"
        )
        rules += [f"body_{number}: {header} json_{number}", f"json_{number}: {arguments}"]
    if otherwise is not None:
        rules.append(f"other: {_json_rule(otherwise, 'response_format')}")
    return _checked(grammars, "\n".join(rules), "tools")


def _json_rule(schema: Any, param: str) -> str:
    try:
        schema = from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema
    except (ValueError, TypeError) as error:
        raise RequestError(f"the schema is not valid JSON: {error}", param) from None
    if not isinstance(schema, dict):
        raise RequestError("the schema must be a JSON object", param)
    return "%json " + json.dumps(schema | {"x-guidance": LAYOUT})


def _literal(text: str) -> str:
    return json.dumps(text)


def _has_surrogates(text: str) -> bool:
    return text.encode(errors="ignore").decode() != text


def _check_size(grammar: str, param: str) -> None:
    if len(grammar) > MAX_CHARACTERS:
        raise RequestError(f"is longer than {MAX_CHARACTERS:,} characters", param)


def _checked(grammars: Grammars, grammar: str, param: str) -> str:
    """It is taken as far as its first mask, just as the engine will take it."""
    _check_size(grammar, param)
    if (compiled := grammars.compile(grammar)) is None:
        raise RequestError("is not supported with this model's tokenizer", param)
    compiled.matcher.compute_bitmask()
    if error := compiled.matcher.get_error():
        # The rest quotes the grammar, which is ours and not what the user wrote.
        lines = error.partition("<state>")[0].splitlines()
        cause = " ".join(line for line in lines if not line.startswith(" "))
        raise RequestError(f"is not supported: {cause[:300]}", param)
    return grammar
