"""Generates a request from a seed, with the status that it must get unless the queue is full."""

import json
import random
from functools import lru_cache
from typing import NamedTuple

from chats import document, picture, saved, user, video
from files import numbered_frame, pdf, video_file

CONTEXT = 1024
WORDS = [
    "The",
    "river",
    "runs",
    "past",
    "the",
    "market",
    "and",
    "bridge",
    "Où",
    "橋",
    "12345",
    "\n",
]
OPENINGS = ["", "Compare the left one with the right one, please. " * 6, "system user " * 40]
GRAMMARS = [{"regex": "[a-f]{3,30}"}, {"choice": ["left", "right"]}, {"json_object": True}]
WEIGHTS = {"text": 30, "new image": 16, "old image": 10, "link": 4, "pdf": 1, "video": 1}
WEIGHTS |= {"long": 4, "grammar": 5, "sampled": 7, "completion": 7, "bad": 15}


class Case(NamedTuple):
    kind: str
    path: str
    body: bytes
    is_repeatable: bool  # greedy, or seeded
    status: int = 200


def make(seed, origin):
    """`origin` is the URL of a server that gives `linked(NUMBER)` at /NUMBER."""
    rng = random.Random(seed)
    (kind,) = rng.choices([*WEIGHTS], [*WEIGHTS.values()])
    text = rng.choice(OPENINGS) + " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))
    fields = {"temperature": 0, "max_tokens": rng.randint(1, 40), "stream": rng.random() < 0.5}
    parts, path = [text], "/v1/chat/completions"
    if kind == "bad":
        return _bad(rng, fields, origin)
    if kind == "new image":
        parts = [_picture(rng.getrandbits(32)) for _ in range(rng.choice([1, 1, 3]))] + parts
    elif kind == "old image":
        parts.insert(0, linked(rng.randrange(40)))
    elif kind == "link":
        parts.insert(0, {"image_url": f"{origin}/{rng.randrange(40)}"})
    elif kind == "pdf":
        parts.append(document(pdf(str(rng.getrandbits(16)), "Two", size=(200, 150))))
    elif kind == "video":
        parts.append(video(_video(rng.randrange(8))))
    elif kind == "long":
        parts.append("X" * rng.randint(200, 600))
        fields |= {"max_tokens": rng.randint(50, 200), "ignore_eos": True}
    elif kind == "grammar":
        fields["structured_outputs"] = rng.choice(GRAMMARS)
    elif kind == "sampled":
        fields |= {"temperature": 1, "top_p": 0.9, "n": rng.randint(1, 4), "presence_penalty": 1}
        fields |= {"seed": rng.choice([None, 7]), "logprobs": True, "top_logprobs": 3}
    if kind == "completion":
        path, fields["prompt"] = "/v1/completions", [text, text[::-1]]
    else:
        fields["messages"] = [user(*parts)]
    return Case(kind, path, json.dumps(fields).encode(), fields.get("seed", 0) is not None)


@lru_cache
def linked(number):
    return _picture(number)


def _picture(seed):
    rng = random.Random(seed)
    image = picture(rng.randint(20, 200), rng.randint(20, 200), seed)
    return saved(image, rng.choice(["PNG", "JPEG"]))


@lru_cache
def _video(first):
    return video_file(map(numbered_frame, range(first, first + 6)))


def _bad(rng, fields, origin):
    image = saved(picture(80, 80, rng.getrandbits(32)))
    status, wrong = rng.choice(
        [
            (400, {"messages": [user(image[: len(image) // 2])]}),
            (400, {"messages": [user(rng.randbytes(300))]}),
            (400, {"messages": [user(document(b"%PDF-" + rng.randbytes(300)))]}),
            (400, {"messages": [user(video(rng.randbytes(300)))]}),
            (400, {"messages": [user({"image_url": f"{origin}/missing"})]}),
            (400, {"messages": [user("X" * CONTEXT)]}),
            (400, {"temperature": 9}),
            (400, {"structured_outputs": {"regex": "(a"}}),
            (400, {"structured_outputs": {"grammar": "start: <|unknown|>"}}),
            (404, {"model": "another"}),
            (400, b"[" * 5000),
            (400, rng.randbytes(100)),
        ]
    )
    if isinstance(wrong, dict):
        wrong = json.dumps({"messages": [user("Hi")]} | fields | wrong).encode()
    return Case("bad", "/v1/chat/completions", wrong, False, status)
