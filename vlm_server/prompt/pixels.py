"""Decodes and names figures' views, unless the same file has been seen before."""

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

REMEMBERED_FIGURES = 4096
DECODERS = 2  # threads of each kind, each of which may hold a whole picture
MIN_IMAGE_BUDGET = 256 << 20  # enough to decode a 12-megapixel photo beside a page
TRIM_BYTES = 192 << 20  # after a smaller figure, the next one gains by reusing its memory


class Views(NamedTuple):
    digests: list[bytes]
    patches: PatchesByDigest
    other_patches: Callable[[], PatchesByDigest]


class PixelReader:
    """It remembers digests and no pixels: the engine most likely has all that it needs of those."""

    def __init__(self, patch_size: int) -> None:
        self._patch_size = patch_size
        self._digests = OrderedDict[Hashable, list[bytes]]()  # the longest unused first
        self._lock = threading.Lock()
        # Text waits for neither, and a picture never waits for a clip or a PDF.
        self.quick_threads = ThreadPoolExecutor(DECODERS, "pictures")
        self.slow_threads = ThreadPoolExecutor(DECODERS, "clips-and-pages")

    async def read(self, figures: Sequence[MediaItem], salt: bytes, budget: RequestBudget) -> Views:
        """A figure at a time, so that requests take turns, and one that has ended stops."""
        for figure in figures:
            budget.check_working_memory(_charge(figure, budget), figure.param)
        budget.reserve_bytes(sum(map(self._bytes_of, figures)))
        loop = asyncio.get_running_loop()
        digests, skipped = [], []
        patches: dict[bytes, NDArray[np.uint8]] = {}
        seen: dict[Hashable, list[bytes]] = {}
        for figure in figures:
            key = figure.origin, figure.layout, salt
            if own := self._digests.get(key):
                skipped.append(figure)
            else:
                threads = self.slow_threads if figure.is_slow else self.quick_threads
                views = await loop.run_in_executor(threads, self._decode, figure, salt, budget)
                own = [digest for digest, _ in views]
                patches.update(views)
            digests += own
            if figure.origin:
                seen[key] = own
        self._remember(seen)  # only now, so that a refused request leaves nothing behind

        def others() -> PatchesByDigest:
            return dict(view for figure in skipped for view in self._decode(figure, salt, budget))

        return Views(digests, patches, others)

    def _bytes_of(self, figure: MediaItem) -> int:
        frames = 2 if figure.kind == "video" else 1
        return sum(grid.patches for grid in figure.layout.grids) * 3 * frames * self._patch_size**2

    def _decode(
        self, figure: MediaItem, salt: bytes, budget: RequestBudget
    ) -> list[tuple[bytes, NDArray[np.uint8]]]:
        views = []
        with (
            budget.working_memory(_charge(figure, budget), figure.param),
            refusing(figure.param, f"the {figure.kind}"),
            contextlib.ExitStack() as cleanup,
        ):
            if figure.decode_bytes > TRIM_BYTES:  # or each thread would keep its own peak
                cleanup.callback(trim_heap)
            for frames, grid in zip(figure.views(), figure.layout.grids, strict=True):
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
            while len(self._digests) > REMEMBERED_FIGURES:
                self._digests.popitem(last=False)


def _charge(figure: MediaItem, budget: RequestBudget) -> int:
    """A very small budget would refuse every photo, so images are charged in proportion to it."""
    if figure.kind == "image" and max(figure.decode_bytes, budget.max_bytes) < MIN_IMAGE_BUDGET:
        return int(figure.decode_bytes * budget.max_bytes / MIN_IMAGE_BUDGET)
    return figure.decode_bytes
