"""Cache-aware routing: chooses the replica that has probably cached most of a request."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

MAX_CACHE_KEYS = 4096
# The fields that can hold a prompt's start. A reranker's prompts all begin with the query.
PROMPT_FIELDS = "messages", "input", "prompt", "query", "queries", "text_1", "data_1"
MAX_IMBALANCE = 8  # a replica with this many more open requests than the idlest is overloaded


@dataclass(eq=False)
class Replica:
    """The routing state of one replica process. A restarted replica gets a new record."""

    url: str
    is_up: bool = True
    open_requests: int = 0
    cache_keys: dict[int, None] = field(default_factory=dict)  # in least-recently-used order

    def remember(self, cache_keys: set[int]) -> None:
        for cache_key in cache_keys:
            self.cache_keys.pop(cache_key, None)
            self.cache_keys[cache_key] = None
        excess = max(0, len(self.cache_keys) - MAX_CACHE_KEYS)
        for cache_key in list(itertools.islice(self.cache_keys, excess)):
            del self.cache_keys[cache_key]


def choose(replicas: list[Replica], cache_keys: set[int], batch_size: int) -> Replica:
    """Returns the replica that has seen most of the keys, among those that are not overloaded."""
    limit = min(one.open_requests for one in replicas) + min(MAX_IMBALANCE, batch_size)
    return max(
        (one for one in replicas if one.open_requests < limit),
        key=lambda one: (
            len(one.cache_keys.keys() & cache_keys),
            -one.open_requests,
            -len(one.cache_keys),
        ),
    )


def cache_keys_of(body: dict[str, Any]) -> set[int]:
    """Returns a hash of each image, video or file, and one of the conversation's first turns.

    The body may have any shape, because it is the replica that validates it.
    """
    turns = next(filter(None, map(body.get, PROMPT_FIELDS)), None)
    turns = turns if isinstance(turns, list) else [turns]
    opening = []
    for turn in turns[:MAX_CACHE_KEYS]:
        opening.append(turn)
        if not isinstance(turn, dict) or turn.get("role") == "user":
            break
    cacheable = [opening, *itertools.islice(_media(turns), MAX_CACHE_KEYS)]
    # The model's name may be a LoRA adapter's, and adapters share no cache entries.
    salt = _fingerprint([body.get("cache_salt"), body.get("model")])
    return {hash((salt, _fingerprint(item))) for item in cacheable if item != [None]}


def _media(turns: Iterable[Any]) -> Iterator[Any]:
    for turn in turns:
        if isinstance(turn, dict) and isinstance(parts := turn.get("content"), list):
            yield from (part for part in parts if isinstance(part, dict) and "text" not in part)


def _fingerprint(value: Any) -> int:
    """Hashes a JSON value without serialising it, which would copy its images."""
    if isinstance(value, dict):
        keys = value.keys() - {"cache_control"}  # Anthropic's clients move this mark with each turn
        return hash(frozenset((key, _fingerprint(value[key])) for key in keys))
    return hash(tuple(map(_fingerprint, value)) if isinstance(value, list) else value)
