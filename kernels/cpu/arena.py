"""The memory that all graphs share for intermediate values and for large results."""

import weakref
from collections import deque

import torch
from torch import Tensor

from vlm_server.kernels.cpu.recording import Recording, Symbol
from vlm_server.kernels.memory import huge_page_buffer

ALIGNMENT = 64


class Arena:
    def __init__(self) -> None:
        self._reserve(ALIGNMENT)
        # Buffers that `borrow` can reuse: a vision block needs one for its input and one for its
        # output.
        self._free: deque[Tensor] = deque(maxlen=2)

    def borrow(self, size: int) -> Tensor:
        """Returns a buffer of `size` bytes, which is reused once its last view has been freed.

        Allocating a new buffer each time would mean zeroing new pages, and would leave hundreds of
        megabytes of fragmentation in the heap.
        """
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            memory = huge_page_buffer(size)
        view = memory.numpy()[:size]
        weakref.finalize(view, self._free.append, memory)
        return torch.from_numpy(view)

    def _reserve(self, size: int) -> None:
        self.memory = huge_page_buffer(size)
        # A resumable graph keeps its values here, because other graphs use `memory` in its pauses.
        self.resumable_memory = huge_page_buffer(size)

    def place(self, recording: Recording, external: set[int]) -> dict[int, int]:
        """Returns the arena offset of each buffer not in `external`, growing the arena if needed.

        A buffer gets the lowest offset that is free from its first use to its last.
        """
        uses = [
            [field.buffer for field in call.fields if isinstance(field, Symbol)]
            for call in recording.calls
        ]
        last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
        offsets: dict[int, int] = {}
        live: list[tuple[int, int, int]] = []  # start, end, last use
        needed = 0
        for time, buffers in enumerate(uses):
            live = [interval for interval in live if interval[2] >= time]
            for buffer in buffers:
                if buffer in offsets or buffer in external:
                    continue
                size = recording.sizes[buffer] + -recording.sizes[buffer] % ALIGNMENT
                offset = 0
                for start, end, _ in sorted(live):
                    if offset + size > start:
                        offset = end
                offsets[buffer] = offset
                live.append((offset, offset + size, last_use[buffer]))
                needed = max(needed, offset + size)
        if needed > len(self.memory):
            self._reserve(needed)
        return offsets
