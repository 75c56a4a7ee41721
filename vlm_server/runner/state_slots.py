"""Lays out the slots that one graph reads recurrent states from, and saves them to."""

import numpy as np

from vlm_server.types.step import EMPTY_SLOT, Chunk


class StateSlots:
    """The host arrays of a `StateBatch`.

    The kernels trust rows and slots, and compute the sequences in any order. So the ranges are
    checked here, and so is that no sequence saves to a slot that another one uses.
    """

    def __init__(self, num_seqs: int, max_saves: int, num_slots: int) -> None:
        self.initial = np.full(num_seqs, EMPTY_SLOT, np.int32)
        self.saves = np.zeros((max_saves, 2), np.int32)
        self._initial_cells, self._save_cells = self.initial.data, self.saves.data
        self._num_slots = num_slots
        self._used = 0, 0  # the numbers of sequences and of saves in the previous batch

    def write(self, chunks: list[Chunk]) -> None:
        saved_by: dict[int, int] = {}  # the sequence that saves to each slot
        row = count = 0
        for sequence, chunk in enumerate(chunks):
            previous, chunk_end = chunk.start, chunk.end
            for end, slot in chunk.state_saves:
                if not previous < end <= chunk_end:
                    raise IndexError(f"a state after token {end} is out of order or of its chunk")
                if not EMPTY_SLOT < slot < self._num_slots:
                    raise IndexError(f"no state can be saved to slot {slot} of {self._num_slots}")
                if saved_by.setdefault(slot, sequence) != sequence:
                    raise IndexError(f"two sequences save their states to slot {slot}")
                self._save_cells[count, 0] = row + end - 1 - chunk.start
                self._save_cells[count, 1] = slot
                previous, count = end, count + 1
            row += chunk_end - chunk.start
        for sequence, chunk in enumerate(chunks):
            if not 0 <= (slot := chunk.state_slot) < self._num_slots:
                raise IndexError(f"state slot {slot} is outside the pool of {self._num_slots}")
            if saved_by.get(slot, sequence) != sequence:
                raise IndexError(f"a sequence reads state slot {slot} while another saves to it")
            self._initial_cells[sequence] = slot
        if (len(chunks), count) != self._used:
            self._used = len(chunks), count
            self.initial[len(chunks) :], self.saves[count:] = EMPTY_SLOT, 0
