"""How a request's tokens are chosen, and when it ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vlm_server.types.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
RANGES = {
    "temperature": (0, 2),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (1, math.inf),
    "logprobs": (0, 20),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    temperature: float = 1
    top_k: int = 0  # 0 or -1: no limit
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    seed: int | None = None
    max_tokens: int | None = None  # None: as many as the context holds
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report besides the drawn one
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise RequestError(f"must be {allowed}", name)
        if not 0 < self.repetition_penalty < math.inf:
            raise RequestError("must be finite and above 0", "repetition_penalty")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stop) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_LENGTH for text in stop):
            limit = f"at most {MAX_STOP_STRINGS} strings of at most {MAX_STOP_LENGTH} characters"
            raise RequestError(f"takes {limit}", "stop")
        object.__setattr__(self, "stop", tuple(text for text in stop if text))
