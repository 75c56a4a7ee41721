"""A minute's coverage-guided fuzz of our own parsing. Anything that would be a 500 fails it.

Requests go through the real application, up to where the engine would get them. Arguments are
libFuzzer's: `-max_total_time=600` runs for longer, and a saved input's path replays it.
"""

import asyncio
import copy
import json
import random
import sys
from pathlib import Path
from unittest import mock

import atheris
from fastapi import Response

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

with atheris.instrument_imports(include=["vlm_server"]):
    from vlm_server.api.http.app import create_app
    from vlm_server.chat_formats.deltas import joined
    from vlm_server.chat_formats.qwen import FORMAT
    from vlm_server.llm.pipeline import Pipeline
    from vlm_server.output.parser import (
        OutputParser,
        ParserOptions,
        ReasoningOptions,
        ToolCallOptions,
    )
    from vlm_server.prompt.media.links import Download
    from vlm_server.settings.settings import Settings
    from vlm_server.types.errors import RequestError

import seeds

import checkpoints
from chats import user, video

FOLDER = Path(__file__).parents[2] / "build/fuzz"  # the model, the corpus and failing inputs
ODD_VALUES = [None, True, 0, -1, 2**31, 2**64, 10**400, 1e308, 1e-320, "", "\0", "\ud83d", [], {}]
REASONINGS = [None, *(ReasoningOptions(FORMAT.reasoning, is_open) for is_open in (False, True))]
CALLS = [
    ToolCallOptions(FORMAT.tool_calls, {}, is_constrained, stop_after_first)
    for is_constrained in (False, True)
    for stop_after_first in (False, True)
]
PARSER_OPTIONS = [
    ParserOptions(reasoning, calls) for reasoning in REASONINGS for calls in (None, *CALLS)
]


def places(tree):
    """Yields each (container, key) pair in a JSON value, at any depth."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


KNOWN = [(key, tree[key]) for _, body in seeds.REQUESTS for tree, key in places(body)]
KEYS = sorted({key for key, _ in KNOWN if isinstance(key, str)})


def mutated(body, data):
    """Byte mutations seldom leave JSON valid, so these bytes choose edits to its tree."""
    choices, body = atheris.FuzzedDataProvider(data), copy.deepcopy(body)
    for _ in range(4):
        if not choices.remaining_bytes() or not body:
            break
        tree, key = choices.PickValueInList(list(places(body)))
        old, (other_key, other) = tree[key], copy.deepcopy(choices.PickValueInList(KNOWN))
        match choices.ConsumeIntInRange(0, 6):
            case 0:
                del tree[key]
            case 1:
                tree[key] = other
            case 2:
                tree[key] = choices.PickValueInList([[old], {choices.PickValueInList(KEYS): old}])
            case 3 if isinstance(tree, dict):
                tree[str(other_key)] = other
            case 4 if isinstance(old, str):
                at = choices.ConsumeIntInRange(0, len(old))
                tree[key] = old[:at] + choices.ConsumeUnicodeNoSurrogates(6) + old[at + 1 :]
            case _:
                tree[key] = copy.deepcopy(choices.PickValueInList(ODD_VALUES))
    return body


class Targets:
    """An input's first byte chooses a target, and its second is that target's own choice."""

    def __init__(self, app):
        self.app, self.runner = app, asyncio.Runner()
        self.all = [self.tree, self.body, self.url, self.file, self.video, self.answer]

    def __call__(self, data):
        if len(data) >= 2:
            self.all[data[0] % len(self.all)](data[1], data[2:])

    def corpus(self):
        rng, bodies = random.Random(0), [json.dumps(body).encode() for _, body in seeds.REQUESTS]
        samples = [
            [rng.randbytes(8) for _ in range(256)],
            bodies,
            [url.encode() for url in seeds.URLS],
            seeds.FILES,
            seeds.VIDEOS,
            [answer.encode() for answer in seeds.ANSWERS * len(PARSER_OPTIONS)],
        ]
        for target, inputs in enumerate(samples):
            yield from (bytes([target, choice]) + data for choice, data in enumerate(inputs))

    def tree(self, choice, data):
        path, body = seeds.REQUESTS[choice % len(seeds.REQUESTS)]
        self.post(path, json.dumps(mutated(body, data)).encode())

    def body(self, choice, data):
        self.post(seeds.REQUESTS[choice % len(seeds.REQUESTS)][0], data)

    def url(self, _, data):
        self.chat({"image_url": data.decode(errors="replace")})

    def file(self, _, data):
        self.chat(data)

    def video(self, _, data):
        self.chat(video(data))

    def answer(self, choice, data):
        def read(pieces):
            parser = OutputParser(PARSER_OPTIONS[choice % len(PARSER_OPTIONS)])
            deltas = [delta for piece in pieces for delta in parser.feed(piece, last=False)]
            return joined(deltas + parser.feed("", last=True))

        text = data.decode(errors="replace")
        whole = read([text])
        assert whole == read(text), "the result depends on how the answer was cut into pieces"
        json.dumps(whole, ensure_ascii=False).encode()

    def chat(self, part):
        self.post("/v1/chat/completions", json.dumps({"messages": [user(part)]}).encode())

    def post(self, path, body):
        events, sent = asyncio.Queue(), []
        events.put_nowait({"type": "http.request", "body": body})

        async def send(event):
            sent.append(event)

        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
        try:
            self.runner.run(self.app(scope, events.get, send))
            assert sent[0]["status"] in (200, 400, 404)
        except Exception as error:
            error.add_note(f"POST {path} {body!r}")
            raise
        return sent[0]["status"]


async def accept_only(_service, job, *_):
    await job
    return Response()


async def without_a_thread(function, *arguments, **options):
    return function(*arguments, **options)


def main():
    mock.patch("vlm_server.llm.pipeline.EngineClient").start().return_value.failure = None
    mock.patch("vlm_server.api.http.service.Service.respond", accept_only).start()
    mock.patch.object(Download, "fetch_all", side_effect=RequestError("not fetched")).start()
    mock.patch("asyncio.to_thread", without_a_thread).start()  # for speed
    (corpus := FOLDER / "corpus").mkdir(parents=True, exist_ok=True)
    model = checkpoints.write_qwen(FOLDER / "model", thinking=True)
    settings = Settings.read({"model": model, "max_model_len": 2048})
    targets = Targets(create_app(Pipeline(settings), settings))
    for path, body in seeds.REQUESTS:  # or the fuzz would stop at the first check
        assert targets.post(path, json.dumps(body).encode()) == 200, (path, body)
    for number, data in enumerate(targets.corpus()):
        (corpus / str(number)).write_bytes(data)
    flags = ["-max_total_time=60", "-timeout=60", "-verbosity=0", "-print_final_stats=1"]
    flags += [f"-artifact_prefix={FOLDER}/", *sys.argv[1:]]
    replays = any(not word.startswith("-") for word in flags)
    atheris.Setup([sys.argv[0], *flags, *([] if replays else [str(corpus)])], targets)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
