"""Parses the settings that control access: API keys, allowed hosts and allowed origins."""

import json
import re
from typing import Any

HOST_AND_PORT = re.compile(r"\*|([\w.-]+|\[[\da-f:.]+\])(:\d+)?", re.ASCII)


def parse_api_keys(given: Any) -> str | list[str] | None:
    """Checks that each key can be sent in an HTTP header. An empty list is refused."""
    if isinstance(given, list | tuple):
        return [_checked_key(key) for key in given or [""]]
    return None if given is None else _checked_key(given)


def parse_hosts(given: Any) -> list[str]:
    """Returns Host header values from a list, JSON or comma-separated text. URLs are accepted."""
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
    names = json.loads(text) if re.match(r'\s*\[\s*["\]]', text) else text.split(",")
    hosts = [re.sub(r"^https?://|/$", "", str(name).strip().lower()) for name in names]
    if given != [] and not all(map(HOST_AND_PORT.fullmatch, hosts)):
        raise ValueError("each must be a name such as llm.example.com or llm.example.com:8443")
    return list(filter(None, hosts))


def parse_origins(given: Any) -> Any:
    """Returns origins as browsers send them. It also accepts vLLM's form, one JSON list."""
    origins = [given] if isinstance(given, str) else given
    if not isinstance(origins, list) or not all(isinstance(one, str) for one in origins):
        return origins
    if len(origins) == 1 and origins[0].lstrip().startswith("["):
        origins = json.loads(origins[0])
    return [str(origin).strip().rstrip("/").lower() for origin in origins]


def _checked_key(given: Any) -> str:
    if given is not None and type(given) not in (str, int):
        raise ValueError("a key must be text; in YAML, put it in quotes")
    if given is None or not (key := str(given).strip()):
        raise ValueError("it is empty")
    if re.fullmatch(r"\$\{\w+\}|\$\(\w+\)", key):
        raise ValueError("it is a variable's name, which nothing has replaced by its value")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("it has a character that cannot go in a header")
    return key
