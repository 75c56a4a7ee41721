"""Returns freed heap memory to the system. glibc otherwise keeps what a burst has used."""

import ctypes

M_ARENA_MAX = -8


def trim_heap() -> None:
    """Calls `malloc_trim`, where the C library has it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def use_one_arena() -> None:
    """Makes all threads use glibc's main arena, the only one whose top `trim_heap` can shrink."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(M_ARENA_MAX, 1)
