"""Gives back the memory of requests that have ended."""

import asyncio
import gc

from vlm_server.api.http.admission import AdmissionControl
from vlm_server.engine.heap import trim_heap

LOOK_SECONDS = 0.5
MUCH_BYTES = 256 << 20


async def collect_garbage(admission: AdmissionControl) -> None:
    """A refusal's traceback holds its body in a cycle, and Python collects by count, not size."""
    tidied = seen = 0
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        is_idle = seen == admission.server_budget.released_bytes and not admission.open_requests
        seen = admission.server_budget.released_bytes
        if seen - tidied > (0 if is_idle else MUCH_BYTES):
            gc.collect()
            await asyncio.to_thread(trim_heap)
            tidied = seen
