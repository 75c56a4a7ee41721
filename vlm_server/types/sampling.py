"""SamplingParams: how a request's tokens are sampled, and when it ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from vlm_server.types.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 128
RANGES = {
    "n": (1, 128),
    "temperature": (0, 2),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "thinking_token_budget": (0, math.inf),
    "logprobs": (0, 20),
    "prompt_logprobs": (0, 20),
}
OPTIONAL = "seed", "max_tokens", "thinking_token_budget", "logprobs", "prompt_logprobs"
INTEGERS = "n", "top_k", "min_tokens", *OPTIONAL


@dataclass(kw_only=True)  # not frozen, because scripts written for vLLM modify their params
class SamplingParams:
    n: int = 1
    temperature: float = 1
    top_k: int = 0  # 0 or -1: no limit
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    seed: int | None = None
    max_tokens: int | None = 16  # None: as many as the context holds
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # the number of top tokens to report besides the sampled one
    prompt_logprobs: int | None = None  # likewise, for each token of the prompt
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None  # if given, no other token is sampled
    bad_words: Sequence[str] | None = None
    thinking_token_budget: int | None = None
    structured_outputs: Mapping[str, Any] | None = None  # json, json_object, regex, choice, grammar

    def __post_init__(self) -> None:
        """Validates the values. The engine trusts them, and one of a wrong type would crash it."""
        for name, (low, high) in RANGES.items():
            if (value := getattr(self, name)) is None and name in OPTIONAL:
                continue
            if name in INTEGERS:
                setattr(self, name, value := _as_integer(value, name))
            if not (_is_number(value) and low <= value <= high):
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise RequestError(f"must be {allowed}", name)
        if not (_is_number(self.repetition_penalty) and 0 < self.repetition_penalty < math.inf):
            raise RequestError("must be finite and above 0", "repetition_penalty")
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise RequestError(f"is above max_tokens, which is {self.max_tokens}", "min_tokens")
        biases = (self.logit_bias or {}).values()
        if not all(_is_number(bias) and -100 <= bias <= 100 for bias in biases):
            raise RequestError("values must be from -100 to 100", "logit_bias")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if len(stop) > MAX_STOP_STRINGS or not all(
            isinstance(text, str) and len(text) <= MAX_STOP_LENGTH for text in stop
        ):
            limit = f"at most {MAX_STOP_STRINGS} strings of at most {MAX_STOP_LENGTH} characters"
            raise RequestError(f"takes {limit}", "stop")
        self.stop = tuple(text for text in stop if text)
        self.stop_token_ids = tuple(
            _as_integer(n, "stop_token_ids") for n in self.stop_token_ids or ()
        )
        if self.logit_bias:
            self.logit_bias = {
                _as_integer(n, "logit_bias"): bias for n, bias in self.logit_bias.items()
            }
        self._check_token_limits()

    def _check_token_limits(self) -> None:
        if (allowed := self.allowed_token_ids) is not None:
            self.allowed_token_ids = [_as_integer(n, "allowed_token_ids") for n in allowed]
            if not self.allowed_token_ids:
                raise RequestError("must not be empty", "allowed_token_ids")
        words = [self.bad_words] if isinstance(self.bad_words, str) else list(self.bad_words or ())
        if len(words) > MAX_BAD_WORDS or not all(
            isinstance(word, str) and 0 < len(word) <= MAX_BAD_WORD_LENGTH for word in words
        ):
            limit = f"at most {MAX_BAD_WORDS} strings of 1 to {MAX_BAD_WORD_LENGTH} characters"
            raise RequestError(f"takes {limit}", "bad_words")
        self.bad_words = words

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _as_integer(value: Any, name: str) -> int:
    """Converts any whole number, such as a numpy integer or 1e3, to an int."""
    if type(value) is not int and (not _is_number(value) or value % 1):
        raise RequestError(f"takes whole numbers, not {value!r:.40}", name)
    return int(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real)
