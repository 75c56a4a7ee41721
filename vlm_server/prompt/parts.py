"""Reads one part of a message's content, in any of the common API dialects."""

from typing import Any

from PIL.Image import Image

from vlm_server.prompt.messages import Attachment, Kind, Part, Source, media_options, text_part
from vlm_server.prompt.unknown import UnknownNames
from vlm_server.settings.media import OPTION_NAMES
from vlm_server.types.errors import RequestError

DETAILS = (None, "auto", "low", "high", "original")
TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
TEXT_KEYS = ("text", "refusal")
# A part with one of these keys is refused, because ignoring the key would silently drop content.
REFUSED_KEYS = ("input_audio", "audio_url", "audio", "images", "image_urls", "videos", "content")
KINDS: dict[str, Kind] = {
    "image_url": "image",
    "input_image": "image",
    "image": "image",
    "image_pil": "image",
    "video_url": "video",
    "input_video": "video",
    "video": "video",
    "file": "file",
    "input_file": "file",
    "document": "file",
}
# These keys hold a URL or data without saying of what kind.
PLAIN_SOURCE_KEYS = ("url", "source", "data", "file_data", "file_url")
SOURCE_KEYS = (*KINDS, *PLAIN_SOURCE_KEYS)
IGNORED_KEYS = ("uuid", "id", "file_id", "filename", "annotations", "logprobs", "cache_control")
LABEL_KEYS = ("type", "detail", "media_type", "mime_type", "source_type", "format")
KNOWN_KEYS = frozenset({*TEXT_KEYS, *SOURCE_KEYS, *IGNORED_KEYS, *LABEL_KEYS, *OPTION_NAMES})


def read_part(part: Any, param: str, unknown: UnknownNames) -> list[Part]:
    """Returns the part's text and media, in the order of their keys. Most parts hold one."""
    if isinstance(part, str):
        return [text_part(part)]
    if not isinstance(part, dict):
        raise RequestError("must be an object", param)
    kind = part.get("type") or next((key for key in (*KINDS, "text") if key in part), None)
    if kind not in TEXT_TYPES and (not isinstance(kind, str) or kind not in KINDS):
        named = f"{kind[:40]!a} is not supported; " if isinstance(kind, str) else ""
        raise RequestError(f"{named}use text, image_url, video_url or file", f"{param}.type")
    if refused := next((key for key in REFUSED_KEYS if not is_blank(part.get(key))), None):
        raise RequestError("is not supported in a part", f"{param}.{refused}")
    unknown.note(part.keys() - KNOWN_KEYS, "a content part")
    if kind in TEXT_TYPES:
        required = "refusal" if kind == "refusal" else "text"
        if not isinstance(part.get(required), str):
            raise RequestError("a string is required", f"{param}.{required}")
    pieces: list[Part] = []
    sources: list[Any] = []
    for key, value in part.items():
        if key in TEXT_KEYS and not is_blank(value):
            if not isinstance(value, str):
                raise RequestError("a string is required", f"{param}.{key}")
            pieces.append(text_part(value))
        elif key in SOURCE_KEYS and not is_blank(value):
            source_param = f"{param}.{key}" if sources else param
            attachment = _attachment(
                part, key, KINDS.get(key) or KINDS.get(kind), source_param, unknown
            )
            if attachment.source not in sources:  # some clients give one URL in two spellings
                sources.append(attachment.source)
                pieces.append(attachment)
    if kind in KINDS and not sources:
        raise _no_source(param)
    return pieces or [text_part("")]


def is_blank(value: Any) -> bool:
    """Whether a value is None, empty, or a dict of blank values, ignoring `LABEL_KEYS`.

    Typed clients send such values for the fields that they do not use.
    """
    if isinstance(value, dict):
        return all(is_blank(inner) for key, inner in value.items() if key not in LABEL_KEYS)
    return value is None or (isinstance(value, str | list) and not value)


def _attachment(
    part: dict[str, Any], key: str, kind: Kind | None, param: str, unknown: UnknownNames
) -> Attachment:
    if kind is None:
        raise RequestError("a text part has only text; send this in a part of its own", param)
    source, settings = _unwrapped(part[key], part, param, unknown)
    if (detail := settings.pop("detail", None)) not in DETAILS:
        raise RequestError("detail must be auto, low, high or original", param)
    options = media_options(settings, param) if settings else None
    if kind == "video" and isinstance(source, list | tuple) and source:
        frames = tuple(
            _checked(_unwrapped(frame, {}, param, unknown)[0], param) for frame in source
        )
        return Attachment(param, kind, frames, detail == "low", options)
    return Attachment(param, kind, _checked(source, param), detail == "low", options)


def _unwrapped(
    source: Any, part: dict[str, Any], param: str, unknown: UnknownNames
) -> tuple[Any, dict[str, Any]]:
    """Returns the URL or data inside nested objects, and the settings found on the way to it.

    An inner object's settings override an outer object's.
    """
    settings = _settings(part)
    while isinstance(source, dict):
        if not is_blank(source.get("text")):
            raise RequestError("has text beside its URL; send that in a text part", param)
        unknown.note(source.keys() - KNOWN_KEYS, "a content part")
        settings |= _settings(source)
        source = next((source[key] for key in SOURCE_KEYS if not is_blank(source.get(key))), None)
    return source, settings


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    given = fields.keys() & {"detail", *OPTION_NAMES}
    return {name: fields[name] for name in given if not is_blank(fields[name])}


def _checked(source: Any, param: str) -> Source:
    if not isinstance(source, str | bytes | Image):
        raise _no_source(param)
    return source


def _no_source(param: str) -> RequestError:
    return RequestError("needs a URL or the data itself; ids are not looked up", param)
