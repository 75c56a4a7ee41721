"""Gives back the memory of requests that have ended."""

import asyncio
import gc

from vlm_server.api.http.door import Door
from vlm_server.engine.heap import trim_heap

LOOK_SECONDS = 0.5
MUCH_BYTES = 256 << 20


async def keep_tidy(door: Door) -> None:
    """A refusal's traceback holds its body in a cycle, and Python collects by count, not size."""
    tidied = seen = 0
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        is_idle = seen == door.budget.released and not door.open_requests
        seen = door.budget.released
        if seen - tidied > (0 if is_idle else MUCH_BYTES):
            gc.collect()
            await asyncio.to_thread(trim_heap)
            tidied = seen
