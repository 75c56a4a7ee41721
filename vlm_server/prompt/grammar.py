"""Builds and validates the llguidance grammars for structured output and tool calls.

These functions run in a worker process, because a grammar can crash or stall llguidance.
"""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark
from pydantic_core import from_json

from vlm_server.chat_formats.base import Schemas, ToolCallSyntax
from vlm_server.chat_formats.lark import LarkBuilder, json_value, literal
from vlm_server.chat_formats.schemas import SchemaError
from vlm_server.engine.masks import GrammarCompiler
from vlm_server.output.restore import Spelling, label_spellings
from vlm_server.types.errors import RequestError

MAX_CHARACTERS = 1_000_000
KINDS = ("json", "json_object", "regex", "choice", "grammar")
ANY_OBJECT = {"type": "object"}
NO_PARAMETERS = {"additionalProperties": False}


class Functions(NamedTuple):
    """The functions that a request may call, and the syntax in which the model calls them."""

    syntax: ToolCallSyntax
    tag_ids: Mapping[str, int]
    schemas: Schemas
    strict: Collection[str]


def for_output(
    compiler: GrammarCompiler, structured: Mapping[str, Any], param: str
) -> tuple[str, Spelling]:
    """Builds the grammar for vLLM's `structured_outputs`.

    Many models begin an answer with a space. Banning it would force tokens that the model finds
    unlikely, so every grammar allows one, and the output processor drops it.
    """
    given = {key: value for key, value in structured.items() if value not in (None, False)}
    given.pop("disable_any_whitespace", None)  # white space is always fixed
    if len(given) != 1 or (kind := next(iter(given))) not in KINDS:
        raise RequestError(f"takes exactly one of {', '.join(KINDS)}", param)
    value = given[kind]
    if kind in ("json", "json_object"):
        rule = _json_rule(value if kind == "json" else ANY_OBJECT, param)
        return _checked(compiler, f'start: " "? {rule}', param), Spelling(leading_space=True)
    if kind == "choice":
        if not (value and isinstance(value, list) and all(isinstance(one, str) for one in value)):
            raise RequestError("choice must be a list of strings", param)
        _check_size(" | ".join(map(literal, value)), param)
        labels = label_spellings(value)
        grammar = f'start: LABEL\nLABEL: " "? ({" | ".join(map(literal, labels))})'
        return _compiled(compiler, grammar, param), Spelling(True, labels)
    if not isinstance(value, str) or (not value.isascii() and _has_surrogates(value)):
        raise RequestError(f"{kind} must be text", param)
    _check_size(value, param)
    try:
        grammar = LLMatcher.grammar_from_regex(value) if kind == "regex" else any_to_lark(value)
    except Exception as error:  # the GBNF converter raises plain Exception
        raise RequestError(f"the grammar does not parse: {str(error)[:200]}", param) from None
    if _may_begin_with_space(compiler, _checked(compiler, grammar, param)):
        return grammar, Spelling()
    return _compiled(compiler, _after_optional_space(grammar), param), Spelling(leading_space=True)


def for_calls(
    compiler: GrammarCompiler, functions: Functions, parallel: bool, answer_schema: Any = None
) -> str:
    """Builds the grammar of an output that is tool calls, or JSON of `answer_schema`."""
    syntax = functions.syntax
    other = "" if answer_schema is None else f" | {_json_rule(answer_schema, 'response_format')}"

    def start(lark: LarkBuilder, body: str) -> str:
        padding, separator = (literal(s) if s else "" for s in (syntax.padding, syntax.separator))
        opening, closing = lark.tag(syntax.open), lark.tag(syntax.close)
        call = lark.rule(f"{opening} {padding} {body} {padding} {closing}")
        calls = f"{call} ({separator} {call})*" if parallel else call
        return f'" "? ({calls}{other})'

    return _call_grammar(compiler, functions, start)


def for_open_call(compiler: GrammarCompiler, functions: Functions) -> str:
    """Builds the grammar of the rest of a call that the model has opened by itself.

    It enforces the functions' names, and the schemas of the strict functions only.
    """
    syntax, _, schemas, strict = functions

    def start(lark: LarkBuilder, body: str) -> str:
        padding = f"{literal(syntax.padding)}?" if syntax.padding else ""
        return f"{padding} {body} {padding} ({lark.tag(syntax.close)} | {literal(syntax.close)})"

    enforced = {name: schema if name in strict else ANY_OBJECT for name, schema in schemas.items()}
    return _call_grammar(compiler, functions._replace(schemas=enforced), start)


def _call_grammar(
    compiler: GrammarCompiler, functions: Functions, start: Callable[[LarkBuilder, str], str]
) -> str:
    """Builds a grammar with `start`, which gets the rule for any one function and its arguments.

    If a function's schema does not compile, a strict function raises RequestError, and a non-strict
    function accepts any JSON object as its arguments.
    """
    syntax, tag_ids, given, strict = functions
    schemas = {name: (schema or NO_PARAMETERS) | ANY_OBJECT for name, schema in given.items()}

    def build(names: Collection[str]) -> str:
        lark = LarkBuilder(tag_ids)
        bodies = [lark.rule(syntax.grammar(lark, n, schemas[n], n in strict)) for n in names]
        return lark.build(start(lark, lark.rule(" | ".join(bodies))))

    def error_in(names: Collection[str]) -> str | None:
        try:
            grammar = build(names)
        except SchemaError as error:
            return f"is not supported: {error}"
        except RecursionError:
            return "is not supported: it nests too deeply"
        _check_size(grammar, "tools")
        return _compile_error(compiler, grammar)

    if not error_in(schemas):
        return build(schemas)
    for name in schemas:
        if (error := error_in([name])) and name in strict:
            raise RequestError(f"the schema of the strict tool {name!r} {error}", "tools")
        if error:
            schemas[name] = dict(ANY_OBJECT)
    return _checked(compiler, build(schemas), "tools")


def _may_begin_with_space(compiler: GrammarCompiler, grammar: str) -> bool:
    compiled = compiler.compile(grammar)
    assert compiled is not None
    return compiled.matcher.validate_tokens(compiled.tokenizer.greedy_tokenize(" ")) > 0


def _after_optional_space(grammar: str) -> str:
    """Allows a space before a grammar, given as Lark or as llguidance's JSON list of grammars."""
    is_list = grammar.lstrip().startswith("{")
    first, *others = json.loads(grammar)["grammars"] if is_list else [{"lark_grammar": grammar}]
    name = first.get("name") or "answer"
    start = {"name": "after_optional_space", "lark_grammar": f'start: " "? @{name}'}
    return json.dumps({"grammars": [start, first | {"name": name}, *others]})


def _json_rule(schema: Any, param: str) -> str:
    """Returns the expression for JSON of a schema, which may be given as a string."""
    try:
        schema = from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema
    except (ValueError, TypeError) as error:
        raise RequestError(f"the schema is not valid JSON: {error}", param) from None
    if not isinstance(schema, dict):
        raise RequestError("the schema must be a JSON object", param)
    return json_value(schema)


def _has_surrogates(text: str) -> bool:
    return text.encode(errors="ignore").decode() != text


def _check_size(grammar: str, param: str) -> None:
    if len(grammar) > MAX_CHARACTERS:
        raise RequestError(f"is longer than {MAX_CHARACTERS:,} characters", param)


def _checked(compiler: GrammarCompiler, grammar: str, param: str) -> str:
    _check_size(grammar, param)
    return _compiled(compiler, grammar, param)


def _compiled(compiler: GrammarCompiler, grammar: str, param: str) -> str:
    if error := _compile_error(compiler, grammar):
        raise RequestError(error, param)
    return grammar


def _compile_error(compiler: GrammarCompiler, grammar: str) -> str | None:
    """Compiles the grammar and computes its first mask, as the engine will. Returns any error."""
    if (compiled := compiler.compile(grammar)) is None:
        return "is not supported with this model's tokenizer"
    compiled.matcher.compute_bitmask()
    if not (error := compiled.matcher.get_error()):
        return None
    # The rest of the message quotes our generated grammar, which the user did not write.
    lines = error.partition("<state>")[0].splitlines()
    cause = " ".join(line for line in lines if not line.startswith(" "))
    return f"is not supported: {cause[:300]}"
