from typing import Literal

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langsmith import tracing_context
from pydantic import BaseModel

from chats import ONE_IMAGE

both_apis = pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])


class Side(BaseModel):
    """Which side it is on."""

    side: Literal["left", "right"]


@tool
def zoom(factor: int) -> str:
    """Looks closer."""
    return f"{factor} times closer"


@pytest.fixture(autouse=True)
def untraced():
    with tracing_context(enabled=False):
        yield


def model(server, responses=False, **options):
    options |= {"use_responses_api": responses, "temperature": 0, "max_retries": 0}
    return ChatOpenAI(model="tiny", base_url=f"{server.url}/v1", api_key="none", **options)


@both_apis
def test_a_stream_joins_to_the_answer(server, responses):
    chat = model(server, responses, max_tokens=12, stream_usage=not responses)
    first, *rest = chat.stream(ONE_IMAGE)
    joined = sum(rest, first)
    assert joined.text == chat.invoke(ONE_IMAGE).text == server.text(ONE_IMAGE, max_tokens=12)
    assert joined.usage_metadata["output_tokens"] == 12


@both_apis
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(server, responses, method):
    chat = model(server, responses).with_structured_output(Side, method=method, strict=True)
    assert isinstance(chat.invoke(ONE_IMAGE), Side)


@both_apis
@pytest.mark.parametrize("streaming", [False, True])
def test_a_tool_round_trip(scripted, responses, streaming):
    chat = model(scripted, responses, streaming=streaming).bind_tools([zoom])
    asked = chat.invoke(ONE_IMAGE)
    calls = [(call["name"], call["args"]) for call in asked.tool_calls]
    assert calls == [("zoom", {"factor": 2}), ("reset", {})]
    assert chat.invoke([*ONE_IMAGE, asked, zoom.invoke(asked.tool_calls[0])]).text == "One moment."


def test_an_overflow_is_recognised(server):
    with pytest.raises(ContextOverflowError):
        model(server).invoke("word " * 2000)
