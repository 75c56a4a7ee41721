"""The slots of recurrent layers' states, and the snapshots among them that give prefix hits.

One pool serves both. A sequence has one slot of its own, which its chunks update in place. Any
other save goes to a fresh slot: a draft token's state, or a state at the end of a page. Once
accepted, the latter enters the prefix cache under that page's key, as a snapshot. A snapshot is
only ever read, so sequences can share it and nothing is copied.
"""

from dataclasses import dataclass, field

from vlm_server.engine.page_pool import PagePool
from vlm_server.engine.sequence import Sequence
from vlm_server.types.step import EMPTY_SLOT, MAX_SNAPSHOTS_PER_CHUNK, Chunk, StateSave


@dataclass
class HeldSlots:
    """A running sequence's state slots, and the cache keys of its last two turns' snapshots."""

    own: int = EMPTY_SLOT
    current: int = EMPTY_SLOT  # what its next chunk reads: `own`, or the slot of a snapshot
    others: list[int] = field(default_factory=list)  # all that it holds besides `own`
    planned: list[int] = field(default_factory=list)  # the points that this step's prefill saves
    turn: list[bytes] = field(default_factory=list)  # the snapshots that only its chat can use
    previous_turn: list[bytes] = field(default_factory=list)
    answer: list[bytes] = field(default_factory=list)  # its last two snapshots within the answer


class RecurrentStateManager:
    """Snapshots are optional: one is skipped if no slot is available, and any can be evicted.

    They are evicted least recently used first, but a chat's new turn first gives up the previous
    turn's. So a chat keeps four or five, however long it runs.
    """

    def __init__(self, pool: PagePool, page_size: int, takes_snapshots: bool) -> None:
        self.pool = pool
        self.held: dict[Sequence, HeldSlots] = {}
        self._page_size, self._takes_snapshots = page_size, takes_snapshots
        self._turn_by_slot: dict[int, list[bytes]] = {}  # empty for a snapshot that chats share

    def longest_hit(self, sequence: Sequence, start: int, end: int) -> int:
        """Returns the last page count after `start`, up to `end`, with a snapshot; else `start`."""
        while end > start and self.pool.prefix_cache.get(sequence.page_key(end - 1)) is None:
            end -= 1
        return end

    def admit(self, sequence: Sequence, hit: int) -> None:
        """Gives a sequence a slot, and starts it from its snapshot after `hit` pages, if any."""
        held = self.held[sequence] = HeldSlots()
        if hit:
            self.adopt(sequence, hit)
        if self._takes_snapshots:  # a missed snapshot, unlike a page, is seldom cached again
            for index in range(hit, sequence.logits_start // self._page_size):
                self.pool.count_miss(sequence.page_key(index))
        if self.pool.num_available():
            held.own = self.pool.allocate()
        else:  # the snapshot was in the last available slot, so the sequence takes it over
            held.own = held.others.pop()
            self.pool.prefix_cache.discard(held.own)

    def adopt(self, sequence: Sequence, hit: int) -> None:
        """Makes a sequence go on from its snapshot after `hit` pages."""
        held, key = self.held[sequence], sequence.page_key(hit - 1)
        held.current = slot = self.pool.prefix_cache[key]
        self.pool.acquire([slot])
        self.pool.release(held.others)
        held.others, turn = [slot], self._turn_by_slot[slot]
        if hit * self._page_size >= sequence.prompt_length:  # it was preempted or paused
            held.turn, held.answer = turn, [key]
        elif turn:
            held.turn, held.previous_turn = [key], [each for each in turn if each != key]
        if 0 < (query := sequence.resume_points.query) < hit:
            self._keep(held, sequence.page_key(query - 1))

    def is_about_to_hit(self, sequence: Sequence) -> bool:
        """Whether this step takes a snapshot that would save a sequence more than a page."""
        start = sequence.num_computed_tokens // self._page_size
        end = sequence.logits_start // self._page_size
        return any(
            start + 1 < point <= end and sequence.page_key(point - 1) == other.page_key(point - 1)
            for other, held in self.held.items()
            for point in held.planned
        )

    def with_slots(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Returns a chunk with the slots that it reads and saves. Each draft must have a slot."""
        held, end = self.held[sequence], chunk.end - chunk.num_draft_tokens
        drafts = [self._new_save(held, each + 1) for each in range(end, chunk.end)]
        saves = self._plan_snapshots(sequence, chunk, end) if self._takes_snapshots else []
        if not saves or saves[-1].end < end:
            saves.append(StateSave(end, held.own))
        source, held.current = held.current, saves[-1].slot
        return chunk._replace(state_slot=source, state_saves=(*saves, *drafts))

    def commit(self, sequence: Sequence, chunk: Chunk) -> None:
        """Caches a computed chunk's snapshots, and rolls back its rejected drafts."""
        held, accepted = self.held[sequence], sequence.num_computed_tokens
        if not held.others:
            return
        for end, slot in chunk.state_saves:
            is_page_end = end <= accepted and end % self._page_size == 0
            if is_page_end and self._takes_snapshots and slot != held.own:
                self._cache(sequence, end // self._page_size, slot)
        last = chunk.state_saves[-1].slot
        used = {chunk.state_slot, *(save.slot for save in chunk.state_saves)}
        if chunk.num_draft_tokens:
            held.current = last = dict(chunk.state_saves)[accepted]
            if last != held.own and last not in self.pool.prefix_cache:
                used.add(held.own)
                held.others[held.others.index(last)], held.own = held.own, last
        # With async scheduling it also holds the next step's slots, which `used` leaves out.
        used.remove(last)
        self.pool.release([slot for slot in held.others if slot in used])
        held.others, held.planned = [slot for slot in held.others if slot not in used], []

    def release(self, sequence: Sequence) -> None:
        held = self.held.pop(sequence)
        self.pool.release([held.own, *held.others])

    def _keep(self, held: HeldSlots, key: bytes) -> None:
        """Carries an earlier turn's snapshot, if it is still cached, over to this turn."""
        if (slot := self.pool.prefix_cache.get(key)) is None:
            return
        self.pool.touch([slot])
        if key in held.previous_turn:
            held.previous_turn.remove(key)
            held.turn.append(key)
            self._turn_by_slot[slot] = held.turn

    def _plan_snapshots(self, sequence: Sequence, chunk: Chunk, end: int) -> list[StateSave]:
        """Allocates slots for the snapshots of a chunk's tokens before `end`, in their order."""
        first, last = chunk.start // self._page_size, end // self._page_size
        if first == last:
            return []
        held = self.held[sequence]
        points = [] if chunk.is_decode else self._missing_points(sequence, first, last)
        if points:
            self._evict_first(held.previous_turn)
            held.previous_turn = []
        if end >= sequence.length and last * self._page_size >= sequence.prompt_length:
            points.append(last)
        points = sorted(points[: min(MAX_SNAPSHOTS_PER_CHUNK, self.pool.num_available())])
        held.planned = [] if chunk.is_decode else points
        return [self._new_save(held, point * self._page_size) for point in points]

    def _missing_points(self, sequence: Sequence, first: int, last: int) -> list[int]:
        """Returns the prompt's resume points after `first`, up to `last`, that lack a snapshot."""
        return [
            point
            for point in dict.fromkeys(sequence.resume_points)
            if first < point <= last
            and point * self._page_size < sequence.prompt_length
            and self.pool.prefix_cache.get(sequence.page_key(point - 1)) is None
        ]

    def _new_save(self, held: HeldSlots, end: int) -> StateSave:
        held.others.append(slot := self.pool.allocate())
        return StateSave(end, slot)

    def _cache(self, sequence: Sequence, point: int, slot: int) -> None:
        held, key = self.held[sequence], sequence.page_key(point - 1)
        if self.pool.prefix_cache.get(key) is not None:
            return
        self.pool.cache(key, slot)
        if point * self._page_size >= sequence.prompt_length:
            self._replace_answer_snapshot(held, key)
        if sequence.resume_points.is_shared(point):
            self._turn_by_slot[slot] = []
        else:
            self._turn_by_slot[slot] = held.turn
            held.turn.append(key)

    def _replace_answer_snapshot(self, held: HeldSlots, key: bytes) -> None:
        """Replaces the answer's snapshot. The answer may end anywhere, so each page gets one.

        The previous one stays until its slot is needed, because the client may never see the last
        tokens: the front end finds a stop string or a tool call's end a few steps late.
        """
        for outdated in held.answer[:-1]:
            self.pool.uncache(outdated)
            held.turn[:] = [each for each in held.turn if each != outdated]
        self._evict_first(held.answer[-1:])
        held.answer = [*held.answer[-1:], key]

    def _evict_first(self, keys: list[bytes]) -> None:
        for key in keys:
            if (slot := self.pool.prefix_cache.get(key)) is not None:
                self.pool.prefix_cache.evict_first(slot)
