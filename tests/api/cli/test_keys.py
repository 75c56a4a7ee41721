"""A key is taken as it was written, is never printed, and cannot be left out by accident."""

import os
import sys

import pytest

from live import run
from vlm_server.api.cli import flags, main
from vlm_server.types.errors import StartError

SECRET = "s3cret"


def parse(*words):
    return flags.read_settings(main.parse(list(map(str, words))))


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "config.yaml").write_text(text)
        return "--config", path

    return write


@pytest.mark.parametrize(
    ("words", "keys", "model"),
    [
        ("serve org/name --api-key a b", ["a", "b"], "org/name"),
        ("serve --api-key a b/c --model org/name", ["a", "b/c"], "org/name"),
        ("serve --api-key a org/name", ["a"], "org/name"),
        ("serve --api-key a b . --port 1", ["a", "b"], "."),
        ("serve --model name --api-key a name", ["a"], "name"),
        ("bench --api-key a name", ["a"], "name"),
        ("chat --model name --api-key a cat.jpg Hi", ["a"], "name"),
        ("batch --model name --api-key a photos", ["a"], "name"),
    ],
)
def test_keys_and_the_model_are_told_apart(words, keys, model):
    settings = parse(*words.split())
    assert (settings.api_keys, settings.model) == (keys, model)


def test_keys_beside_a_config_files_model(config):
    words = "serve", *config("model: org/first"), "--api-key", "a"
    assert parse(*words, "b").api_keys == ["a", "b"]
    assert parse(*words, "org/second").model == "org/second"


@pytest.mark.parametrize("key", ["0123", "1e5", "1.50", "1_000", "0x1f", "12:30", "2026-01-01"])
def test_a_key_that_looks_like_a_number_stays_as_written(config, monkeypatch, key):
    assert parse("serve", *config(f"api-key: {key}")).api_keys == [key]
    assert parse("serve", *config(f"api_key:\n- {key}\n- b")).api_keys == [key, "b"]
    monkeypatch.setenv("VLM_SERVER_API_KEY", key)
    assert parse("serve").api_keys == [key]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((f"api-key: {value}", "api-key has no value") for value in ("", "null", "~", "#abc")),
        *((f"api-key: {value}", "api_key: it is empty") for value in ("''", "[]", "[a, null]")),
        ("api-key: false", "must be text"),
        ("api-key: ${KEY}", "a variable's name"),
        ("api-key: a\napi-key: b", "line 2 repeats the key of line 1"),
        ("api-key: a\nport: 1\napi_key:", "line 3 repeats the key of line 1"),
        ("limit-mm-per-prompt: {image: 1, image: 2}", "repeats"),
        *(
            (f"{name}: {value}", name.replace("-", "."))
            for name in ("host", "ssl-certfile", "allowed-media-domains", "allowed-hosts")
            for value in ("", "''")
        ),
        ("allowed-media-domains: []", "it is empty"),
    ],
)
def test_an_empty_or_repeated_line_stops_the_start(config, text, cause):
    with pytest.raises(StartError, match=cause):
        parse("serve", *config(text))


def test_the_model_is_not_taken_for_a_missing_key():
    with pytest.raises(StartError, match="no key"):
        parse("serve", "--api-key", "org/name")


def test_no_config_file_is_skipped(config):
    for words in ["--config", ""], [*config("api-key: a")] * 2:
        with pytest.raises(StartError, match="one file"):
            parse("serve", *words)


@pytest.mark.parametrize("name", ["VLM_SERVER_API_KEY", "VLLM_API_KEY"])
def test_an_empty_variable_stops_the_start(tmp_path, name):
    result = run("serve", tmp_path, "--port", 0, env=os.environ | {name: ""})
    assert (result.returncode, "is empty" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "given",
    [
        ["serve", "--api-key", "a", SECRET],
        ["serve", "--api-key", "a", f"-{SECRET}=="],
        ["serve", "--model", "name", "--api-key=a", SECRET],
        ["plan", "--api-key", "a", f"{SECRET}/{SECRET}"],
        ["serve", f"--api-key {SECRET}"],
        ["serve", f"--apikey={SECRET}"],
        [f"--api-key={SECRET}", "serve"],
        ["batch", "photos", "--api-key", "a", SECRET],
        ["chat", "--api-key", "a", SECRET, "What is this?"],
        f"api-key: '{SECRET}",
        f"api-key: *{SECRET}",
        f"api-key: !{SECRET}",
        f"api-key: !!bool {SECRET}",
        f"api-key: {{{SECRET}: 1}}",
        f"api-key: {SECRET}: 1",
        f"api-key: {SECRET}\u00e9",
        f"{{api-key:{SECRET}}}",
        f"port: 1\napi-key:{SECRET}\nhost: localhost",
    ],
    ids=str,
)
def test_no_message_shows_a_key(config, monkeypatch, capsys, given):
    words = given if isinstance(given, list) else ["serve", *map(str, config(given))]
    monkeypatch.setattr(sys, "argv", ["vlm-server", *words])
    monkeypatch.setattr("vlm_server.settings.logs.log_to_stderr", lambda: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(main, "_prepare_to_serve", lambda: None)
    monkeypatch.setattr("vlm_server.api.cli.serve.run", lambda *_: pytest.fail("it started"))
    with pytest.raises(SystemExit) as ending:
        main.main()
    assert ending.value.code
    assert SECRET not in str(ending.value.code) + capsys.readouterr().err
