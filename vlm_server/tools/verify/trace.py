"""The values that one model computed for a prompt and its answer."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.types.request import Prompt

Array = NDArray[Any]
MAX_ROWS = 512  # kept of each component; all rows of a photo would take gigabytes


class Component(NamedTuple):
    group: str
    name: str


TOKEN_IDS, PIXELS, POSITIONS = (
    Component(name, name) for name in ("token ids", "pixels", "positions")
)
PATCH_EMBEDDING = Component("patch embedding", "patch embedding")
VISION_ANGLES = Component("vision rotary angles", "vision rotary angles")
ANGLES = Component("decoder rotary angles", "decoder rotary angles")
EMBEDDINGS = Component("embeddings", "embeddings")


def block(index: int, part: str) -> Component:
    return Component("vision blocks", f"vision block {index} {part}")


def merger(index: int) -> Component:
    return Component("mergers", f"deepstack merger {index - 1}" if index else "merger")


def layer(index: int, part: str) -> Component:
    return Component("decoder layers", f"decoder layer {index} {part}")


class ForcedAnswer(NamedTuple):
    """A prompt, and the answer that both models are fed (teacher forcing)."""

    prompt: Prompt
    answer: list[int]


class Trace(NamedTuple):
    components: dict[Component, Array]  # [rows, width]
    logits: Array  # [answer tokens, vocabulary]


class ProbeResult(NamedTuple):
    traces: list[Trace]
    back_end: str
    on_cpu_kernels: bool
    quantizes_vision: bool  # a back end may keep the tower in bfloat16 under int8


def sampled_rows(count: int) -> Array:
    """Picks the rows to compare. It depends only on `count`, so both models pick the same."""
    return np.sort(np.random.default_rng(0).permutation(count)[:MAX_ROWS])
