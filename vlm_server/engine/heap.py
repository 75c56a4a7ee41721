"""glibc keeps whatever a burst has left between its blocks, unless it is asked."""

import ctypes

M_ARENA_MAX = -8


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def use_one_arena() -> None:
    """Makes threads share one heap, since `trim_heap` cannot shrink the top of any other."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(M_ARENA_MAX, 1)
