"""The sizes that graphs are compiled for."""

from dataclasses import dataclass
from typing import Self

from vlm_server.settings.limits import Limits

MAX_VIEW_PATCHES = 16_384


@dataclass(frozen=True)
class Buckets:
    vision: tuple[int, ...]  # patches
    prefill: tuple[int, ...]  # new tokens of one sequence
    decode: tuple[int, ...]  # sequences
    head: tuple[int, ...]  # rows that need logits
    context: tuple[int, ...]  # tokens attended to, for a back end that pads them

    @classmethod
    def covering(cls, limits: Limits, view_patches: tuple[int, int]) -> Self:
        smallest, largest = view_patches
        packed = limits.step_patches // smallest * smallest
        return cls(
            vision=_doublings(smallest, max(largest, packed)),
            prefill=_doublings(32, min(limits.step_tokens, limits.context)),
            decode=_doublings(1, limits.sequences),
            head=_doublings(1, limits.sequences),
            context=_doublings(256, limits.context),
        )


def fit(sizes: tuple[int, ...], needed: int) -> int:
    """The smallest bucket that holds `needed`."""
    return min(size for size in sizes if size >= needed)


def _doublings(first: int, last: int) -> tuple[int, ...]:
    return (*(first << n for n in range(last.bit_length()) if first << n < last), last)
