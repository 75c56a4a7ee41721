import asyncio

import pytest

from vlm_server.tools.sse import DONE, complete_events, event_data

STREAM = (
    'event: a\ndata: {"n": "é\u2028"}\n\n: ping\n\ndata:\n\ndata:b\ndata: c\n\ndata: [DONE]\n\n'
)


async def regrouped(stream, size):
    async def blocks():
        for start in range(0, len(stream), size):
            yield stream[start : start + size]

    return [events async for events in complete_events(blocks())]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_are_read_wherever_the_stream_is_cut(newline):
    whole = STREAM.replace("\n", newline).encode()
    for size in range(1, len(whole) + 9):
        runs = asyncio.run(regrouped(whole + b"data: unfinished\n", size))
        assert b"".join(runs) == whole
        found = [data for events in runs for data in event_data(events)]
        assert found == ['{"n": "é\u2028"}'.encode(), b"b\nc", DONE]
