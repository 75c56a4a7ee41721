"""Rotary position embeddings (RoPE): their config keys and their frequencies, without torch."""

import logging
import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Frequencies = NDArray[np.float64]
ORIGINAL_CONTEXT = "original_max_position_embeddings"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's context extension. The fields are named as in its config."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def scale(self, frequencies: Frequencies) -> Frequencies:
        """Divides the low frequencies by `factor`, with a linear ramp up to the unscaled ones.

        A frequency is low if it makes fewer than `low_freq_factor` full rotations over the original
        context, and stays unscaled if it makes more than `high_freq_factor`.
        """
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        ramp = [self.low_freq_factor, self.high_freq_factor]
        return frequencies * np.interp(turns, ramp, [1 / self.factor, 1])


@dataclass(frozen=True)
class YarnScaling:
    """YaRN's context extension (arXiv:2309.00071). The fields are named as in its config."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float  # multiplies queries and keys, by way of the cosines and sines
    # Frequencies with more full rotations over the original context than this are not scaled.
    beta_fast: float
    beta_slow: float  # frequencies with fewer rotations than this are divided by `factor`
    truncate: bool  # whether the ramp from `beta_fast` to `beta_slow` is rounded to whole indices
    rope_theta: float

    @classmethod
    def parse(cls, rope: dict[str, Any], max_position_embeddings: int) -> Self:
        if (factor := rope["factor"]) is None:
            factor = max_position_embeddings / rope[ORIGINAL_CONTEXT]
        beta_fast, beta_slow = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
        if min(factor, rope[ORIGINAL_CONTEXT], beta_fast, beta_slow) <= 0:
            keys = f"factor, {ORIGINAL_CONTEXT}, beta_fast and beta_slow"
            raise ValueError(f"YaRN's {keys} must be positive")
        if (attention_factor := rope.get("attention_factor")) is None:
            attention_factor = _mscale(factor, 1)
            if rope.get("mscale") and rope.get("mscale_all_dim"):
                attention_factor = _mscale(factor, rope["mscale"])
                attention_factor /= _mscale(factor, rope["mscale_all_dim"])
        return cls(
            factor,
            rope[ORIGINAL_CONTEXT],
            float(attention_factor),
            beta_fast,
            beta_slow,
            bool(rope.get("truncate", True)),
            rope["rope_theta"],
        )

    def scale(self, frequencies: Frequencies) -> Frequencies:
        """Divides the low frequencies by `factor`, with a ramp that is linear in their index."""
        count = len(frequencies)

        def index_with(turns: float) -> float:
            wavelength = self.original_max_position_embeddings / turns
            return count * math.log(wavelength / (2 * math.pi), self.rope_theta)

        first, last = index_with(self.beta_fast), index_with(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        # transformers limits the ramp's end by the head size, not by the number of frequencies.
        first, last = max(first, 0), min(last, 2 * count - 1)
        ramp = np.clip((np.arange(count) - first) / ((last - first) or 0.001), 0, 1)
        return np.asarray(frequencies * (1 - ramp + ramp / self.factor))


RopeScaling = Llama3Scaling | YarnScaling


class MRope(NamedTuple):
    """Multimodal RoPE: each frequency follows one position axis, of time, height and width."""

    sections: tuple[int, ...]  # the number of frequencies for each axis
    interleaved: bool  # the axes take turns, instead of having one contiguous section each

    def configured(self, rope: dict[str, Any], head_dim: int) -> "MRope":
        """Applies a checkpoint's `mrope_section` to a family's default."""
        sections = tuple(rope.get("mrope_section", self.sections))
        if len(sections) != len(self.sections):
            raise ValueError("mrope_section must have three numbers")
        if not self.interleaved and (min(sections) < 0 or sum(sections) != head_dim // 2):
            raise ValueError(f"mrope_section must add up to half the head size, {head_dim // 2}")
        # transformers ignores this key and other servers obey it, so its meaning is unclear.
        if rope.get("mrope_interleaved") not in (None, self.interleaved):
            expected = str(self.interleaved).lower()
            raise ValueError(f"mrope_interleaved must be {expected} for this model type")
        return MRope(sections, self.interleaved)


def rope_parameters(
    config: dict[str, Any], supported_types: tuple[str, ...], partial_rotary: bool = False
) -> dict[str, Any]:
    """Reads a decoder's or a vision encoder's RoPE keys.

    As in transformers, `rope_scaling` replaces all of `rope_parameters`. `partial_rotary` says
    that the model type follows `partial_rotary_factor`.
    """
    newer = config.get("rope_parameters") or {}
    rope = dict(config.get("rope_scaling") or newer)
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope["rope_theta"] = rope.get("rope_theta") or config.get("rope_theta") or 10_000
    if rope["rope_type"] not in supported_types:
        raise ValueError(f"rope scaling of type {rope['rope_type']!r} is not supported")
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("rope_parameters for each layer type are not supported")
    factor = rope.setdefault("partial_rotary_factor", config.get("partial_rotary_factor"))
    # In other model types transformers ignores the key and other servers obey it.
    if factor not in (None, 1) and not partial_rotary:
        raise ValueError("a partial_rotary_factor other than 1 is not supported")
    if lost := sorted(key for key, value in newer.items() if rope.get(key) != value):
        log.warning("rope_scaling replaces rope_parameters, as in transformers. Unused: %s", lost)
    return rope


def parse_scaling(rope: dict[str, Any], config: dict[str, Any]) -> RopeScaling | None:
    """Reads the context extension from `rope_parameters(config)`, if it names one."""
    context = config["max_position_embeddings"]
    original = config.get(ORIGINAL_CONTEXT, rope.get(ORIGINAL_CONTEXT, context))
    rope = rope | {ORIGINAL_CONTEXT: original}
    if rope["rope_type"] == "llama3":
        return Llama3Scaling(*(rope[field.name] for field in fields(Llama3Scaling)))
    return YarnScaling.parse(rope, context) if rope["rope_type"] == "yarn" else None


def parse_rotary_dim(rope: dict[str, Any], head_dim: int) -> int:
    """Reads from `rope_parameters(config)` how many of a head's first channels RoPE turns."""
    if (factor := rope["partial_rotary_factor"]) in (None, 1):
        return head_dim
    if (rotary_dim := int(head_dim * factor)) not in range(2, head_dim + 1, 2):
        raise ValueError(
            f"partial_rotary_factor is {factor}, and must select an even number of a head's "
            f"{head_dim} channels"
        )
    return rotary_dim


def frequencies(rotary_dim: int, theta: float, scaling: RopeScaling | None) -> NDArray[np.float32]:
    """Gives the rotary_dim / 2 frequencies (transformers' `inv_freq`), in radians per position."""
    unscaled = theta ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    return np.array(scaling.scale(unscaled) if scaling else unscaled, np.float32)


def frequency_axes(rotary_dim: int, mrope: MRope | None) -> NDArray[np.int32]:
    """Gives the position axis that each frequency follows. Without M-RoPE all follow the first."""
    axes = np.zeros(rotary_dim // 2, np.int32)
    if mrope and mrope.interleaved:  # time gets the frequencies that height and width leave
        step = len(mrope.sections)
        for axis, count in enumerate(mrope.sections):
            axes[axis : step * count : step] = axis
    elif mrope:
        axes[:] = np.arange(len(mrope.sections)).repeat(mrope.sections)
    return axes


def _mscale(factor: float, weight: float) -> float:
    """Computes YaRN's attention factor. A `weight` of 1 gives the formula of the YaRN paper."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))
