"""Lists a batch's items from folders and media files: one for each file, or for each page."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vlm_server.tools.batch.inputs import CHAT, Item, ItemError, Json, MediaFile
from vlm_server.tools.batch.page_worker import PageWorker
from vlm_server.tools.batch.pages import PageRanges
from vlm_server.types.errors import StartError

SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".pdf", ".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi"),
}


def is_media(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def common_folder(inputs: Sequence[Path]) -> Path:
    """Returns the deepest folder that holds all the inputs. A folder holds itself."""
    folders = (path if path.is_dir() else path.parent for path in inputs)
    return Path(os.path.commonpath([os.path.abspath(folder) for folder in folders]))  # noqa: PTH100


def find_media(inputs: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Returns the images, PDFs and videos among the inputs at any depth, and the skipped paths."""
    media, others = [], []
    for given in inputs:
        for path in _walk(given) if given.is_dir() else [given]:
            if is_media(path) and not path.is_dir():
                media.append(path)
            else:
                others.append(path)
    return media, others


def file_items(paths: Sequence[Path], root: Path, body: Json, route: str = CHAT) -> list[Item]:
    """Returns an item for each file, whose custom_id is its path within `root`."""
    items = {}  # by custom_id, because a file may be named twice
    for path in paths:
        name = os.fsencode(os.path.relpath(path, root)).decode(errors="backslashreplace")
        if path.is_file():
            items[name] = Item(name, path.stat().st_size, route, body, MediaFile(path))
        else:
            error = ItemError("invalid_file", "it is a broken link, or not a regular file")
            items[name] = Item(name, error=error)
    return list(items.values())


def with_pages(items: Sequence[Item], ranges: PageRanges, per_page: bool) -> Iterator[Item]:
    """Narrows each document to the selected pages. With `per_page`, each is an item of its own."""
    with contextlib.closing(PageWorker()) as reader:
        for item in items:
            try:
                numbers = reader.select(item.file.path, ranges) if item.file else []
            except (OSError, ValueError) as error:
                # The ranges enter the digest, so that a change of --pages tries the file again.
                body = item.body | {"ranges": ranges.ranges}
                yield replace(item, body=body, error=ItemError.of_file(error))
                continue
            if not numbers:
                yield item
            elif per_page:
                size = item.size // numbers[-1]  # an estimate
                for number in numbers:
                    yield replace(
                        item, custom_id=f"{item.custom_id}#page={number}", size=size, page=number
                    )
            else:
                yield replace(item, body=item.body | {"pages": numbers})


def _walk(folder: Path) -> Iterator[Path]:
    """Yields the files and the linked folders that are not hidden."""
    for parent, folders, names in os.walk(folder, onerror=_refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (path for name in folders if (path := Path(parent, name)).is_symlink())
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _refuse(error: OSError) -> None:
    raise StartError(f"cannot list {error.filename}: {error.strerror}")
