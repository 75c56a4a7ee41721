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
    encoders: int = 1  # copies of the vision tower, which work side by side
    step_patches: int = 2048  # for each encoder; a view alone may be larger
    encoder_cache_tokens: int = 8192
