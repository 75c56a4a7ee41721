"""The memory that all graphs share for their intermediate values, and for large results."""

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
        self._returned: deque[Tensor] = deque(maxlen=2)  # a vision block's input and its output

    def lend(self, size: int) -> Tensor:
        """Bytes that come back when their last view goes. Fresh pages would have to be zeroed, and
        the heap would be left with hundreds of megabytes of holes."""
        memory = self._returned.pop() if self._returned else None
        if memory is None or len(memory) < size:
            memory = huge_page_buffer(size)
        loan = memory.numpy()[:size]
        weakref.finalize(loan, self._returned.append, memory)
        return torch.from_numpy(loan)

    def _reserve(self, size: int) -> None:
        self.memory = huge_page_buffer(size)
        self.aside = huge_page_buffer(size)  # for a graph that pauses

    def place(self, recording: Recording, elsewhere: set[int]) -> dict[int, int]:
        """An offset for every other buffer: the lowest that is free for all of its life."""
        uses = [
            [field.buffer for field in call.fields if isinstance(field, Symbol)]
            for call in recording.calls
        ]
        last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
        offsets: dict[int, int] = {}
        taken: list[tuple[int, int, int]] = []  # start, end, last use
        needed = 0
        for time, buffers in enumerate(uses):
            taken = [stretch for stretch in taken if stretch[2] >= time]
            for buffer in buffers:
                if buffer in offsets or buffer in elsewhere:
                    continue
                size = recording.sizes[buffer] + -recording.sizes[buffer] % ALIGNMENT
                offset = 0
                for start, end, _ in sorted(taken):
                    if offset + size > start:
                        offset = end
                offsets[buffer] = offset
                taken.append((offset, offset + size, last_use[buffer]))
                needed = max(needed, offset + size)
        if needed > len(self.memory):
            self._reserve(needed)
        return offsets
