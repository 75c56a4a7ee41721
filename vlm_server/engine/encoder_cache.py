"""Which views' features the runner holds, and which it is working on."""

from collections import OrderedDict
from collections.abc import Iterable

from vlm_server.engine.prefill_budget import PrefillBudget
from vlm_server.settings.limits import Limits
from vlm_server.types.request import Span
from vlm_server.types.step import StepPlan, View

LEAST_SHARE = 1e-3  # of a round in a step, however slow the machine seems


class EncoderCache:
    """Views are encoded in rounds. One round is under way at a time, over one step or many.

    Features in use may exceed the cache's capacity, so a prompt never waits for room here.
    """

    def __init__(self, limits: Limits, pace: PrefillBudget) -> None:
        self._limits, self._pace = limits, pace
        self._room = limits.encoder_cache_tokens
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # tokens; the longest unused first
        self._round: dict[bytes, View] = {}
        self._done = 0.0  # the share of the round

    def has(self, span: Span) -> bool:
        return span.digest in self._cached

    def use(self, span: Span) -> None:
        self._cached.move_to_end(span.digest)

    def advance(self, plan: StepPlan, needed: list[View], later: Iterable[View]) -> None:
        """Goes on with the round, or begins one with some of these views."""
        if plan.encode_until:
            return
        if not self._round:
            self._round, self._done = self._choose(needed, later), 0
            plan.encode = list(self._round.values())
        views = self._round.values()
        work = sum(self._limits.costs.of_view(view.grid.patches) for view in views)
        work /= min(len(views), self._limits.num_encoders)
        share = max(self._pace.room("encode") / work, LEAST_SHARE)
        plan.encode_until = min(1, self._done + share)
        self._pace.spend("encode", (plan.encode_until - self._done) * work)
        self._done = plan.encode_until
        if self._done == 1:
            self._cached.update({view.digest: view.grid.tokens for view in views})
            self._room -= sum(view.grid.tokens for view in views)
            self._round = {}

    def trim(self, in_use: set[bytes]) -> list[bytes]:
        """Drops a round that nobody waits for, and features until the rest fit. Gives those."""
        if in_use.isdisjoint(self._round):
            self._round = {}
        evicted = []
        for digest, tokens in self._cached.items():
            if self._room >= 0:
                break
            if digest not in in_use:
                evicted.append(digest)
                self._room += tokens
        for digest in evicted:
            del self._cached[digest]
        return evicted

    def _choose(self, needed: list[View], later: Iterable[View]) -> dict[bytes, View]:
        """While one encoder is at work, the others can be too, at no cost in time."""
        limits = self._limits
        chosen = {} if limits.chunked_prefill else {view.digest: view for view in needed}
        for view in (*needed, *later):
            patches = view.grid.patches + sum(other.grid.patches for other in chosen.values())
            if (
                len(chosen) >= limits.num_encoders
                and patches > limits.num_encoders * limits.encoder_batch_patches
            ):
                break
            chosen[view.digest] = view
        return chosen
