"""The values that one model computed for a prompt and its answer."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.reference import Reference, Tap
from vlm_server.types.request import Prompt

Array = NDArray[Any]
MAX_ROWS = 512  # rows kept per component; all the rows for a photo would take gigabytes


class Component(NamedTuple):
    """A value that is compared between our model and transformers'."""

    name: str
    group: str  # components of one group share a row of the printed table
    # True if it is computed in float32 under any settings. It must then meet the tolerance,
    # whatever the bfloat16 baseline's error.
    is_float32: bool = False


TOKEN_IDS, PIXELS, POSITIONS = (Component(n, n) for n in ("token ids", "pixels", "positions"))
WINDOW_MASK = Component("window mask", "window mask")  # each token's number of keys in a window


def reference_of(architecture: Architecture, checkpoint: Checkpoint) -> Reference:
    return architecture.reference(checkpoint, architecture.decoder, architecture.vision)


def tap_component(tap: Tap) -> Component:
    """Names a tap's component. The group of "decoder layer 3 MLP" is "decoder layers"."""
    return Component(tap.name, re.sub(r" \d.*", "s", tap.name), tap.is_rotary)


def feature_components(reference: Reference) -> list[Component]:
    """Names the vision encoder's feature maps, in their order."""
    names = "merger", *(tap.name for tap in reference.extra_feature_taps())
    return [Component(name, "mergers") for name in names]


class ForcedAnswer(NamedTuple):
    """A prompt, and the answer that both models are fed (teacher forcing)."""

    prompt: Prompt
    answer: list[int]
    in_small_chunks: bool = False  # how the prompt is prefilled


class Trace(NamedTuple):
    components: dict[Component, Array]  # [rows, width]
    logits: Array  # [answer tokens, vocabulary]


class ProbeResult(NamedTuple):
    traces: list[Trace]
    back_end: str
    on_cpu_kernels: bool
    quantizes_vision: bool  # a back end may keep the tower in bfloat16 under int8
    # The widths of the integer `QuantizedWeights` whose inputs the back end rounds to int8.
    bits_with_int8_inputs: tuple[int, ...] = ()


def sampled_rows(count: int) -> Array:
    """Picks the rows to compare. It depends only on `count`, so both models pick the same."""
    return np.sort(np.random.default_rng(0).permutation(count)[:MAX_ROWS])
