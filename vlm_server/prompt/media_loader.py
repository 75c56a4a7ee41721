"""Turns a request's attachments into media items: it gets their bytes, and reads their headers."""

import asyncio
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from vlm_server.planning.deployment import Deployment
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.layout import check_counts, is_slow, lay_out, with_detected_kind
from vlm_server.prompt.media import sources
from vlm_server.prompt.media_item import MediaItem
from vlm_server.prompt.messages import Attachment
from vlm_server.prompt.pixels import MIN_IMAGE_BUDGET, PixelReader
from vlm_server.prompt.stills import is_parsed_in_worker
from vlm_server.prompt.workers import WorkerPool
from vlm_server.settings.media import ProcessorOptions
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import RequestError

IDLE_WORKER_BYTES = 256 << 20


class MediaLoader:
    """Owns the worker processes and the threads that parse and decode media."""

    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        model, self._settings = deployment.architecture, settings
        self._geometry, self._max_model_len = model.geometry, deployment.limits.max_model_len
        self._large_urls = ThreadPoolExecutor(1, "large-urls")
        decode_bytes = max(settings.queued_bytes, MIN_IMAGE_BUDGET)
        self.workers = WorkerPool(memory_bytes=IDLE_WORKER_BYTES + decode_bytes)
        self.reader = PixelReader(model.vision.patch_size if model.vision else 0)

    def close(self) -> None:
        self.workers.close()

    async def load(
        self, media: list[Attachment], options: ProcessorOptions, budget: RequestBudget
    ) -> list[MediaItem]:
        if not media:
            return []
        if self._geometry is None:
            is_off = self._settings.language_model_only
            cause = "this server has --language-model-only" if is_off else "this is a text model"
            raise RequestError(f"{cause}, and takes no images or video", media[0].param)
        limits = self._settings.limit_mm_per_prompt
        check_counts(media, limits)
        loaded = await sources.load(media, self._settings, budget, self._large_urls)
        loaded = await asyncio.to_thread(list, map(with_detected_kind, loaded))
        check_counts(loaded, limits)  # an image part may have held a video
        work = partial(lay_out, loaded, self._geometry, options, limits, self._max_model_len)
        return await asyncio.get_running_loop().run_in_executor(
            self._threads_for(loaded), work, self.workers, budget
        )

    def _threads_for(self, media: list[Attachment]) -> Executor | None:
        """Picks the thread pool that reads media headers. None means the default pool.

        Media that may be slow to parse avoid the default pool, which also tokenizes text.
        """
        if any(map(is_slow, media)):
            return self.reader.slow_threads
        return self.reader.quick_threads if any(map(is_parsed_in_worker, media)) else None
