import contextlib
import csv
import io
import json
import random

import pytest

from vlm_server.tools.batch.inputs import Item, ItemError
from vlm_server.tools.batch.models import Model
from vlm_server.tools.batch.results import Results
from vlm_server.tools.batch.schemas import field_names, read_schema
from vlm_server.tools.batch.table import Table
from vlm_server.types.errors import StartError

SCHEMA = {"type": "object", "properties": {"été": {"type": "string"}}}
CLOSED = SCHEMA | {"additionalProperties": False}


def chat(text, finish_reason="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


@pytest.fixture
def written(tmp_path):
    def text_of(outcomes, fields=(), decimal_comma=False):
        items = list(map(Item, outcomes))
        with contextlib.closing(Results(tmp_path / "results")) as results:
            for item in reversed(items):
                body = outcomes[item.custom_id]
                error = body if isinstance(body, ItemError) else None
                results.add(item, {"body": body}, error, Model("m", frozenset()))
            Table(tmp_path / "out.csv", list(fields), decimal_comma).write(items, results)
        return (tmp_path / "out.csv").read_bytes().decode()

    return text_of


def rows(text, delimiter=","):
    lines = io.StringIO(text.removeprefix("\N{BYTE ORDER MARK}"), newline="")
    return list(csv.reader(lines, delimiter=delimiter))


def test_the_file_is_what_excel_reads(written):
    outcomes = {
        "橋.pdf": chat('{"total": -1.5, "page": "a\\r\\n\\"b\\"", "more": 1}'),
        "cut": chat('{"total": 1', "length"),
        "bad": ItemError("invalid_file", "it is empty"),
    }
    assert written(outcomes, ["total", "page"]) == (
        "\N{BYTE ORDER MARK}file,page,total,answer.page,error\r\n"
        '橋.pdf,,-1.5,"a\n""b""",\r\n'
        "cut,,,,the answer was cut off at a token limit\r\n"
        "bad,,,,it is empty\r\n"
    )


def test_decimal_commas_go_with_semicolons(written):
    answer = json.dumps({"x": 1.5, "y": "1.5", "z": "31.01.2024"})
    text = written({"a": chat(answer)}, "xyz", decimal_comma=True)
    assert text.splitlines()[1] == "a;;1,5;'1.5;31.01.2024;"


CELLS = [
    *((text, f"'{text}") for text in ("=1+1", " @x", "+49 30", "-x", "\N{FULLWIDTH EQUALS SIGN}1")),
    *((text, f"'{text}") for text in ("007", "4111111111111111", "12E3", "3/4", "2024-01")),
    *((text, f"'{text}") for text in ("20-11-05", "MAR1", "Dec-2041")),
    *((text, text) for text in ("12.50", "2024-01-31", "a=b", "0", "", "March")),
    (float("-inf"), "'-Infinity"),
    ("\0=1", "'=1"),
    ("a;=1\n- b", "a; =1\n - b"),
    ("\ud800", "?"),
    (-7, "-7"),
    (10**15, "'1000000000000000"),
    (True, "TRUE"),
    (None, ""),
    (["é", {"a": 1}], '["é", {"a": 1}]'),
]


def test_each_value_stays_what_it_is(written):
    outcomes = {f"f{n}": chat(json.dumps({"x": value})) for n, (value, _) in enumerate(CELLS)}
    assert [row[2] for row in rows(written(outcomes, "x"))[1:]] == [cell for _, cell in CELLS]


@pytest.mark.parametrize("decimal_comma", [False, True])
def test_no_cell_is_a_formula_whatever_delimiter_is_expected(written, decimal_comma):
    draw = random.Random(0)
    texts = ["".join(draw.choices('=+-@,;"\t\r\n\0 a', k=6)) for _ in range(500)]
    outcomes = {text: chat(json.dumps({"=x": text})) for text in texts}
    outcomes |= {f"{text}.": ItemError("error", text) for text in texts}
    text = written(outcomes, ["=x"], decimal_comma)
    for delimiter in ",;\t":
        cells = [cell for row in rows(text, delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


def test_a_cell_is_cut_at_excels_limit_and_says_so(written):
    _, fits, cut = rows(written({"a": chat("x" * 32_767), "b": chat("🙂" * 20_000)}))
    assert fits[2:] == ["x" * 32_767, ""]
    assert cut[2] == "🙂" * 16_383
    assert "too long" in cut[3]


def test_every_route_has_its_answer(written):
    message = {"type": "message", "content": [{"text": "C"}]}
    outcomes = {"a": chat(" A"), "b": {"choices": [{"text": "B"}]}}
    outcomes["c"] = {"output": [{"type": "reasoning", "content": [{"text": "?"}]}, message]}
    outcomes |= {"d": {"data": [{"embedding": [0.5, 1]}]}, "e": {"data": [{"score": 0.25}]}}
    answers = ["answer", "A", "B", "C", "[0.5, 1]", "0.25"]
    assert [row[2] for row in rows(written(outcomes))] == answers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "saved", [SCHEMA, {"name": "a", "schema": SCHEMA}, {"json_schema": {"schema": SCHEMA}}]
)
def test_a_schema_as_people_save_it(tmp_path, saved, encoding):
    text = json.dumps(saved, indent=2, ensure_ascii=False)
    (path := tmp_path / "schema").write_text(text, encoding, newline="\r\n")
    assert read_schema(path) == CLOSED


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not JSON"),
        (b'{"type": "object",\n}', "not JSON: .* line"),
        (b'{"type": "number", "maximum": NaN}', "not JSON"),
        (b'{"enum": ["caf\xe9"]}', "not UTF-8"),
        (b'{"total": "number", "type": "invoice"}', "must be a JSON Schema"),
        (b'{"type": "string", "maxLength": "80"}', "cannot be enforced: .*maxLength"),
        (b'{"type": "array", "uniqueItems": true}', "cannot be enforced: .*uniqueItems"),
        (b"[]", "must be a JSON Schema"),
    ],
)
def test_a_bad_schema_names_its_cause(tmp_path, data, cause):
    (path := tmp_path / "schema").write_bytes(data)
    with pytest.raises(StartError, match=cause):
        read_schema(path)


def test_objects_are_closed_unless_their_parts_add_properties(tmp_path):
    def read(schema):
        (path := tmp_path / "schema").write_text(json.dumps(schema))
        return read_schema(path)

    nested = read({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"b": {"items": SCHEMA}}}}})
    assert nested["$defs"]["A"]["properties"]["b"]["items"] == CLOSED
    assert field_names(nested) == ["b"]
    joined = {"allOf": [SCHEMA, {"properties": {"b": {}}}]}
    assert field_names(joined | {"$ref": "#"}) == ["été", "b"]
    for kept in joined, SCHEMA | {"additionalProperties": True}, SCHEMA | {"required": ["other"]}:
        assert read(kept) == kept
