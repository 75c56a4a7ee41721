"""Flattens a JSON schema into alternatives of one type each.

A format whose arguments are not JSON needs this to type values and to write its own grammar.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

# A schema with one `type`, and only that type's KEYWORDS. Its subschemas are not flattened yet.
Alternative = dict[str, Any]

NUMBER, SCHEMA = (int, float), (dict, bool)
LOWER_BOUNDS = "minimum", "exclusiveMinimum", "minLength", "minItems"
UPPER_BOUNDS = "maximum", "exclusiveMaximum", "maxLength", "maxItems"
NUMBER_KEYWORDS = dict.fromkeys((*LOWER_BOUNDS[:2], *UPPER_BOUNDS[:2], "multipleOf"), NUMBER)
# The keywords that constrain each type, and the Python types of their values.
KEYWORDS: dict[str, dict[str, Any]] = {
    "null": {},
    "boolean": {},
    "integer": NUMBER_KEYWORDS,
    "number": NUMBER_KEYWORDS,
    "string": {"minLength": int, "maxLength": int, "pattern": str, "format": str},
    "array": {"prefixItems": list, "items": SCHEMA, "minItems": int, "maxItems": int},
    "object": {"properties": dict, "required": list, "additionalProperties": SCHEMA},
}
ANY_TYPE = "null", "boolean", "number", "string", "array", "object"
UNSUPPORTED = frozenset(
    {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"propertyNames", "patternProperties", "minProperties", "maxProperties", "uniqueItems"}
    | {"unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"}
)
# Nested unions multiply, and a parser flattens on the event loop. So the work is bounded.
MAX_STEPS = 50_000
MAX_DEPTH = 32  # references and unions around one value


class SchemaError(ValueError):
    """A schema is malformed, or cannot be enforced."""


class Flattener:
    """Flattens the subschemas of `root`. Unless `strict`, it ignores what cannot be enforced."""

    def __init__(self, root: dict[str, Any], strict: bool) -> None:
        self._root, self._strict = root, strict
        self._steps = 0

    def alternatives(self, schema: Any, depth: int = 0) -> list[Alternative]:
        """Returns alternatives such that a value is valid if it matches any of them."""
        if depth > MAX_DEPTH:
            raise SchemaError("its references or unions nest too deeply")
        if schema is False:
            return []
        if not isinstance(schema := {} if schema is True else schema, dict):
            raise SchemaError(f"{schema!r:.40} is not a schema")
        if not self._strict:
            schema = _normalised(schema)
        for key in sorted(UNSUPPORTED & schema.keys()) if self._strict else ():
            if (key, schema[key]) != ("uniqueItems", False):
                raise SchemaError(f"the keyword {key!r} cannot be enforced")
        found = [self._typed(schema, kind) for kind in _types(schema)]
        for others in self._conjuncts(schema, depth + 1):
            found = self._intersection(found, others)
        if "oneOf" in schema:
            branches = [
                self._intersection(found, self.alternatives(branch, depth + 1))
                for branch in _listed(schema, "oneOf")
            ]
            if self._strict and self._overlap(branches):
                raise SchemaError("the branches of 'oneOf' may overlap; use 'anyOf'")
            found = list(itertools.chain(*branches))
        if schema.get("nullable") is True:  # OpenAPI's way to allow null
            found.append({"type": "null"})
        return [each for each in found if _has_values(each)]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise SchemaError("it is too large")

    def _typed(self, schema: dict[str, Any], kind: str) -> Alternative:
        self._spend(1)
        typed: Alternative = {"type": kind}
        for key, expected in KEYWORDS[kind].items():
            if isinstance(schema.get(key), expected) and _is_well_formed(key, schema[key]):
                typed[key] = schema[key]
            elif key in schema and self._strict:
                raise SchemaError(f"{key!r} cannot be {schema[key]!r:.40}")
        if kind == "object" and "patternProperties" in schema:
            typed["additionalProperties"] = True  # the patterns are ignored, so any key may match
        return typed

    def _conjuncts(self, schema: dict[str, Any], depth: int) -> Iterator[list[Alternative]]:
        """Yields the alternatives of each keyword that a value must match as well."""
        if "$ref" in schema:
            yield self.alternatives(self._resolved(schema["$ref"]), depth)
        for part in _listed(schema, "allOf"):
            yield self.alternatives(part, depth)
        if "anyOf" in schema:
            yield [a for part in _listed(schema, "anyOf") for a in self.alternatives(part, depth)]
        if "const" in schema:
            yield _constants([schema["const"]])
        if "enum" in schema:
            yield _constants(_listed(schema, "enum"))

    def _resolved(self, reference: Any) -> Any:
        target: Any = self._root
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            raise SchemaError(f"the reference {reference!r:.80} is not a path within the schema")
        try:
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(f"the reference {reference!r:.80} has no target") from None
        return target

    def _intersection(self, left: list[Alternative], right: list[Alternative]) -> list[Alternative]:
        self._spend(len(left) * len(right))
        pairs = itertools.product(left, right)
        return [self._merged(a, b, kind) for a, b in pairs if (kind := _common_type(a, b))]

    def _merged(self, a: Alternative, b: Alternative, kind: str) -> Alternative:
        sizes = (len(v) for v in (*a.values(), *b.values()) if isinstance(v, list | dict))
        self._spend(sum(sizes))
        merged = b | a | {"type": kind}
        for key in a.keys() & b.keys() - {"type", "properties", "prefixItems"}:
            if combine := COMBINE.get(key):
                merged[key] = combine(a[key], b[key])
            elif a[key] != b[key] and self._strict:
                raise SchemaError(f"two values of {key!r} cannot be enforced at once")
        if "properties" in merged:
            keys = a.get("properties", {}) | b.get("properties", {})
            merged["properties"] = {k: _both(property_of(a, k), property_of(b, k)) for k in keys}
        if "prefixItems" in merged:
            indices = range(max(len(each.get("prefixItems", ())) for each in (a, b)))
            merged["prefixItems"] = [_both(_item_of(a, n), _item_of(b, n)) for n in indices]
        return merged

    def _overlap(self, branches: list[list[Alternative]]) -> bool:
        """Whether a value may match two branches, by types, constants and discriminators."""
        for left, right in itertools.combinations(branches, 2):
            for both in filter(_has_values, self._intersection(left, right)):
                discriminators = (property_of(both, key) for key in both.get("required", ()))
                if all(map(self.alternatives, discriminators)):
                    return True
        return False


def property_of(alternative: Alternative, key: str | None) -> Any:
    """Returns the schema of an object's property."""
    return alternative.get("properties", {}).get(key, alternative.get("additionalProperties", True))


def _item_of(alternative: Alternative, index: int) -> Any:
    prefix = alternative.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else alternative.get("items", True)


def _both(a: Any, b: Any) -> Any:
    return b if a is True else a if b is True else {"allOf": [a, b]}


COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(LOWER_BOUNDS, max),
    **dict.fromkeys(UPPER_BOUNDS, min),
    **dict.fromkeys(("items", "additionalProperties"), _both),
    "required": lambda a, b: [*a, *b],
    "enum": lambda a, b: list(filter(set(b).__contains__, a)),
}


def _normalised(schema: dict[str, Any]) -> dict[str, Any]:
    """Drops the keywords that a client left null, and reads Gemini's upper-case type names."""
    normalised = {
        key: value for key, value in schema.items() if value is not None or key == "const"
    }
    if isinstance(kind := normalised.get("type"), str):
        normalised["type"] = kind.lower()
    return normalised


def _types(schema: dict[str, Any]) -> list[str]:
    given = schema.get("type", [*ANY_TYPE])
    kinds = given if isinstance(given, list) else [given]
    if not all(isinstance(kind, str) and kind in KEYWORDS for kind in kinds):
        raise SchemaError(f"'type' cannot be {given!r:.40}")
    return kinds


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(given := schema.get(key, []), list):
        raise SchemaError(f"{key!r} must be a list")
    return given


def _is_well_formed(key: str, value: Any) -> bool:
    if key == "required":
        return all(isinstance(name, str) for name in value)
    if key.endswith(("Length", "Items")) and key != "prefixItems":
        return not isinstance(value, bool) and value >= 0
    return key not in NUMBER_KEYWORDS or not isinstance(value, bool)


def _common_type(a: Alternative, b: Alternative) -> str | None:
    kinds = {a["type"], b["type"]}
    return "integer" if kinds == {"integer", "number"} else a["type"] if len(kinds) == 1 else None


def _has_values(alternative: Alternative) -> bool:
    """Rules out an empty `enum`, and bounds that cross."""
    bounds = zip(LOWER_BOUNDS, UPPER_BOUNDS, strict=True)
    given = ((alternative.get(low), alternative.get(high)) for low, high in bounds)
    crossed = any(low > high for low, high in given if low is not None and high is not None)
    return alternative.get("enum") != [] and not crossed


def _constants(values: list[Any]) -> list[Alternative]:
    """Groups scalars into an `enum` for each type. An array or object becomes its own schema."""
    scalars: dict[str, list[Any]] = {}
    found: list[Alternative] = []
    for value in values:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            sizes = {"minItems": len(value), "maxItems": len(value)}
            found.append({"type": "array", "prefixItems": items} | sizes)
        elif isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            closed = {"required": list(value), "additionalProperties": False}
            found.append({"type": "object", "properties": properties} | closed)
        else:
            whole = int(value) if isinstance(value, float) and value.is_integer() else value
            kinds = {bool: "boolean", int: "integer", float: "number", str: "string"}
            scalars.setdefault(kinds.get(type(whole), "null"), []).append(whole)
    return found + [{"type": kind, "enum": members} for kind, members in scalars.items()]
