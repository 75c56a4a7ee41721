"""Writes the grammars that structured output and enforced tool calls follow."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from vlm_server.output.tool_call import CALL_CLOSE, CALL_OPEN
from vlm_server.types.errors import RequestError

MAX_CHARACTERS = 1_000_000
KINDS = ("json", "json_object", "regex", "choice", "grammar")
# With free white space, a small model can write nothing else until its tokens run out.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def for_output(wanted: Mapping[str, Any], param: str) -> str:
    """From vLLM's `structured_outputs`."""
    given = {key: value for key, value in wanted.items() if value not in (None, False)}
    given.pop("disable_any_whitespace", None)  # LAYOUT always does
    if len(given) != 1 or (kind := next(iter(given))) not in KINDS:
        raise RequestError(f"takes exactly one of {', '.join(KINDS)}", param)
    value = given[kind]
    if kind in ("json", "json_object"):
        schema = value if kind == "json" else {"type": "object"}
        return _checked(f"start: {_json_rule(schema, param)}", param)
    if kind == "choice":
        if not (value and isinstance(value, list) and all(isinstance(one, str) for one in value)):
            raise RequestError("choice must be a list of strings", param)
        return _checked("start: " + " | ".join(map(_literal, value)), param)
    if not isinstance(value, str) or (not value.isascii() and _has_surrogates(value)):
        raise RequestError(f"{kind} must be text", param)
    _check_size(value, param)
    try:
        grammar = LLMatcher.grammar_from_regex(value) if kind == "regex" else any_to_lark(value)
    except Exception as error:  # the converter of GBNF raises nothing narrower
        raise RequestError(f"the grammar does not parse: {str(error)[:200]}", param) from None
    return _checked(grammar, param)


def for_calls(
    schemas: Mapping[str, Any],
    several: bool,
    token_id: Callable[[str], int | None],
    otherwise: Any = None,
) -> str:
    """Calls of the named functions, or else JSON of the schema `otherwise`."""

    def written(tag: Callable[[str], str]) -> str:
        start = 'call ("\\n" call)*' if several else "call"
        rules = [f"start: {start}" + (" | other" if otherwise is not None else "")]
        bodies = " | ".join(f"body_{number}" for number in range(len(schemas)))
        rules.append(f'call: {tag(CALL_OPEN)} "\\n" ({bodies}) "}}\\n" {tag(CALL_CLOSE)}')
        for number, (name, schema) in enumerate(schemas.items()):
            header = _literal(f'{{"name": "{name}", "arguments": ')
            arguments = _json_rule(
                (schema or {"additionalProperties": False}) | {"type": "object"}, "tools"
            )
            rules += [f"body_{number}: {header} json_{number}", f"json_{number}: {arguments}"]
        if otherwise is not None:
            rules.append(f"other: {_json_rule(otherwise, 'response_format')}")
        return "\n".join(rules)

    _checked(written(_literal), "tools")
    # A tag that is a token of its own is matched by its id alone, which takes a tokenizer to check.
    return written(lambda tag: _literal(tag) if token_id(tag) is None else f"<[{token_id(tag)}]>")


def _json_rule(schema: Any, param: str) -> str:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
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


def _checked(grammar: str, param: str) -> str:
    _check_size(grammar, param)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        # Indented lines quote the grammar, which is ours and not what the user wrote.
        cause = " ".join(line for line in messages[0].splitlines() if not line.startswith(" "))
        raise RequestError(f"is not supported: {cause[:300]}", param)
    return grammar
