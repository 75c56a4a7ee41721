"""Splits documents in a worker process, so that a file that crashes its parser fails alone."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlm_server.prompt.workers import MEMORY_BYTES, Result, WorkerError, WorkerPool
from vlm_server.settings.system import require_linux
from vlm_server.tools.batch.pages import PageRanges, PageReader, document_format
from vlm_server.types.errors import EngineError, StartError


class PageWorker:
    """A `PageReader` under a worker's limits on time and memory. It starts at the first document.

    Its methods raise OSError or ValueError for a file that cannot be read.
    """

    def __init__(self, memory_bytes: int = MEMORY_BYTES) -> None:
        self._workers = WorkerPool(PageReader, memory_bytes=memory_bytes)

    def select(self, path: Path, ranges: PageRanges) -> list[int]:
        kind = document_format(path)
        if kind:
            require_linux("splitting a document into pages")
        if kind == "PDF" and importlib.util.find_spec("pikepdf") is None:
            raise StartError("splitting a PDF needs pikepdf: install vlm-server's 'pdf' extra")
        return self._call(PageReader.select, path, ranges) if kind else []

    def page(self, path: Path, number: int) -> bytes | Path:
        return self._call(PageReader.page, path, number)

    def close(self) -> None:
        self._workers.close()

    def _call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return self._workers.call(lambda: None, method, *arguments)
        except WorkerError as error:
            raise ValueError(f"it {error}") from None
        except (EngineError, MemoryError):
            raise ValueError("the process that split it was killed, or ran out of memory") from None
