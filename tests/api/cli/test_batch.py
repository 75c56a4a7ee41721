import asyncio
import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from chats import document, picture, saved, user
from commands import run_in_process
from files import pdf
from live import COMMAND, Server, running, serving, wait_for
from relay import refusal, relaying
from vlm_server.api.cli.batch_sender import Sender
from vlm_server.api.client.asynchronous import AsyncClient
from vlm_server.tools.batch.inputs import read_lines
from vlm_server.tools.batch.results import Results
from vlm_server.types.errors import StartError

GREEDY = "--temperature", 0, "--max-tokens", 8
OUTPUT = Path("in.results.jsonl")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def request(name, url="/v1/chat/completions", **body):
    usual = {"messages": [user(f"Question {name}")], "temperature": 0, "max_tokens": 8}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": usual | body})


def write(*lines):
    Path("in.jsonl").write_text("\n".join(lines))


def records():
    found = [json.loads(line) for line in OUTPUT.read_text().splitlines()]
    assert all(list(record) == ["id", "custom_id", "response", "error"] for record in found)
    by_id = {record["custom_id"]: record for record in found}
    assert len(by_id) == len(found)
    return by_id


def outcomes():
    return {
        name: record["error"]["code"]
        if record["error"]
        else record["response"]["body"]["choices"][0]["message"]["content"]
        for name, record in records().items()
    }


def answered(server):
    name = "vllm:request_success_total"
    return sum(server.metric(name, finished_reason=why) for why in ("stop", "length"))


def test_a_folder_gives_a_record_for_each_file(server, capsys):
    photo, pages = saved(picture(90, 60), "JPEG"), pdf("One", size=(90, 120))
    files = {"A.JPG": photo, "été/b.pdf": pages, "cut.jpg": photo[:900], "empty.png": b""}
    files |= {
        os.fsdecode(b"caf\xe9.jpg"): photo,
        "notes.txt": b"",
        "._A.JPG": b"",
        ".git/c.jpg": photo,
    }
    for name, data in files.items():
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_bytes(data)
    Path("in/gone.jpg").symlink_to("nowhere")
    os.mkfifo("in/pipe.jpg")
    run_in_process("batch", "in/", "--prompt", "What?", "--url", server.url, *GREEDY)
    assert outcomes() == {
        **dict.fromkeys(["A.JPG", r"caf\xe9.jpg"], server.text([user(photo, "What?")])),
        "été/b.pdf": server.text([user(document(pages), "What?")]),
        "cut.jpg": "invalid_request_error",
        **dict.fromkeys(["empty.png", "gone.jpg", "pipe.jpg"], "invalid_file"),
    }
    out, err = capsys.readouterr()
    assert out == ""
    assert all(text in err for text in ("in/notes.txt", "7/7", "0 answered, 3 cut off, 4 failed"))

    Path("in/cut.jpg").write_bytes(photo)
    before = answered(server)
    run_in_process("batch", "in", "--prompt", "What?", "--url", server.url, *GREEDY)
    assert (outcomes()["cut.jpg"], answered(server)) == (outcomes()["A.JPG"], before + 1)
    with pytest.raises(StartError, match=r"answers 'A.JPG' for another prompt"):
        run_in_process("batch", "in", "--prompt", "Why?", "--url", server.url, *GREEDY)


def test_each_route_is_answered_and_a_bad_line_costs_one_record(server):
    write(
        request("chat", stream=True),
        request("text", "/v1/completions", messages=None, prompt="Once"),
        request("response", "/v1/responses", messages=None, input="Hi", max_output_tokens=4),
        request("hot", temperature=9),
        request("elsewhere", model="other"),
        request("cut")[:40],
        request("vast", top_p=0.5).replace("0.5", "1e999"),
    )
    run_in_process("batch", "in.jsonl", "--url", server.url)
    replies = {name: record["response"] for name, record in records().items()}
    assert replies.pop("<line 6>") is replies.pop("<line 7>") is None
    assert {name: (r["status_code"], r["body"].get("object")) for name, r in replies.items()} == {
        "chat": (200, "chat.completion"),
        "text": (200, "text_completion"),
        "response": (200, "response"),
        "hot": (400, None),
        "elsewhere": (404, None),
    }
    assert records()["elsewhere"]["error"]["code"] == "model_not_found"
    before = OUTPUT.read_bytes()
    run_in_process("batch", "in.jsonl", "--url", server.url)
    assert OUTPUT.read_bytes() == before


def test_answers_that_were_cut_off_are_counted_apart_and_can_be_sent_again(server, capsys):
    def lines(**limit):
        ending = {"structured_outputs": {"choice": ["the river runs past"]}, "max_tokens": 50}
        yield request("whole", **ending)
        yield request("chat", **ending | limit)
        yield request("text", "/v1/completions", messages=None, prompt="Once", ignore_eos=True)
        body = {"input": "Hi", "max_output_tokens": 4, "temperature": 0}
        yield json.dumps({"custom_id": "response", "url": "/v1/responses", "body": body})

    write(*lines(max_tokens=1))
    for _ in range(2):
        run_in_process("batch", "in.jsonl", "--url", server.url)
        assert "1 answered, 3 cut off, 0 failed" in capsys.readouterr().err
    whole = records()["whole"]
    write(*lines())
    run_in_process("batch", "in.jsonl", "--url", server.url, "--retry-cut-off")
    assert "2 answered, 2 cut off, 0 failed" in capsys.readouterr().err
    assert records()["whole"] == whole


def listing(name, root):
    return 200, {}, json.dumps({"data": [{"id": name, "root": root}]}).encode()


@pytest.mark.parametrize("names", ["a", "ab"], ids=["finished", "unfinished"])
def test_a_run_does_not_resume_from_another_models_answers(server, qwen3, names, capsys):
    write(request("a"))
    run_in_process("batch", "in.jsonl", "--url", server.url)
    before, name = OUTPUT.read_bytes(), records()["a"]["response"]["body"]["model"]
    write(*map(request, names))
    capsys.readouterr()
    with pytest.raises(StartError, match="answers by another model"):
        run_in_process("batch", "in.jsonl", "--model", qwen3, "--served-model-name", name)
    with relaying(server) as relay:
        relay.replies["GET"] += [listing(name, "other")] * 5
        with pytest.raises(StartError, match="answers by another model"):
            run_in_process("batch", "in.jsonl", "--url", relay.url)
        assert OUTPUT.read_bytes() == before
        assert "answered" not in capsys.readouterr().err
        run_in_process("batch", "in.jsonl", "--url", relay.url, "--allow-mixed-models")
    assert list(records()) == list(names)


@pytest.mark.parametrize(("second", "done"), [(refusal(503), "a"), (None, "ab")])
def test_a_server_that_changes_its_model_fails_the_run(server, second, done):
    write(*map(request, "ab"))
    name = server.client.models.list().data[0].id
    with relaying(server) as relay:
        relay.replies["GET"] += [None, None, listing(name, "other")]
        relay.replies["POST"] += [None, second]
        with pytest.raises(StartError, match="no longer serves"):
            run_in_process("batch", "in.jsonl", "--url", relay.url, "--max-concurrency", 1)
    assert list(records()) == list(done)


def replace_by_a_copy(path):
    Path(shutil.copy(path, "copy")).replace(path)


MISHAPS = {
    "output removed": OUTPUT.unlink,
    "output emptied": lambda: OUTPUT.write_text(""),
    "output replaced": lambda: replace_by_a_copy(OUTPUT),
    "input removed": lambda: Path("in.jsonl").unlink(),
    "input emptied": write,
    "input rewritten": lambda: write(*map(request, "wxyz")),
    "folder emptied": lambda: shutil.rmtree("in"),
    "folder added to": lambda: shutil.copy("in/a.jpg", "in/z.jpg"),
}


@pytest.mark.parametrize("after", ["a", "d"], ids=["early", "last"])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_file_that_changes_during_the_run_fails_it(server, mishap, after, monkeypatch):
    write(*map(request, "abcd"))
    Path("in").mkdir()
    for name in "abcd":
        Path("in", f"{name}.jpg").write_bytes(saved(picture(64, 64), "JPEG"))
    add = Results.add

    def add_and_meddle(results, item, *outcome):
        add(results, item, *outcome)
        if item.custom_id.startswith(after):
            MISHAPS[mishap]()

    monkeypatch.setattr(Results, "add", add_and_meddle)
    given = ["in", "--prompt", "?", *GREEDY] if "folder" in mishap else ["in.jsonl"]
    with pytest.raises(StartError, match="changed during the run"):
        run_in_process("batch", *given, "--url", server.url, "--max-concurrency", 1)


@contextlib.contextmanager
def halfway(model, names):
    """Yields a batch process once it has some answers. Afterwards its children must have ended."""
    write("not json", *(request(name, max_tokens=60, ignore_eos=True) for name in names))
    words = [COMMAND, "batch", "in.jsonl", "--model", model, "--max-num-seqs", "2"]
    with Path("log").open("w") as log:
        process = psutil.Popen(words, stderr=log)
    try:
        wait_for(lambda: OUTPUT.exists() and OUTPUT.read_bytes().count(b"\n") >= 20, 120)
        children = process.children(recursive=True)
        assert children
        yield process
    finally:
        if process.poll() is None:
            process.kill()
            process.wait()
    wait_for(lambda: not any(map(running, children)), 30)


def test_killed_halfway_it_resumes_with_nothing_lost_or_done_twice(qwen, server):
    names = [str(number) for number in range(150)]
    with halfway(qwen, names) as process:
        process.kill()
    kept, before = OUTPUT.read_bytes(), answered(server)
    assert kept.count(b"\n") < 151

    run_in_process("batch", "in.jsonl", "--url", server.url)
    assert sorted(records()) == sorted(["<line 1>", *names])
    assert OUTPUT.read_bytes().startswith(kept)
    assert answered(server) - before == 151 - kept.count(b"\n")


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["Ctrl-C", "the engine dies"])
def test_an_interrupted_run_says_how_many_are_left(qwen, fate):
    with halfway(qwen, map(str, range(200))) as process:
        (child,) = process.children()
        (listener,) = (one for one in child.net_connections() if one.status == "LISTEN")
        assert (
            Server(process, None, "http://{}:{}".format(*listener.laddr)).raw("/v1/models")[0]
            == 401
        )
        if fate == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            Server(child, None).ranks[0].kill()
        assert process.wait(60) == (130 if fate == "Ctrl-C" else 1)
    assert [name for name, record in records().items() if record["error"]] == ["<line 1>"]
    assert f"{201 - len(records())} are left" in (log := Path("log").read_text())
    assert "Traceback" not in log


@pytest.mark.parametrize("ending", ["cancelled", "closed"])
def test_no_request_outlives_the_sending(server, ending):
    write("not json", *(request(name, max_tokens=60, ignore_eos=True) for name in "abc"))

    async def tasks_left():
        async with AsyncClient(url=server.url) as client:
            outcomes = Sender(client, 4).outcomes(iter(read_lines(Path("in.jsonl"))))
            assert (await anext(outcomes)).error
            assert len(asyncio.all_tasks()) > 1
            if ending == "closed":
                await outcomes.aclose()
            else:
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0):
                        await anext(outcomes)
            return asyncio.all_tasks() - {asyncio.current_task()}

    assert not asyncio.run(tasks_left())


@pytest.mark.slow
def test_a_server_with_a_key_and_a_short_queue_answers_all(qwen):
    write(*(request(str(number), max_tokens=40, ignore_eos=True) for number in range(12)))
    with serving(qwen, "--api-key", "right", "--max-num-queued-reqs", 2) as small:
        with pytest.raises(StartError, match="API key is missing or wrong"):
            run_in_process("batch", "in.jsonl", "--url", small.url, "--api-key", "wrong")
        run_in_process("batch", "in.jsonl", "--url", small.url, "--api-key", "right")
        assert small.metric("vlm_server:error_responses_total", status="503")
    assert [record["error"] for record in records().values()] == [None] * 12


def test_a_busy_server_is_waited_for_and_a_lost_one_fails_no_item(server):
    write(*map(request, "abcd"))
    with relaying(server) as relay:
        words = "batch", "in.jsonl", "--url", relay.url, "--max-concurrency", 1
        busy, stopped = refusal(503, "overloaded"), refusal(503)
        relay.replies["POST"] += [busy, busy, busy, None, refusal(500), stopped, stopped, stopped]
        with pytest.raises(StartError, match="refused with 503"):
            run_in_process(*words)
        assert {name: bool(r["error"]) for name, r in records().items()} == {"a": False, "b": True}
        run_in_process(*words, "--retry-errors")
    assert outcomes() == {name: server.text([user(f"Question {name}")]) for name in "abcd"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing"], "not a folder or a regular file"),
        (["."], "needs a --prompt"),
        ([".", "--prompt", "?"], "has no images"),
        (["in.jsonl", "--max-tokens", 3], "--max-tokens is for a folder"),
        (["in.jsonl", "--output", "in.jsonl"], "line 1 of in.jsonl is not a result"),
        (["in.jsonl", "--output", "."], "must be a regular file"),
        (["in.jsonl", "--output", "no/out"], "No such file"),
        (["in.jsonl", "--max-concurrency", 0], "from 1 to"),
        (["array.json"], "has no request .* line 1: it must be one JSON object"),
    ],
)
def test_a_mistake_is_one_line_before_any_model_loads(words, cause):
    write(request("a"))
    Path("array.json").write_text(f"[{request('a')}]")
    with pytest.raises(StartError, match=cause):
        run_in_process("batch", *words, "--model", ".")
    assert Path("in.jsonl").read_text() == request("a")
