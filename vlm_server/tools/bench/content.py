"""Pictures and prose that no cache has seen."""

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
GRAIN = 12  # without it the file would be far smaller than a photo's, and quicker to decode


class Conversation(NamedTuple):
    questions: list[bytes]  # the user's messages, as JSON
    has_image: bool


@dataclass
class PromptGenerator:
    dice: np.random.Generator
    fixed_tokens: int = 0  # in a prompt without prose
    tokens_per_word: float = 1

    def conversation(self, workload: Workload, index: int) -> Conversation:
        # The last of each group has the picture, so that it finds the others under way.
        size = None if (index + 1) % workload.image_every else workload.image_size
        words = round(max(0, workload.input_len - self.fixed_tokens) / self.tokens_per_word)
        followups = (self.question(words) for _ in range(workload.turns - 1))
        return Conversation([self.question(words, size), *followups], bool(size))

    def question(self, words: int, image_size: tuple[int, int] | None = None) -> bytes:
        # The number comes first, so that two prompts part before their first KV page ends.
        number = str(self.dice.integers(100_000, 1_000_000))
        content: Any = " ".join([number, *itertools.islice(self._words(), words)])
        if image_size:
            picture = {"type": "image_url", "image_url": {"url": self._picture(*image_size)}}
            content = [picture, {"type": "text", "text": content}]
        return json.dumps({"role": "user", "content": content}).encode()

    def _words(self) -> Iterator[str]:
        slots = [slot.split() for slot in SENTENCE]
        while True:
            *words, last = (slot[self.dice.integers(len(slot))] for slot in slots)
            yield from (*words, f"{last}.")

    def _picture(self, width: int, height: int) -> str:
        colours = self.dice.integers(0, 256, (9, 12, 3), np.uint8)
        smooth = np.asarray(Image.fromarray(colours).resize((width, height)))
        grain = self.dice.integers(-GRAIN, GRAIN, (height, width, 1), np.int16)
        file = io.BytesIO()
        Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(file, "JPEG")
        return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
