"""Gets the bytes that attachments point to."""

import asyncio
import importlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from itertools import islice
from pathlib import Path
from urllib.parse import unquote, urlsplit

from vlm_server.encoders.frame_sampling import MAX_SAMPLED_FRAMES
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.media import inline
from vlm_server.prompt.media.failures import MediaError, refusing
from vlm_server.prompt.messages import Attachment, Source
from vlm_server.settings.settings import Settings

MAX_BYTES = 256 << 20  # limits the total of a request's links, and separately of its local files
LARGE_CHARACTERS = 4 << 20
MAX_LINK_CHARACTERS = 65_536
SCHEME = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+.-]{0,15}):")
EXPECTED = "it must be a data:, http:, https: or file: URL, or base64"


async def load(
    attachments: list[Attachment], settings: Settings, budget: RequestBudget, large_thread: Executor
) -> list[Attachment]:
    """Returns the same attachments, each with bytes or images as its source.

    Large data URLs are decoded one at a time on `large_thread`. Decoding several at once would
    starve the event loop.
    """
    loader = LocalLoader(settings.allowed_local_media_path, budget)
    is_large = sum(len(url) for each in attachments for url in _urls(each)) > LARGE_CHARACTERS
    loaded = await asyncio.get_running_loop().run_in_executor(
        large_thread if is_large else None, lambda: list(map(loader.load, attachments))
    )
    links = {url: each.param for each in loaded[::-1] for url in _urls(each)}
    if not links:
        return loaded
    # The import is slow, and many servers never need it.
    module = await asyncio.to_thread(importlib.import_module, f"{__package__}.links")
    download = module.Download(settings.allowed_media_domains, MAX_BYTES, budget)
    fetched = await download.fetch_all(links)
    return [_mapped(each, lambda x: fetched[x] if isinstance(x, str) else x) for each in loaded]


class LocalLoader:
    """Loads one request's data URLs and local files. Only links stay strings."""

    def __init__(self, folder: Path | None, budget: RequestBudget) -> None:
        self._folder, self._budget = folder, budget
        self._bytes_left = MAX_BYTES

    def load(self, attachment: Attachment) -> Attachment:
        with refusing(attachment.param):
            if isinstance(source := attachment.source, str) and inline.holds_frames(source):
                source = tuple(islice(inline.frames_of(source), MAX_SAMPLED_FRAMES + 1))
                attachment = attachment._replace(kind="video", source=source)
            if isinstance(source, tuple) and len(source) > MAX_SAMPLED_FRAMES:
                raise MediaError(f"the video lists more than {MAX_SAMPLED_FRAMES:,} frames")
            return _mapped(attachment, self._load)

    def _load(self, url: Source) -> Source:
        self._budget.raise_if_cancelled()
        if not isinstance(url, str):
            return url
        scheme = match[1].lower() if (match := SCHEME.match(url)) else None
        if scheme is None:
            return inline.from_base64(url, EXPECTED, 0, len(url))
        if scheme == "data":
            return inline.from_data_url(url)
        if scheme not in ("http", "https", "file"):
            raise MediaError(EXPECTED)
        if len(url) > MAX_LINK_CHARACTERS:
            raise MediaError(f"the link has more than {MAX_LINK_CHARACTERS:,} characters")
        if scheme != "file":
            return url.strip()
        data = _read_file(url.strip(), self._folder, self._bytes_left, self._budget)
        self._bytes_left -= len(data)
        return data


def _mapped(attachment: Attachment, change: Callable[[Source], Source]) -> Attachment:
    """Applies `change` to the source, or to each of a video's frames."""
    if isinstance(source := attachment.source, tuple):
        return attachment._replace(source=tuple(map(change, source)))
    return attachment._replace(source=change(source))


def _urls(attachment: Attachment) -> Iterator[str]:
    sources = attachment.source if isinstance(attachment.source, tuple) else [attachment.source]
    return (source for source in sources if isinstance(source, str))


def _read_file(url: str, folder: Path | None, max_bytes: int, budget: RequestBudget) -> bytes:
    if folder is None:
        raise MediaError("file: links need the server's --allowed-local-media-path")
    parts = urlsplit(url, allow_fragments=False)
    path = Path(unquote(parts.path)).resolve()
    if parts.netloc not in ("", "localhost") or not path.is_relative_to(folder.resolve()):
        raise MediaError("the file is outside --allowed-local-media-path")
    if not path.is_file():
        raise MediaError("there is no such file")
    if (size := path.stat().st_size) > max_bytes:
        raise MediaError(f"the request's files hold more than {MAX_BYTES:,} bytes")
    budget.reserve_bytes(size)
    return path.read_bytes()
