"""Which of a stream's events share a write."""

import asyncio
import re

import pytest

from vlm_server.api.http.chat_request import ChatRequest
from vlm_server.api.http.chat_response import ChatResponse
from vlm_server.api.http.event_stream import MAX_EVENTS_PER_WRITE, encode_events
from vlm_server.api.http.responses import ResponsesResponse
from vlm_server.api.http.responses_request import ResponsesRequest
from vlm_server.chat_formats.deltas import Delta
from vlm_server.engine.client import OutputQueue
from vlm_server.output.processor import TokenOutput, Usage
from vlm_server.types.errors import EngineError
from vlm_server.types.request import EngineOutput

# Tokens with an effect: no text yet, an engine failure, the second choice's end, and a token of
# that choice after its end.
HELD_BACK, FAULT, STOP, STALE = "", "fault", "@stop", "@stale"


def chat():
    return ChatResponse("tiny", ChatRequest(messages=[{"role": "user", "content": "Hi"}]))


def responses():
    body = ResponsesRequest(input="Hi")
    return ResponsesResponse("tiny", body, body.as_chat()[0])


async def writes_after(reply, reports):
    """Queues each report's tokens at once. Returns, for each report, the tokens of each write."""
    output_queue, writes, seen = OutputQueue(), [], []
    output_queue.request_ids |= {0, 1}

    async def pieces():
        while (text := (await output_queue.get()).sampled) != FAULT:
            if text == STOP:
                output_queue.drop(1)
            deltas = [Delta("content", text)] if text else []
            yield TokenOutput(0, 0, text, deltas, [], [], None, None, Usage(completion_tokens=2), 0)
        raise EngineError("@lost")

    async def write():
        async for data in encode_events(reply, pieces(), output_queue):
            writes.append(list(dict.fromkeys(re.findall(r"@\w+", data))))

    writing = asyncio.create_task(write())
    for report in [[], *reports]:
        writes.clear()
        for text in report:
            output_queue.put(EngineOutput(int(text in (STOP, STALE)), text, 0, None))
        for _ in range(5):
            await asyncio.sleep(0)
        seen.append(writes[:])
    writing.cancel()
    return seen


@pytest.mark.parametrize("reply", [chat, responses])
@pytest.mark.parametrize(
    ("report", "write"),
    [
        (["@b", "@c", "@d"], ["@b", "@c", "@d"]),
        (["@b", HELD_BACK], ["@b"]),
        ([STOP, "@b", STALE], [STOP, "@b"]),
        (["@b", FAULT], ["@b", "@lost"]),
    ],
)
def test_a_report_leaves_in_one_write_and_waits_for_no_other(reply, report, write):
    assert asyncio.run(writes_after(reply(), [["@a"], report]))[1:] == [[["@a"]], [write]]


def test_tokens_that_were_on_their_way_to_an_ended_choice_are_dropped():
    assert asyncio.run(writes_after(chat(), [[STOP], ["@a", STALE]]))[1:] == [[[STOP]], [["@a"]]]


def test_a_response_is_announced_before_its_first_token():
    assert asyncio.run(writes_after(responses(), [])) == [[[]]]


def test_a_backlog_leaves_in_parts_so_that_a_slow_reader_holds_it_up():
    backlog = [f"@{n}" for n in range(MAX_EVENTS_PER_WRITE + 1)]
    assert asyncio.run(writes_after(chat(), [backlog]))[1] == [backlog[:-1], backlog[-1:]]
