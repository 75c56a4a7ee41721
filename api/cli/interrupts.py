"""Makes SIGTERM end a command as Ctrl-C does, so that the command stops its server too."""

import asyncio
import signal


def interrupt_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: _interrupt_soon())


def _interrupt_soon() -> None:
    """Raises KeyboardInterrupt, from a callback of its own if an event loop is running.

    Raised inside the loop's internals, it could lose a task's wake-up and hang the loop.
    """
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise KeyboardInterrupt from None
    loop.call_soon_threadsafe(signal.default_int_handler, signal.SIGINT, None)
