"""Makes being terminated end a command as Ctrl-C does, so that it stops its own server too."""

import asyncio
import signal


def interrupt_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: _interrupt_soon())


def _interrupt_soon() -> None:
    """Raised inside a loop's own code, it could lose a task's wake-up, and the loop would hang."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise KeyboardInterrupt from None
    loop.call_soon_threadsafe(signal.default_int_handler, signal.SIGINT, None)
