"""Builds and validates the llguidance grammars for structured output and tool calls.

These functions run in a worker process, because a grammar can crash or stall llguidance.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark
from pydantic_core import from_json

from vlm_server.engine.masks import GrammarCompiler
from vlm_server.output.restore import Spelling, label_spellings
from vlm_server.output.tool_call import CALL_CLOSE, CALL_OPEN
from vlm_server.types.errors import RequestError

MAX_CHARACTERS = 1_000_000
KINDS = ("json", "json_object", "regex", "choice", "grammar")
# With free white space, a small model can write nothing else until its tokens run out.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"type": "object"}


def for_output(
    grammars: GrammarCompiler, wanted: Mapping[str, Any], param: str
) -> tuple[str, Spelling]:
    """Builds the grammar for vLLM's `structured_outputs`.

    Many models begin an answer with a space. Banning it would force tokens that the model finds
    unlikely, so every grammar allows one, and the output processor drops it.
    """
    given = {key: value for key, value in wanted.items() if value not in (None, False)}
    given.pop("disable_any_whitespace", None)  # white space is always fixed
    if len(given) != 1 or (kind := next(iter(given))) not in KINDS:
        raise RequestError(f"takes exactly one of {', '.join(KINDS)}", param)
    value = given[kind]
    if kind in ("json", "json_object"):
        rule = _json_rule(value if kind == "json" else ANY_OBJECT, param)
        return _checked(grammars, f'start: " "? {rule}', param), Spelling(leading_space=True)
    if kind == "choice":
        if not (value and isinstance(value, list) and all(isinstance(one, str) for one in value)):
            raise RequestError("choice must be a list of strings", param)
        _check_size(" | ".join(map(_literal, value)), param)
        labels = label_spellings(value)
        grammar = f'start: LABEL\nLABEL: " "? ({" | ".join(map(_literal, labels))})'
        return _compiled(grammars, grammar, param), Spelling(True, labels)
    if not isinstance(value, str) or (not value.isascii() and _has_surrogates(value)):
        raise RequestError(f"{kind} must be text", param)
    _check_size(value, param)
    try:
        grammar = LLMatcher.grammar_from_regex(value) if kind == "regex" else any_to_lark(value)
    except Exception as error:  # the converter of GBNF raises nothing narrower
        raise RequestError(f"the grammar does not parse: {str(error)[:200]}", param) from None
    if _may_begin_with_space(grammars, _checked(grammars, grammar, param)):
        return grammar, Spelling()
    return _compiled(grammars, _after_optional_space(grammar), param), Spelling(leading_space=True)


def for_calls(
    grammars: GrammarCompiler,
    schemas: Mapping[str, Any],
    strict: Collection[str],
    several: bool,
    tag_ids: Mapping[str, int | None],
    otherwise: Any = None,
) -> str:
    """Calls of the named functions, or else JSON of the schema `otherwise`."""
    opening, closing = (_tag(tag, tag_ids) for tag in (CALL_OPEN, CALL_CLOSE))
    calls = 'call ("\\n" call)*' if several else "call"
    other = "" if otherwise is None else f" | {_json_rule(otherwise, 'response_format')}"
    frame = f'start: " "? ({calls}{other})\ncall: {opening} "\\n" body "}}\\n" {closing}'
    return _with_bodies(grammars, frame, schemas, strict)


def for_open_call(
    grammars: GrammarCompiler,
    schemas: Mapping[str, Any],
    strict: Collection[str],
    tag_ids: Mapping[str, int | None],
) -> str:
    """The rest of a call that the model has opened. Only strict functions' schemas are enforced."""
    closing = f"{_tag(CALL_CLOSE, tag_ids)} | {_literal(CALL_CLOSE)}"
    frame = f'start: "\\n"? body "}}" "\\n"? ({closing})'
    enforced = {name: schema if name in strict else ANY_OBJECT for name, schema in schemas.items()}
    return _with_bodies(grammars, frame, enforced, strict)


def _with_bodies(
    grammars: GrammarCompiler, frame: str, schemas: Mapping[str, Any], strict: Collection[str]
) -> str:
    """Adds the rule `body` to `frame`: a function's name and its arguments.

    A function that is not strict is held to as much of its schema as can be enforced.
    """
    arguments = {
        name: _json_rule(
            (schema or {"additionalProperties": False}) | ANY_OBJECT, "tools", name not in strict
        )
        for name, schema in schemas.items()
    }

    def grammar() -> str:
        rules = [frame, "body: " + " | ".join(f"body_{n}" for n in range(len(arguments)))]
        for number, (name, rule) in enumerate(arguments.items()):
            header = _literal(f'{{"name": "{name}", "arguments": ')
            rules += [f"body_{number}: {header} json_{number}", f"json_{number}: {rule}"]
        return "\n".join(rules)

    _check_size(grammar(), "tools")
    if not _fault(grammars, grammar()):
        return grammar()
    for name, rule in arguments.items():
        if (fault := _fault(grammars, f"start: {rule}")) and name in strict:
            raise RequestError(f"the schema of the strict tool {name!r} {fault}", "tools")
        if fault:
            arguments[name] = _json_rule(ANY_OBJECT, "tools")
    return _compiled(grammars, grammar(), "tools")


def _tag(tag: str, tag_ids: Mapping[str, int | None]) -> str:
    """A tag that is a token of its own is matched by its id alone."""
    return _literal(tag) if tag_ids[tag] is None else f"<[{tag_ids[tag]}]>"


def _may_begin_with_space(grammars: GrammarCompiler, grammar: str) -> bool:
    compiled = grammars.compile(grammar)
    assert compiled is not None
    return compiled.matcher.validate_tokens(compiled.tokenizer.greedy_tokenize(" ")) > 0


def _after_optional_space(grammar: str) -> str:
    """Allows a space before a grammar, given as Lark or as llguidance's JSON list of grammars."""
    is_list = grammar.lstrip().startswith("{")
    first, *others = json.loads(grammar)["grammars"] if is_list else [{"lark_grammar": grammar}]
    name = first.get("name") or "answer"
    start = {"name": "after_optional_space", "lark_grammar": f'start: " "? @{name}'}
    return json.dumps({"grammars": [start, first | {"name": name}, *others]})


def _json_rule(schema: Any, param: str, lenient: bool = False) -> str:
    """A `lenient` rule passes over the keywords that llguidance lacks."""
    try:
        schema = from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema
    except (ValueError, TypeError) as error:
        raise RequestError(f"the schema is not valid JSON: {error}", param) from None
    if not isinstance(schema, dict):
        raise RequestError("the schema must be a JSON object", param)
    return "%json " + json.dumps(schema | {"x-guidance": LAYOUT | {"lenient": lenient}})


def _literal(text: str) -> str:
    return json.dumps(text)


def _has_surrogates(text: str) -> bool:
    return text.encode(errors="ignore").decode() != text


def _check_size(grammar: str, param: str) -> None:
    if len(grammar) > MAX_CHARACTERS:
        raise RequestError(f"is longer than {MAX_CHARACTERS:,} characters", param)


def _checked(grammars: GrammarCompiler, grammar: str, param: str) -> str:
    _check_size(grammar, param)
    return _compiled(grammars, grammar, param)


def _compiled(grammars: GrammarCompiler, grammar: str, param: str) -> str:
    if fault := _fault(grammars, grammar):
        raise RequestError(fault, param)
    return grammar


def _fault(grammars: GrammarCompiler, grammar: str) -> str | None:
    """Compiles the grammar and computes its first mask, as the engine will. Returns any error."""
    if (compiled := grammars.compile(grammar)) is None:
        return "is not supported with this model's tokenizer"
    compiled.matcher.compute_bitmask()
    if not (error := compiled.matcher.get_error()):
        return None
    # The rest of the message quotes our generated grammar, which the user did not write.
    lines = error.partition("<state>")[0].splitlines()
    cause = " ".join(line for line in lines if not line.startswith(" "))
    return f"is not supported: {cause[:300]}"
