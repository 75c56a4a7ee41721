"""Normalises constrained output: drops the leading space, and restores a choice's letter case."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Spelling(NamedTuple):
    """The other spellings of an answer that its grammar allows, which `Restorer` undoes."""

    leading_space: bool = False
    labels: Mapping[str, str] | None = None  # maps each allowed spelling to its `choice` label


def label_spellings(labels: Sequence[str]) -> dict[str, str]:
    """Maps spellings to labels. The first letter may have either case, if that is unambiguous."""
    recased = {
        first + label[1:]: label
        for label in reversed(labels)
        if len(first := label[:1].swapcase()) == 1
    }
    return recased | {label: label for label in labels}


class Restorer:
    def __init__(self, spelling: Spelling) -> None:
        self._may_drop_space, self._labels = spelling
        self._held = ""

    def feed(self, text: str, last: bool) -> str:
        """Returns the normalised text. A choice's label is held back until the output ends."""
        if self._labels is not None:
            self._held += text
            return _label(self._held, self._labels) if last else ""
        if self._may_drop_space and text:
            self._may_drop_space, text = False, text.removeprefix(" ")
        return text


def _label(text: str, labels: Mapping[str, str]) -> str:
    """Returns the `choice` label that `text` spells, or a prefix of it if `text` was cut short."""
    unspaced = text.removeprefix(" ")
    for spelling in text, unspaced:
        if spelling in labels:
            return labels[spelling]
    begun = (label for spelling, label in labels.items() if spelling.startswith(unspaced))
    return next(begun, text)[: len(unspaced)]
