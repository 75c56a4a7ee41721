"""The capacities that the scheduler keeps to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    context: int
    sequences: int
    step_tokens: int
    page_size: int
    pages: int  # with the padding page
    prefix_caching: bool = True
    chunked_prefill: bool = True
    step_patches: int = 2048  # a step encodes no more, unless one view alone is larger
    encoder_cache_tokens: int = 8192
