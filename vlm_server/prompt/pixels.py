"""Decodes media items into patches and hashes them. A file seen before is not decoded again."""

import asyncio
import contextlib
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.encoders.patches import cut
from vlm_server.engine.heap import trim_heap
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.media.failures import refusing
from vlm_server.prompt.media_item import MediaItem
from vlm_server.types.request import PatchesByDigest

REMEMBERED_ITEMS = 4096
THREADS_PER_POOL = 2  # each thread may hold a whole decoded image
MIN_IMAGE_BUDGET = 256 << 20  # enough to decode a 12-megapixel photo and a PDF page at once
TRIM_BYTES = 192 << 20  # below this peak, the freed heap is kept for the next item to reuse


class Views(NamedTuple):
    """The digests of all views, the decoded patches, and a function that decodes the rest."""

    digests: list[bytes]
    patches: PatchesByDigest
    other_patches: Callable[[], PatchesByDigest]


class PixelReader:
    """Decodes media on its own threads, and remembers the digests of recent items.

    It keeps no pixels, because the engine probably still has their features or KV pages.
    """

    def __init__(self, patch_size: int) -> None:
        self._patch_size = patch_size
        self._digests = OrderedDict[Hashable, list[bytes]]()  # least recently used first
        self._lock = threading.Lock()
        # With separate pools, text never waits for media, nor an image for a video or a PDF.
        self.quick_threads = ThreadPoolExecutor(THREADS_PER_POOL, "pictures")
        self.slow_threads = ThreadPoolExecutor(THREADS_PER_POOL, "videos-and-pages")

    async def read(self, items: Sequence[MediaItem], salt: bytes, budget: RequestBudget) -> Views:
        """Decodes one item at a time, so that requests interleave and a cancelled one stops."""
        for item in items:
            budget.check_working_memory(_working_bytes(item, budget), item.param)
        budget.reserve_bytes(sum(map(self._patch_bytes, items)))
        loop = asyncio.get_running_loop()
        digests, skipped = [], []
        patches: dict[bytes, NDArray[np.uint8]] = {}
        seen: dict[Hashable, list[bytes]] = {}
        for item in items:
            key = item.origin, item.layout, salt
            if item_digests := self._digests.get(key):
                skipped.append(item)
            else:
                threads = self.slow_threads if item.is_slow else self.quick_threads
                views = await loop.run_in_executor(threads, self._decode, item, salt, budget)
                item_digests = [digest for digest, _ in views]
                patches.update(views)
            digests += item_digests
            if item.origin:
                seen[key] = item_digests
        self._remember(seen)  # after all items, so that a refused request is not remembered

        def decode_skipped() -> PatchesByDigest:
            return dict(view for item in skipped for view in self._decode(item, salt, budget))

        return Views(digests, patches, decode_skipped)

    def _patch_bytes(self, item: MediaItem) -> int:
        patches = sum(grid.patches for grid in item.layout.grids)
        return patches * 3 * item.layout.frames_per_view * self._patch_size**2

    def _decode(
        self, item: MediaItem, salt: bytes, budget: RequestBudget
    ) -> list[tuple[bytes, NDArray[np.uint8]]]:
        views = []
        with (
            budget.working_memory(_working_bytes(item, budget), item.param),
            refusing(item.param, f"the {item.kind}"),
            contextlib.ExitStack() as cleanup,
        ):
            if item.decode_bytes > TRIM_BYTES:  # otherwise each thread keeps its peak memory
                cleanup.callback(trim_heap)
            for frames, grid in zip(item.views(), item.layout.grids, strict=True):
                patches = cut(frames, grid, self._patch_size)
                digest = hashlib.sha256(salt + repr(grid).encode())
                digest.update(patches.data)
                views.append((digest.digest(), patches))
        return views

    def _remember(self, seen: dict[Hashable, list[bytes]]) -> None:
        with self._lock:
            for key, digests in seen.items():
                self._digests[key] = digests
                self._digests.move_to_end(key)
            while len(self._digests) > REMEMBERED_ITEMS:
                self._digests.popitem(last=False)


def _working_bytes(item: MediaItem, budget: RequestBudget) -> int:
    """Returns the working memory to charge for decoding an item.

    If --max-queued-bytes is below `MIN_IMAGE_BUDGET`, an image's charge is scaled down in
    proportion. Otherwise a very small limit would refuse every photo.
    """
    if item.kind == "image" and max(item.decode_bytes, budget.max_bytes) < MIN_IMAGE_BUDGET:
        return int(item.decode_bytes * budget.max_bytes / MIN_IMAGE_BUDGET)
    return item.decode_bytes
