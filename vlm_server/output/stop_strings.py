"""Cuts streamed text at the first stop string, and holds back text that may begin one."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.found: str | None = None

    def feed(self, piece: str, last: bool) -> str:
        """Adds text, and returns the part that is now known to come before any stop string."""
        text = self._held + piece
        # The stop string that ends first wins, so the result does not depend on token boundaries.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            return text[: end if self._keep_stop else start]
        safe = len(text) if last else self._first_possible_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
