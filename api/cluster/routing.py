"""Which replica a request goes to."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

MOST_MARKS = 4096
MOST_LEAD = 8  # open requests beyond the idlest replica's


@dataclass(eq=False)
class Replica:
    """One life of a replica: the next has empty caches, and a record of its own."""

    url: str
    is_up: bool = True
    open_requests: int = 0
    marks: dict[int, None] = field(default_factory=dict)  # the latest last

    def remember(self, marks: set[int]) -> None:
        for mark in marks:
            self.marks.pop(mark, None)
            self.marks[mark] = None
        for mark in list(itertools.islice(self.marks, max(0, len(self.marks) - MOST_MARKS))):
            del self.marks[mark]


def choose(replicas: list[Replica], marks: set[int], batch_size: int) -> Replica:
    """Of those that are not overloaded, the one that has seen most of the marks."""
    too_many = min(one.open_requests for one in replicas) + min(MOST_LEAD, batch_size)
    return max(
        (one for one in replicas if one.open_requests < too_many),
        key=lambda one: (len(one.marks.keys() & marks), -one.open_requests, -len(one.marks)),
    )


def marks_of(body: dict[str, Any]) -> set[int]:
    """One for each picture, clip or file, and one for the conversation's opening.

    The body may have any shape, since it is the replica that refuses a wrong one.
    """
    turns = body.get("messages") or body.get("input") or body.get("prompt")
    turns = turns if isinstance(turns, list) else [turns]
    opening = []
    for turn in turns[:MOST_MARKS]:
        opening.append(turn)
        if not isinstance(turn, dict) or turn.get("role") == "user":
            break
    things = [opening, *itertools.islice(_media(turns), MOST_MARKS)]
    salt = _fingerprint(body.get("cache_salt"))
    return {hash((salt, _fingerprint(thing))) for thing in things if thing != [None]}


def _media(turns: Iterable[Any]) -> Iterator[Any]:
    for turn in turns:
        if isinstance(turn, dict) and isinstance(parts := turn.get("content"), list):
            yield from (part for part in parts if isinstance(part, dict) and "text" not in part)


def _fingerprint(value: Any) -> int:
    """Unlike JSON, it copies no picture."""
    if isinstance(value, dict):
        return hash(frozenset((key, _fingerprint(inner)) for key, inner in value.items()))
    return hash(tuple(map(_fingerprint, value)) if isinstance(value, list) else value)
