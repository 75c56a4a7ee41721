"""What the grammars of Qwen3.5 and Gemma 4 allow is valid, and what their templates write fits."""

import json
import random
from functools import partial
from types import SimpleNamespace

import jinja2
import numpy as np
import pytest

from call_formats import CALL_MACROS, FORMATS, closed_object, read_calls
from checkpoints import small_tokenizer
from schema_validation import is_valid
from vlm_server.engine.constraints import Constraints
from vlm_server.engine.masks import GrammarCompiler
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.prompt import grammar
from vlm_server.types.errors import RequestError
from vlm_server.types.request import ReasoningSpec

# Tokens that end values, that look like tags, or that look like other types.
PIECES = ["\n</parameter>\n", "</parameter", "</function", "</tool_call", "<parameter=", ">\n"]
PIECES += ['<|"', "|>", "<tool_call|", "null", "None", "true", "True", "-1", "1e3", '["', '{"']
STRING, NULL = {"type": "string"}, {"type": "null"}
DIGIT = {"type": "integer", "minimum": 1, "maximum": 9}
TREE = closed_object("n", n=DIGIT, kids={"type": "array", "items": {"$ref": "#/$defs/v"}})
CAT, DOG = closed_object("is", **{"is": {"const": "cat"}}), closed_object("is", "age", age=DIGIT)
DOG["properties"]["is"] = {"enum": ["dog"]}
# Each schema, and values that its grammar must allow.
VALUES = {
    "string": (STRING, ["", "7", "null", "\n two\n\n", 'é"\\', "a </parameter> <tool_call|> b"]),
    "any": ({}, ["text", "[link", 1.5, None, True, [1, "a"], {"a": {"b c": []}}]),
    "nullable": ({"anyOf": [STRING, NULL]}, ["7", "nullify", None]),
    "bounded or text": ({"anyOf": [DIGIT, STRING | {"minLength": 2}, NULL]}, [7, "07", "7a", None]),
    "types": ({"type": ["boolean", "number", "string"], "minimum": 3}, [False, 3.5, "Truer"]),
    "list or text": ({"type": ["array", "string"], "items": STRING}, ["a", ["</parameter>"]]),
    "enum": ({"enum": ["1", 2, "true", None, "a\nb", [1], {"k": "v"}]}, ["1", 2, "true", [1]]),
    "booleans": ({"const": True}, [True]),
    "long or null": ({"type": ["string", "null"], "minLength": 30, "maxLength": 5000}, ["é" * 30]),
    "length": (STRING | {"minLength": 2, "maxLength": 3}, ["ab", "橋\n橋"]),
    "pattern": (STRING | {"pattern": r"^\d{2}/[a-c]$"}, ["12/b"]),
    "search": (STRING | {"pattern": "[^b]a", "maxLength": 4}, ["xxax"]),
    "date": (STRING | {"format": "date-time"}, ["2024-02-29T23:59:00.5+01:00"]),
    "address": ({"anyOf": [STRING | {"format": f} for f in ("ipv4", "ipv6", "uuid")]}, ["::1"]),
    "multiple": ({"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0}, [15]),
    "items": ({"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3}, [[1, 2, 3]]),
    "tuple": ({"type": "array", "prefixItems": [STRING, DIGIT], "items": False}, [[], ["a", 1]]),
    "map": ({"type": "object", "additionalProperties": DIGIT}, [{}, {"a": 1, "b": 2}]),
    "more keys": (CAT | {"additionalProperties": DIGIT}, [{"is": "cat", "lives": 9}]),
    "recursive": (TREE, [{"n": 1, "kids": [{"kids": [], "n": 2}]}]),
    "tagged": ({"oneOf": [CAT, DOG]}, [{"is": "cat"}, {"age": 3, "is": "dog"}]),
    "both": ({"allOf": [DIGIT, {"enum": [0, 5, "5", 9]}], "maximum": 8}, [5]),
}
ROOTS = {
    name: closed_object("x", x={"$ref": "#/$defs/v"}, y=DIGIT, z=False) | {"$defs": {"v": schema}}
    for name, (schema, _) in VALUES.items()
}
ROOTS["union"] = {"anyOf": [closed_object("a", a=STRING), closed_object("a", "b", a=DIGIT, b=NULL)]}
ROOTS["odd keys"] = closed_object(
    "a:b", "c[d]", " e", **dict.fromkeys(["a:b", "c[d]", " e"], DIGIT)
)
ROOTS["open"] = {"type": "object"}


@pytest.fixture(scope="module", params=FORMATS)
def form(request):
    chat_format = FORMATS[request.param]
    syntax, reasoning = chat_format.tool_calls, chat_format.reasoning
    tags = [*syntax.tags, reasoning.open, reasoning.close]
    tokenizer = small_tokenizer(["<end>", *tags]).backend_tokenizer
    tokenizer.add_tokens(PIECES)
    vocabulary, end = Vocabulary(tokenizer), tokenizer.token_to_id("<end>")
    environment = jinja2.Environment(trim_blocks=True)
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    return SimpleNamespace(
        chat_format=chat_format,
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        end=end,
        compiler=GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), [end]),
        write=environment.from_string(CALL_MACROS[request.param]).module.write,
    )


def functions(form, schema, strict=True):
    syntax = form.chat_format.tool_calls
    tag_ids = form.vocabulary.added_ids(syntax.tags)
    return grammar.Functions(syntax, tag_ids, {"f": schema}, {"f"} if strict else ())


def matcher_for(form, schema, strict=True):
    text = grammar.for_calls(form.compiler, functions(form, schema, strict), parallel=False)
    return form.compiler.compile(text).matcher


def allows(form, matcher, arguments):
    """Writes a call with the template. Only the call's own tags are tokens, as under a grammar."""
    syntax, encode = form.chat_format.tool_calls, form.tokenizer.encode
    body = form.write({"name": "f", "arguments": arguments})[len(syntax.open) : -len(syntax.close)]
    pieces = [syntax.open, *body.replace(syntax.close, syntax.close[:-1] + "\0>").split("\0")]
    ids = [n for piece in [*pieces, syntax.close] for n in encode(piece).ids]
    matcher.reset()
    return matcher.validate_tokens([*ids, form.end]) == len(ids) + 1


def random_walk(form, matcher, rng):
    """Samples an output through the masks, favouring the tokens that delimit values."""
    weights = np.ones(form.tokenizer.get_vocab_size())
    favoured = [*PIECES, *form.chat_format.tool_calls.tags, *'\n>",:{}[]0123 ']
    weights[[form.tokenizer.encode(piece).ids[0] for piece in favoured]] = 40
    matcher.reset()
    token_ids = []
    while len(token_ids) < 300:
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.get_error(), form.vocabulary.text_of(token_ids)
        totals = np.cumsum(weights * bits[: len(weights)])
        token_id = int(np.searchsorted(totals, rng.random() * totals[-1], "right"))
        if token_id == form.end:
            return form.vocabulary.text_of(token_ids).removeprefix(" ")
        matcher.consume_token(token_id)
        token_ids.append(token_id)
    return None


@pytest.mark.parametrize("walks", [8, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ROOTS)
def test_whatever_the_grammar_allows_parses_to_valid_arguments(form, name, walks):
    schema, rng = ROOTS[name], random.Random(walks)
    matcher = matcher_for(form, schema)
    texts = list(filter(None, (random_walk(form, matcher, rng) for _ in range(walks))))
    assert len(texts) >= walks / 2
    for text in texts:
        ((_, arguments),) = read_calls(form.chat_format, text, {"f": schema})
        assert is_valid(arguments, schema, schema), text


@pytest.mark.parametrize("name", VALUES)
def test_a_call_that_the_template_writes_is_allowed_and_parses_back(form, name):
    schema = ROOTS[name]
    matcher = matcher_for(form, schema)
    for value in VALUES[name][1]:
        for arguments in {"x": value}, {"y": 1, "x": value}:
            text = form.write({"name": "f", "arguments": arguments})
            ((_, parsed),) = read_calls(form.chat_format, text, {"f": schema})
            assert json.dumps(parsed, sort_keys=True) == json.dumps(arguments, sort_keys=True)
            assert allows(form, matcher, arguments), text
    assert not allows(form, matcher, {"y": 1})


@pytest.mark.parametrize("num_required", [0, 64, 70])
def test_an_object_may_have_more_members_than_a_rule_has_bits(form, num_required):
    keys = [f"k{n:02}" for n in range(75)]
    schema = closed_object(*keys[:num_required], **dict.fromkeys(keys, DIGIT))
    matcher = matcher_for(form, schema)
    assert allows(form, matcher, dict.fromkeys(keys, 1))
    for missing in keys[0], keys[63], keys[69]:
        others = {key: 1 for key in keys if key != missing}
        assert allows(form, matcher, others) == (missing not in schema["required"])


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "'uniqueItems' cannot be enforced"),
        (STRING | {"format": "colour"}, "'colour' cannot be enforced"),
        (STRING | {"pattern": "^(?=a)"}, "regex"),
        (STRING | {"maxLength": "3"}, "'maxLength' cannot be '3'"),
        ({"oneOf": [DIGIT, {"type": "number"}]}, "may overlap"),
        ({"$ref": "#/$defs/Gone"}, "has no target"),
        ({"$ref": "other.json"}, "is not a path"),
        ({"$ref": "#/properties/x"}, "nest too deeply"),
        ({"allOf": [{"anyOf": [{"minimum": n} for n in range(9)]}] * 9}, "too large"),
        ({"type": "text"}, "'type' cannot be 'text'"),
        (DIGIT | {"minimum": 10}, "required property 'x'"),
        (7, "7 is not a schema"),
    ],
    ids=range(12),
)
def test_only_a_strict_schema_that_cannot_be_enforced_is_refused(form, field, cause):
    schema = closed_object("x", x=field)
    with pytest.raises(RequestError, match=f"strict tool 'f' is not supported: .*{cause}"):
        matcher_for(form, schema)
    matcher, rng = matcher_for(form, schema, strict=False), random.Random(0)
    text = next(filter(None, (random_walk(form, matcher, rng) for _ in range(9))))
    assert len(read_calls(form.chat_format, text, {"f": schema})) == 1


@pytest.mark.parametrize("mode", ["required", "strict", "budget only"])
def test_a_call_in_unclosed_reasoning_starts_the_grammar_and_ends_the_budget(form, mode):
    syntax, tags = form.chat_format.tool_calls, form.chat_format.reasoning
    given, trigger, matcher = functions(form, closed_object("x", x=DIGIT)), None, None
    if mode == "required":
        matcher = form.compiler.compile(grammar.for_calls(form.compiler, given, parallel=True))
    elif mode == "strict":
        matcher = form.compiler.compile(grammar.for_open_call(form.compiler, given))
        trigger = syntax.open.encode()
    reasoning, start = f"Use {syntax.open} now.", syntax.ends_reasoning
    rest = form.write({"name": "f", "arguments": {"x": 3}}).removeprefix(start)
    reasoning_ids, start_ids, rest_ids = (
        form.tokenizer.encode(x).ids for x in (reasoning, start, rest)
    )
    budget, tag_ids = len(reasoning_ids + start_ids), map(form.vocabulary.added_id, tags[:2])
    spec = ReasoningSpec(True, *tag_ids, tags.close.encode(), None, budget)
    spec = spec._replace(call_start=start.encode(), call_start_ids=tuple(start_ids))
    constraints, constrained = Constraints(spec, matcher, trigger), []
    for token_id in reasoning_ids + start_ids + rest_ids:
        assert constraints.forced_token() is None
        bits = constraints.token_bitmask()
        assert bits is None or bits[token_id // 8] >> token_id % 8 & 1
        constrained += [token_id] * constraints.accept(token_id)
    assert constrained == (rest_ids if matcher else [])
