"""A weight reader that takes packed layers from a cache file's entries where it can."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from vlm_server.kernels.weights import WeightReader
from vlm_server.runner.weight_cache.file import Entry, Layers

Method = TypeVar("Method", bound=Callable[..., Layers])


@dataclass
class Ledger:
    """The entries in the cache file, and those that a reader and its copies have used."""

    cached: dict[str, Entry]
    on_packed: Callable[[], None]
    loaded: dict[str, Entry] = field(default_factory=dict)
    packing_seconds: float = 0.0


def _cached(method: Method) -> Method:
    def load(reader: "CachingReader", *args: Any, **kwargs: Any) -> Layers:
        call = json.dumps([method.__name__, args, kwargs, reader.changed_options], sort_keys=True)
        return reader.load(call, lambda: method(reader, *args, **kwargs))

    return cast(Method, load)


class CachingReader(WeightReader):
    """Overrides each method that packs. An entry is found by the call that produced it."""

    table = _cached(WeightReader.table)
    _pack_outputs = _cached(WeightReader._pack_outputs)
    _pack_inputs = _cached(WeightReader._pack_inputs)
    separate_experts = _cached(WeightReader.separate_experts)
    fused_experts = _cached(WeightReader.fused_experts)

    def __init__(self, ledger: Ledger, *args: Any) -> None:
        """`args` are those of `WeightReader`."""
        super().__init__(*args)
        self._initial = dict(vars(self))
        self.ledger, self.stored = ledger, frozenset(self.unread)

    @property
    def changed_options(self) -> dict[str, object]:
        """The attributes that a method such as `unquantized` has changed in this copy."""
        now = vars(self)
        return {name: now[name] for name, value in self._initial.items() if now[name] != value}

    def load(self, call: str, pack: Callable[[], Layers]) -> Layers:
        ledger = self.ledger
        entry = ledger.loaded.get(call) or ledger.cached.get(call)
        ledger.loaded[call] = used = entry or self._pack(pack)
        self.unread.difference_update(used.sources)
        if not entry:
            ledger.on_packed()
        return used.layers

    def _pack(self, pack: Callable[[], Layers]) -> Entry:
        unread, began = set(self.unread), time.perf_counter()
        self.unread.update(self.stored)  # so that a tensor shows even if it was read before
        try:
            return Entry(pack(), sorted(self.stored - self.unread))
        finally:
            self.unread.intersection_update(unread)
            self.ledger.packing_seconds += time.perf_counter() - began
