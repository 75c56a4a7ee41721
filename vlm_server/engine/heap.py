"""Controls glibc's heap, which would keep what a burst has used, and the garbage collector."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

M_ARENA_MAX = -8


def trim_heap() -> None:
    """Calls `malloc_trim`, where the C library has it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def paused_collection() -> Iterator[None]:
    """Speeds up imports: the garbage collector neither runs, nor later walks what they made."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def use_one_arena() -> None:
    """Makes all threads use glibc's main arena, the only one whose top `trim_heap` can shrink."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(M_ARENA_MAX, 1)
