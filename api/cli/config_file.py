"""Reads --config. No message quotes a value, since the file may hold an API key."""

import re
from pathlib import Path
from typing import Any

import yaml

from vlm_server.types.errors import StartError

# An empty value for these keys is refused, because their defaults leave the server unprotected.
NEED_A_VALUE = {
    *("api_key", "host", "allowed_hosts", "allowed_media_domains"),
    *("ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs"),
}
TAG = "tag:yaml.org,2002:"
NUMBER_TAGS = TAG + "int", TAG + "float", TAG + "timestamp"


def read_config(path: str) -> dict[str, Any]:
    """Returns the file's values by setting name. Keys without a value are left out."""
    entries = _load(path)
    if not isinstance(entries, dict):
        raise StartError(f"{path} must hold lines such as 'max-model-len: 4096'")
    given = {}
    for key, value in entries.items():
        name = _setting_name(key)
        if run_on := re.match(r"(\w*)\W", name):  # the rest may be a secret, so it is not quoted
            raise StartError(f"{path}: {run_on[1]!r} must be followed by a colon and a space")
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name in given:
            raise StartError(f"{path}: {key} contradicts or repeats an earlier line")
        if value is not None:
            given[name] = value
        elif name in NEED_A_VALUE:
            raise StartError(f"{path}: {key} has no value; give one, or remove the line")
    return given


def _load(path: str) -> Any:
    try:
        return yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        cause = f"it is not UTF-8, or has a control character, at position {error.position}"
        raise StartError(f"cannot read {path}: {cause}") from None
    except _RepeatedKeyError as error:
        raise StartError(f"{path}: {error}") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:  # tags such as !!bool raise these
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise StartError(f"{path} is not valid YAML{place}") from None


def _setting_name(key: object) -> str:
    return str(key).lstrip("-").replace("-", "_")


class _RepeatedKeyError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys, and reads API keys as strings.

    PyYAML would keep the last of two equal keys, and read the API key 0123 as the octal number 83.
    """

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, value in mapping.value:
            name, line = _setting_name(key.value), key.start_mark.line + 1
            if name in lines:
                raise _RepeatedKeyError(f"line {line} repeats the key of line {lines[name]}")
            lines[name] = line
            if name == "api_key":
                for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    item.tag = TAG + "str" if item.tag in NUMBER_TAGS else item.tag
        return mapping
