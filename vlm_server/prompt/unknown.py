"""Logs the request fields that the server ignores."""

import logging
import re
from collections.abc import Iterable
from itertools import islice

MAX_NAMES = 256
# Only names that look like identifiers are logged. Any other key may be a user's text.
IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")

log = logging.getLogger(__name__)


class UnknownNames:
    """Logs each name once, and stops after `MAX_NAMES` of them."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()

    def note(self, names: Iterable[object], where: str) -> None:
        for name in islice(names, MAX_NAMES):
            if not (isinstance(name, str) and IDENTIFIER.fullmatch(name)):
                continue
            if (name, where) not in self._logged and len(self._logged) < MAX_NAMES:
                self._logged.add((name, where))
                log.warning("The field %r of %s is unknown, and is ignored", name, where)
