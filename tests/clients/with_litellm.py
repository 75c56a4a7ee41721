import json
import os

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it downloads a price list

import litellm
import pytest

from chats import ONE_IMAGE, user
from tools import RESET, SHAPE, ZOOM

litellm.telemetry = False
providers = pytest.mark.parametrize("provider", ["hosted_vllm", "openai"])


def complete(server, provider, messages, **options):
    options |= {"api_base": f"{server.url}/v1", "api_key": "none", "temperature": 0}
    return litellm.completion(f"{provider}/tiny", messages, **options)


@providers
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_a_tool_round_trip(scripted, provider, stream):
    reply = complete(scripted, provider, ONE_IMAGE, tools=[ZOOM, RESET], stream=stream)
    (choice,) = (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Let me look.", "One moment.")
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [("zoom", '{"factor": 2}'), ("reset", "{}")]
    assert choice.finish_reason == "tool_calls"
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "Done"} for c in message.tool_calls
    ]
    again = complete(scripted, provider, [*ONE_IMAGE, message, *results], tools=[ZOOM, RESET])
    assert again.choices[0].message.content == "One moment."


def test_reasoning_effort_and_a_schema(scripted):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SHAPE}}
    reply = complete(
        scripted, "hosted_vllm", ONE_IMAGE, reasoning_effort="none", response_format=form
    )
    assert json.loads(reply.choices[0].message.content)["factor"] in range(1, 10)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 1  # the closing tag


@providers
def test_an_overflow_is_recognised(server, provider):
    with pytest.raises(litellm.ContextWindowExceededError):
        complete(server, provider, [user("word " * 2000)])
