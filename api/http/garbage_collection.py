"""Returns the memory of finished requests to the operating system."""

import asyncio
import gc

from vlm_server.api.http.admission import AdmissionControl
from vlm_server.engine.heap import trim_heap

POLL_SECONDS = 0.5
BUSY_THRESHOLD_BYTES = 256 << 20


async def collect_garbage(admission: AdmissionControl) -> None:
    """Runs the garbage collector when the server goes idle, or after many bytes were released.

    A failed request's traceback keeps its body alive in a reference cycle. Python triggers
    collection by the number of objects and not by their size, so large bodies would pile up.
    """
    collected = seen = 0
    while True:
        await asyncio.sleep(POLL_SECONDS)
        is_idle = seen == admission.server_budget.released_bytes and not admission.open_requests
        seen = admission.server_budget.released_bytes
        if seen - collected > (0 if is_idle else BUSY_THRESHOLD_BYTES):
            gc.collect()
            await asyncio.to_thread(trim_heap)
            collected = seen
