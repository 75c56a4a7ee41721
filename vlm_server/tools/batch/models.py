"""Tells whether two runs of a batch are answered by the same model."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from vlm_server.settings.adapters import LoraModule


class Model(NamedTuple):
    """The identity of the model that answers a batch."""

    source: str  # the folder or hub name that the server was given
    names: frozenset[str]  # the names under which the model is served
    weights: str | None = None  # a hash of a local folder's weights, and of any LoRA adapters

    @classmethod
    def local(
        cls,
        source: str,
        served_names: list[str],
        revision: str | None = None,
        adapters: Sequence[LoraModule] = (),
    ) -> Self:
        weights = _fingerprint(source)
        if revision and not weights:
            source = f"{source}@{revision}"
        if adapters:
            hashes = sorted((each.name, _fingerprint(each.path) or each.path) for each in adapters)
            weights = hashlib.sha256(ascii((weights or source, hashes)).encode()).hexdigest()[:16]
        return cls(source, frozenset(served_names), weights)

    @classmethod
    def served(cls, name: str, cards: list[dict[str, Any]]) -> Self:
        """Identifies a model from /v1/models, where `root` is the model behind a served name."""
        sources = {card["id"]: str(card.get("root") or card["id"]) for card in cards}
        source = sources.get(name, name)
        return cls(source, frozenset(each for each in sources if sources[each] == source))

    @property
    def tag(self) -> str:
        """The model's part of each record's id. Stored results depend on this format."""
        source = hashlib.sha256(os.fsencode(os.path.normpath(self.source))).hexdigest()[:16]
        return f"{source}_{self.weights}" if self.weights else source

    def produced(self, tag: str | None, name: str | None) -> bool:
        """Tells whether this model produced the answer with this tag and `model` field."""
        if tag is None:  # format version 1 has only the name
            names = map(os.path.normpath, (self.source, *self.names))
            return not name or os.path.normpath(name) in names
        source, _, weights = tag.partition("_")
        return weights == self.weights if weights and self.weights else self.tag.startswith(source)


def _fingerprint(name: str) -> str | None:
    """Hashes the weights of a model or an adapter. Returns None for a name on the hub."""
    from vlm_server.families.checkpoint import Checkpoint
    from vlm_server.families.stored import fingerprint  # too slow to import for --help

    folder = Path(name).expanduser()
    return fingerprint(Checkpoint(folder)) if folder.is_dir() else None
