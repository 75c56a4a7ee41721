"""Validates a value against a JSON schema, sharing no code with the server's grammars."""

import datetime
import functools
import ipaddress
import operator
import re
import uuid

PYTHON_TYPES = {"null": [type(None)], "boolean": [bool], "integer": [int], "number": [int, float]}
PYTHON_TYPES |= {"string": [str], "array": [list], "object": [dict]}
NUMBER_BOUNDS = {"minimum": operator.ge, "exclusiveMinimum": operator.gt}
NUMBER_BOUNDS |= {"maximum": operator.le, "exclusiveMaximum": operator.lt}
FORMAT_PARSERS = {
    "date": datetime.date.fromisoformat,
    "date-time": datetime.datetime.fromisoformat,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
}


def is_valid(value, schema, root):
    return schema if isinstance(schema, bool) else all(_checks(value, schema, root))


def _checks(value, schema, root):
    def matches(key):
        return [is_valid(value, part, root) for part in schema[key]]

    if "$ref" in schema:
        target = functools.reduce(operator.getitem, schema["$ref"].split("/")[1:], root)
        yield is_valid(value, target, root)
    if kinds := schema.get("type"):
        kinds = [kinds] if isinstance(kinds, str) else kinds
        yield any(type(value) in PYTHON_TYPES[kind] for kind in kinds)
    for members in [schema["const"]] if "const" in schema else None, schema.get("enum"):
        yield members is None or any(value == x and type(value) is type(x) for x in members)
    yield "allOf" not in schema or all(matches("allOf"))
    yield "anyOf" not in schema or any(matches("anyOf"))
    yield "oneOf" not in schema or sum(matches("oneOf")) == 1
    if type(value) in (int, float):
        yield from (holds(value, schema[k]) for k, holds in NUMBER_BOUNDS.items() if k in schema)
        yield "multipleOf" not in schema or value % schema["multipleOf"] == 0
    elif isinstance(value, str):
        yield schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", len(value))
        yield re.search(schema.get("pattern", ""), value) is not None
        try:
            FORMAT_PARSERS[schema["format"]](value) if "format" in schema else None
        except ValueError:
            yield False
    elif isinstance(value, list):
        yield schema.get("minItems", 0) <= len(value) <= schema.get("maxItems", len(value))
        parts = schema.get("prefixItems", []) + [schema.get("items", True)] * len(value)
        yield from (is_valid(*pair, root) for pair in zip(value, parts, strict=False))
    elif isinstance(value, dict):
        yield value.keys() >= set(schema.get("required", ()))
        listed, other = schema.get("properties", {}), schema.get("additionalProperties", True)
        yield from (is_valid(item, listed.get(key, other), root) for key, item in value.items())
