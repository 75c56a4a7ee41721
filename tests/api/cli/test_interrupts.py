import asyncio
import signal

import pytest

from vlm_server.api.cli.interrupts import interrupt_on_sigterm


@pytest.fixture(autouse=True)
def handler():
    earlier = signal.getsignal(signal.SIGTERM)
    interrupt_on_sigterm()
    yield
    signal.signal(signal.SIGTERM, earlier)


def test_without_a_loop_it_interrupts_at_once():
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)


def test_in_a_loop_it_waits_for_the_turn_to_end_and_tasks_are_cancelled():
    endings = []

    async def work():
        try:
            signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(30)
        except BaseException as error:
            endings.append(type(error))
            raise

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(work())
    assert endings == [asyncio.CancelledError]
