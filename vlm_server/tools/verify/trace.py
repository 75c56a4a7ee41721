"""What one side computed for a prompt and its answer, under names that both sides use."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.types.request import Prompt

Array = NDArray[Any]
MOST_ROWS = 512  # of each component; all of a photo's would take gigabytes


class Place(NamedTuple):
    group: str
    name: str


TOKEN_IDS, PIXELS, POSITIONS = (Place(name, name) for name in ("token ids", "pixels", "positions"))
PATCH_EMBEDDING = Place("patch embedding", "patch embedding")
VISION_ANGLES = Place("vision rotary angles", "vision rotary angles")
ANGLES = Place("decoder rotary angles", "decoder rotary angles")
EMBEDDINGS = Place("embeddings", "embeddings")


def block(index: int, part: str) -> Place:
    return Place("vision blocks", f"vision block {index} {part}")


def merger(index: int) -> Place:
    return Place("mergers", f"deepstack merger {index - 1}" if index else "merger")


def layer(index: int, part: str) -> Place:
    return Place("decoder layers", f"decoder layer {index} {part}")


class ForcedAnswer(NamedTuple):
    """Both sides are fed this answer, whatever they would have said."""

    prompt: Prompt
    answer: list[int]


class Trace(NamedTuple):
    components: dict[Place, Array]  # [rows, width]
    logits: Array  # [answer tokens, vocabulary]


class ProbeResult(NamedTuple):
    traces: list[Trace]
    back_end: str
    on_cpu_kernels: bool
    rounds_vision: bool  # a back end may decline to


def kept_rows(count: int) -> Array:
    """Depends on the count alone, so that both sides keep the same ones."""
    return np.sort(np.random.default_rng(0).permutation(count)[:MOST_ROWS])
