"""glibc keeps whatever a burst has left between its blocks, unless it is asked."""

import ctypes


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
