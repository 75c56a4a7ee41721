"""Writes the constraints of a string's schema as a terminal, for text without quotes or escapes."""

import re

from llguidance import regex_to_lark

from vlm_server.chat_formats.lark import MAX_REPEATS, literal, regex
from vlm_server.chat_formats.schemas import Alternative, SchemaError

# Any bytes, for use under `~`. With /(?s:.*)/, which is only valid UTF-8, llguidance must search to
# see that nothing is left, and may run out of fuel.
ANYTHING = r"(~/[^\s\S]/)"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"  # Python's parsers refuse year 0
_DATE = f"(?:{_YEAR}-(?:{_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_PERIOD = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9_%+'-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_PART = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(max_groups: int) -> str:
    """Returns the regex for up to `max_groups` groups of an IPv6 address."""
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{max_groups - 1}}})?" if max_groups else ""


# The usual spellings of the formats that llguidance enforces in JSON.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_PERIOD})?|{_PERIOD}|[0-9]+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
    ),
    "uuid": "-".join(f"{_HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PART}(?:#{_URI_PART})?",
}


def bare_string(alternative: Alternative, excluded: list[str], strict: bool) -> str:
    """Returns a terminal's expression for the valid strings that match nothing in `excluded`."""
    low, high = alternative.get("minLength", 0), alternative.get("maxLength", MAX_REPEATS)
    parts = [regex(f"(?s:.{{{low},{high if high < MAX_REPEATS else ''}}})")]
    if "enum" in alternative:
        parts.append(f"({' | '.join(map(literal, alternative['enum']))})")
    if pattern := alternative.get("pattern"):
        parts.append(_containing(pattern))
    if (name := alternative.get("format")) in FORMATS:
        parts.append(regex(FORMATS[name]))
    elif name is not None and strict:
        raise SchemaError(f"the format {name!r:.40} cannot be enforced")
    return " & ".join([*parts, *(f"~({each})" for each in excluded)])


def _containing(pattern: str) -> str:
    """A schema's `pattern` may match anywhere in the string, unless it has anchors."""
    symbols = set(re.findall(r"(?s)\\.|\[(?:\\.|[^]\\])*]|.", pattern))
    before = "" if symbols & {"^", r"\A"} else ANYTHING
    after = "" if symbols & {"$", r"\z"} else ANYTHING
    return f"({before} /{regex_to_lark(pattern, 'dw')}/ {after})"
