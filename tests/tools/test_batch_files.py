import contextlib
import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from vlm_server.settings.adapters import LoraModule
from vlm_server.tools.batch.inputs import Item, ItemError, read_lines
from vlm_server.tools.batch.models import Model
from vlm_server.tools.batch.results import Results
from vlm_server.types.errors import StartError

BODY = {"messages": [{"role": "user", "content": "Où ?\u2028橋"}]}
LINES = [json.dumps({"custom_id": name, "body": BODY}, ensure_ascii=False) for name in "ab"]
ITEMS = [Item(name, body=BODY) for name in "ab"]
ANSWER = {"status_code": 200, "request_id": "r", "body": {"model": "m"}}
MODEL = Model("m", frozenset())
# A record of format version 1, which every later release must resume.
VERSION_1 = (
    '{"id": "batch_req_v1_2b4b99cc941d2690d6314e7357df76c1", "custom_id": "a", '
    '"response": {"status_code": 200, "request_id": "r", "body": {"model": "m"}}, "error": null}\n'
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.jsonl"


def resumed(path, items=ITEMS, model=MODEL):
    """Answers the items that have no record yet, and returns their ids."""
    with contextlib.closing(Results(path)) as results:
        results.resume(items, retry_errors=False)
        results.check_model(model)
        left = [item for item in items if item.custom_id not in results.records]
        for item in left:
            results.add(item, None if item.error else ANSWER, item.error, model)
        results.check_stored()
    return [item.custom_id for item in left]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", "\n\n \t\r\n", "\n\N{BYTE ORDER MARK}"])
@pytest.mark.parametrize("is_ended", [True, False])
def test_input_as_people_save_it(path, encoding, between, is_ended):
    path.write_bytes((between.join(LINES) + between * is_ended).encode(encoding))
    assert [item.digest for item in read_lines(path)] == [item.digest for item in ITEMS]


@pytest.mark.parametrize(
    ("line", "custom_id", "cause"),
    [
        (b'{"custom_id": "caf\xe9", "body": {}}', "<line 2>", "not UTF-8"),
        (b'{"custom_id": "\\ud800", "body": {}}', "<line 2>", "not JSON"),
        (b'{"custom_id": "c", "body": {"top_p": NaN}}', "<line 2>", "not JSON"),
        (b"[" * 100_000, "<line 2>", "not JSON"),
        (b"null", "<line 2>", "one JSON object"),
        (b'{"custom_id": ["c"], "body": {}}', "<line 2>", "needs a custom_id"),
        (b'{"custom_id": "a", "body": {}}', "<line 2>", "line 1 has the same custom_id"),
        (b'{"custom_id": 7, "body": "hello"}', "7", "needs a body"),
        (b'{"custom_id": "c", "method": "GET", "body": {}}', "c", "must be POST"),
        (b'{"custom_id": "c", "url": "/v1/moderations", "body": {}}', "c", "url must be one of"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named_and_spoils_no_other(path, line, custom_id, cause):
    path.write_bytes(b"\n".join([LINES[0].encode(), line, LINES[1].encode()]))
    first, bad, last = read_lines(path)
    assert (first.error, last.error, bad.custom_id) == (None, None, custom_id)
    assert bad.error.message.startswith("line 2: ")
    assert cause in bad.error.message


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_no_line_in_another_encoding_is_sent(path, encoding):
    path.write_bytes("".join(f"{line}\r\n" for line in LINES).encode(encoding, "ignore"))
    errors = [item.error and item.error.message.partition(": ")[2] for item in read_lines(path)]
    assert set(errors) == {"it is not UTF-8; save the file as UTF-8"}


def test_results_that_were_saved_as_utf_16_are_named_and_left_alone(path):
    path.write_text(VERSION_1, "utf-16")
    with pytest.raises(StartError, match=r"line 1 .* is not UTF-8"):
        resumed(path)
    assert path.read_text("utf-16") == VERSION_1


def test_a_file_cut_at_any_byte_resumes_to_the_same_bytes(path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # only for speed
    resumed(path)
    whole = path.read_bytes()
    ends = whole.index(b"\n"), len(whole) - 1
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        assert len(resumed(path)) == sum(length < end for end in ends)
        assert path.read_bytes() == whole
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("text", [VERSION_1, f"\N{BYTE ORDER MARK}{VERSION_1[:-1]}\r\n\r\n"])
def test_version_1_resumes(path, text):
    path.write_bytes(text.encode())
    assert resumed(path) == ["b"]
    assert resumed(path) == []
    assert VERSION_1.strip() in path.read_text()


def test_version_1_is_matched_to_a_model_by_its_name(path):
    path.write_text(VERSION_1)
    for same in Model("./m/", frozenset()), Model("folder", frozenset({"m"})):
        assert resumed(path, ITEMS[:1], same) == []
    with pytest.raises(StartError, match="another model, which was served as 'm'"):
        resumed(path, ITEMS[:1], Model("other", frozenset()))


def test_a_model_in_a_folder_is_known_by_its_weights(path, qwen, qwen_thinking, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "trained")
    resumed(path, model=Model.local(str(folder), []))
    assert resumed(path, model=Model.local(str(qwen), ["alias"])) == []
    shutil.copy(qwen_thinking / "model.safetensors", folder)
    with pytest.raises(StartError, match="another model"):
        resumed(path, model=Model.local(str(folder), []))


@pytest.mark.parametrize("is_merged", [True, False])
def test_an_adapter_is_known_by_its_weights_and_its_config(path, tmp_path, is_merged):
    def saved(value, base):
        save_file({"q.lora_A.weight": np.full(4, value)}, tmp_path / "adapter_model.safetensors")
        (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
        beside = [LoraModule(name="mine", path=str(tmp_path))]
        return Model.local(str(tmp_path), []) if is_merged else Model.local("m", [], None, beside)

    resumed(path, model=saved(1, "a"))
    assert resumed(path, model=saved(1, "a")) == []
    for other in (2, "a"), (1, "b"):
        with pytest.raises(StartError, match="another model"):
            resumed(path, model=saved(*other))


def test_another_revision_is_another_model(path):
    resumed(path, model=Model.local("me/m", []))
    with pytest.raises(StartError, match="this run has 'me/m@v2'"):
        resumed(path, model=Model.local("me/m", [], "v2"))


def test_an_edit_of_the_same_length_is_noticed(path):
    with contextlib.closing(Results(path)) as results:
        results.resume(ITEMS, retry_errors=False)
        results.add(ITEMS[0], ANSWER, None, MODEL)
        path.write_text(path.read_text().replace('"a"', '"z"'))
        with pytest.raises(StartError, match="changed during the run"):
            results.check_stored()


def test_a_mended_lines_error_goes_and_a_removed_lines_answer_stays(path):
    resumed(path, [ITEMS[0], Item("<line 2>", error=ItemError("invalid_json_line", "line 2"))])
    assert resumed(path, ITEMS[1:]) == ["b"]
    assert [json.loads(line)["custom_id"] for line in path.read_text().splitlines()] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1.replace("_v1_", "_v3_"), "format 3, which needs a newer"),
        (VERSION_1.replace("_v1_", "_"), "line 1 .* is not a result"),
        (VERSION_1[:50] + "\n" + VERSION_1, "line 1 .* is not a result"),
        (VERSION_1 + "my notes", "line 2 .* is not a result"),
    ],
    ids=range(4),
)
def test_a_file_that_is_not_ours_is_left_alone(path, text, cause):
    path.write_text(text)
    with pytest.raises(StartError, match=cause):
        resumed(path)
    assert path.read_text() == text


@pytest.mark.parametrize("text", ["", VERSION_1[:50]])
def test_one_run_at_a_time(path, text):
    path.write_text(text)
    with contextlib.closing(Results(path)) as first:
        first.resume(ITEMS, retry_errors=False)
        with pytest.raises(StartError, match="another batch"):
            Results(path)


def test_a_private_files_copy_is_private_before_it_is_complete(path, monkeypatch):
    path.write_text(VERSION_1 + VERSION_1[:50])
    path.chmod(0o600)
    modes = []
    monkeypatch.setattr("os.fsync", lambda file: modes.append(os.fstat(file).st_mode & 0o777))
    resumed(path)
    assert modes == [0o600]
