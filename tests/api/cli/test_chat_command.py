import io
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from chats import picture, saved, user
from commands import run_in_process
from live import COMMAND, run, wait_for
from relay import refusal, relaying
from vlm_server.api.cli import main
from vlm_server.types.errors import StartError

GREEDY = "--temperature", 0, "--max-tokens", 8
PHOTO = picture(150, 90)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my cat.png").write_bytes(saved(PHOTO))
    (tmp_path / "junk.png").write_text("junk")


def shown(text):
    return f"{text.removeprefix(' ')}\n"


def test_it_runs_the_model_and_prints_only_the_answer(qwen, server):
    result = run("chat", "my cat.png", "--model", qwen, "What?", *GREEDY, "--data-parallel-size", 2)
    assert (result.returncode, result.stdout) == (0, shown(server.text([user(PHOTO, "What?")])))
    assert "cut off" in result.stderr
    assert "this command runs one engine" in result.stderr
    assert "chatcmpl" not in result.stderr  # no log line for each request


def test_the_question_may_come_first_and_be_long(server, capsys):
    question = "What is in a.png? " * 20
    run_in_process("chat", question, "my cat.png", "--url", server.url, *GREEDY)
    assert capsys.readouterr().out == shown(server.text([user(PHOTO, question)]))


def test_a_question_that_begins_like_a_flag_stays_as_typed():
    question = "--max_tokens is what, in my_script?"
    assert main.parse(["chat", question]).words == [question]


def test_reasoning_goes_to_stderr(scripted, capsys):
    run_in_process("chat", "Well?", "--url", scripted.url, "--temperature", 0)
    out, err = capsys.readouterr()
    assert (err, out[:11]) == ("Let me look.\n", "One moment.")


def test_each_line_of_input_is_a_turn(server, capsys, monkeypatch):
    typed = "What?\r\n\r\nWhy?\r/new\r\n/attach 'my cat.png'\r\nWhat?\r\n/exit\r\nNever"
    stdin = io.TextIOWrapper(io.BytesIO(typed.encode("utf-8-sig")), newline="\n")  # as Python's is
    monkeypatch.setattr(sys, "stdin", stdin)
    run_in_process("chat", "my cat.png", "--url", server.url, *GREEDY)
    first = server.text(messages := [user(PHOTO, "What?")])
    second = server.text([*messages, {"role": "assistant", "content": first}, user("Why?")])
    assert capsys.readouterr().out == shown(first) + shown(second) + shown(first)


@pytest.mark.parametrize(
    "typed", ["Why?\n".encode("utf-16"), "Why?\n".encode("utf-16-le"), "Où?\n".encode("cp1252")]
)
def test_input_in_another_encoding_is_named_and_not_sent(server, typed, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
    with pytest.raises(StartError, match="not UTF-8"):
        run_in_process("chat", "--url", server.url, *GREEDY)
    assert capsys.readouterr().out == ""


def test_at_a_terminal_a_failure_or_ctrl_c_costs_one_turn_and_escape_codes_are_dropped(server):
    ours, theirs = pty.openpty()
    screen = bytearray()

    def type_then_see(keys, text):
        screen.clear()
        os.write(ours, keys)
        while text not in screen:
            assert select.select([ours], [], [], 60)[0], screen
            screen.extend(os.read(ours, 4096))

    chunk = b'{"choices": [{"index": 0, "delta": {"content": "a\\u001b[2Jb"}, "finish_reason": "stop"}]}'  # noqa: E501
    with relaying(server) as relay:
        words = [COMMAND, "chat", "junk.png", "--url", relay.url]
        process = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs)
        try:
            type_then_see(b"", b"> ")
            type_then_see(b"What?\n", b"junk.png: the data is not an image")
            relay.replies["POST"] += [
                refusal(503, retry_after=60),
                (200, {}, b"data: %s\n\n" % chunk),
            ]
            os.write(ours, b"Wait\n")
            wait_for(lambda: len(relay.replies["POST"]) == 1)
            process.send_signal(signal.SIGINT)
            type_then_see(b"", b"Stopped.")
            type_then_see(b"Again\n", b"a[2Jb")
            os.write(ours, b"/exit\n")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["dog.jpg"], "dog.jpg: No such file"),
        (["my dog.jpg", "What?"], "no file 'my dog.jpg'"),
        ([".", "What?"], "Is a directory"),
        (["my cat.png", "junk.png", "What?"], "^junk.png: the data is not an image"),
        (["caf\udce9?"], "not valid utf-8"),
        (["What?", "--temperature", 9], "temperature"),
        (["What?", "--model", "other"], "does not exist"),
        (["What?", "--max-num-seqs", 2], "not for --url"),
    ],
)
def test_a_mistake_is_one_line(server, words, cause):
    with pytest.raises(StartError, match=cause):
        run_in_process("chat", *words, "--url", server.url)


def test_without_openai_it_names_the_extra():
    program = (
        "import sys; sys.modules['openai'] = None; from vlm_server.api.cli.main import *; main()"
    )
    result = subprocess.run([sys.executable, "-c", program, "chat"], capture_output=True, text=True)
    assert result.stderr.endswith("pip install 'vlm-server[client]'\n")
    assert "Traceback" not in result.stderr
