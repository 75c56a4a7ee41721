"""The typed fragments into which a model's text is parsed."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple


class Delta(NamedTuple):
    """A fragment of reasoning or content, a tool call's whole name, or part of its arguments."""

    kind: Literal["reasoning", "content", "name", "arguments"]
    text: str
    call: int = 0  # the index of the tool call that a name or arguments belong to


def joined(deltas: Iterable[Delta]) -> list[Delta]:
    """Merges neighbouring deltas of the same kind and call."""
    runs = groupby(deltas, lambda delta: (delta.kind, delta.call))
    return [Delta(kind, "".join(delta.text for delta in run), call) for (kind, call), run in runs]
