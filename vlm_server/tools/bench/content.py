"""Generates random prompts and images, so that requests miss the server's caches."""

import base64
import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vlm_server.tools.bench.workloads import Workload

ADJECTIVES = "old small quiet bright heavy narrow green distant empty warm broken plain tall wet"
NOUNS = (
    "river market bridge garden engine letter window farmer station island ladder doctor "
    "forest kitchen wagon tower painter field road school boat clock village horse"
)
VERBS = "passed followed covered reached carried faced found moved watched held crossed left"
PLACES = "near behind under beyond beside above before inside"
SENTENCE = ["The", ADJECTIVES, NOUNS, VERBS, "a", NOUNS, PLACES, "the", ADJECTIVES, NOUNS]
GRAIN = 12  # noise amplitude; without noise the JPEG would be far smaller than a photo's


class Conversation(NamedTuple):
    questions: list[bytes]  # the user's messages, as JSON
    has_image: bool


@dataclass
class PromptGenerator:
    rng: np.random.Generator
    fixed_tokens: int = 0  # the tokens of a prompt with no words, such as the chat template's
    tokens_per_word: float = 1

    def conversation(self, workload: Workload, index: int) -> Conversation:
        # The last prompt of each group has the image, so that it arrives while the others run.
        size = None if (index + 1) % workload.image_every else workload.image_size
        words = round(max(0, workload.input_len - self.fixed_tokens) / self.tokens_per_word)
        followups = (self.question(words) for _ in range(workload.turns - 1))
        return Conversation([self.question(words, size), *followups], bool(size))

    def question(self, words: int, image_size: tuple[int, int] | None = None) -> bytes:
        # A random number comes first, so that prompts differ within their first KV page.
        number = str(self.rng.integers(100_000, 1_000_000))
        content: Any = " ".join([number, *itertools.islice(self._words(), words)])
        if image_size:
            picture = {"type": "image_url", "image_url": {"url": self._picture(*image_size)}}
            content = [picture, {"type": "text", "text": content}]
        return json.dumps({"role": "user", "content": content}).encode()

    def _words(self) -> Iterator[str]:
        slots = [slot.split() for slot in SENTENCE]
        while True:
            *words, last = (slot[self.rng.integers(len(slot))] for slot in slots)
            yield from (*words, f"{last}.")

    def _picture(self, width: int, height: int) -> str:
        colours = self.rng.integers(0, 256, (9, 12, 3), np.uint8)
        smooth = np.asarray(Image.fromarray(colours).resize((width, height)))
        grain = self.rng.integers(-GRAIN, GRAIN, (height, width, 1), np.int16)
        file = io.BytesIO()
        Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(file, "JPEG")
        return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
