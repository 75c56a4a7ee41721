"""Hands an uploaded file to a parser in a worker process."""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from vlm_server.engine.heap import trim_heap
from vlm_server.prompt.workers import WorkerPool

Call = Callable[..., Any]  # calls a function with the arguments that follow, in another process
Result = TypeVar("Result")

MAX_PICKLED_BYTES = 8 << 20


def call_with_file(
    call: Call, function: Callable[..., Result], data: bytes | memoryview, *arguments: Any
) -> Result:
    """Calls `function(file, *arguments)`.

    A large file is shared in memory, because pickling would copy it twice while holding the GIL.
    """
    result: Result
    if len(data) <= MAX_PICKLED_BYTES:
        result = call(_with_file, function, bytes(data), *arguments)
    else:
        with os.fdopen(os.memfd_create("upload"), "wb") as shared:
            shared.write(data)
            shared.flush()
            path = Path(f"/proc/{os.getpid()}/fd/{shared.fileno()}")
            result = call(_with_file, function, path, *arguments)
    return result


def transfer_bytes(size: int) -> int:
    """The memory that `call_with_file` takes for a file of this size, in both processes."""
    return 4 * size if size <= MAX_PICKLED_BYTES else size


def call_in_new_worker(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a function in a new worker process, for callers that have no worker pool."""
    with contextlib.closing(WorkerPool()) as workers:
        return workers.call(lambda: None, function, *arguments)


def _with_file(function: Callable[..., Result], source: bytes | Path, *arguments: Any) -> Result:
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            return function(file, *arguments)
    finally:
        trim_heap()  # no request's budget covers an idle worker's memory
