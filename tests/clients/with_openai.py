import json
from typing import Literal

import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image
from pydantic import BaseModel, Field, TypeAdapter

from chats import ONE_IMAGE, TEXT, data_url, saved, user
from tools import RESET, ZOOM

FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in (ZOOM, RESET)]
ASK = {"model": "tiny", "temperature": 0}


class Paint(BaseModel):
    color: Literal["red", "green", "blue"]


class Zoom(BaseModel):
    factor: int = Field(ge=1, le=9)


def strictly(kind, data):
    """Validates a reply against OpenAI's types, which the client itself does not do."""
    return TypeAdapter(kind).validate_json(data, strict=True)


def body(server, path, **fields):
    status, reply = server.raw(path, json.dumps(fields).encode())
    assert status == 200, reply
    return reply


def events(server, path, **fields):
    lines = body(server, path, stream=True, **fields).splitlines()
    return [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: {")]


@pytest.mark.parametrize("color", ["red", "blue"])
def test_a_picture_is_parsed_into_a_model(smolvlm, color):
    image, question = Image.new("RGB", (64, 64), color), "What color is this?"
    ask = {"model": "smol", "temperature": 0}
    chat = smolvlm.client.chat.completions.parse(
        messages=[user(image, question)], response_format=Paint, **ask
    )
    parts = [
        {"type": "input_image", "image_url": data_url(saved(image))},
        {"type": "input_text", "text": question},
    ]
    response = smolvlm.client.responses.parse(
        input=[{"role": "user", "content": parts}], text_format=Paint, **ask
    )
    assert chat.choices[0].message.parsed == response.output_parsed == Paint(color=color)


def test_a_tool_round_trip_through_the_stream_helper(scripted):
    """The tools are not strict, because a grammar would refuse the script's long tokens."""
    chats, ask = scripted.client.chat.completions, ASK | {"tools": [ZOOM, RESET]}
    with chats.stream(messages=ONE_IMAGE, logprobs=True, **ask) as stream:
        choice = stream.get_final_completion().choices[0]
    first, message = chats.create(messages=ONE_IMAGE, **ask), choice.message
    assert (message.reasoning, message.content) == ("Let me look.", "One moment.")
    assert [call.function.arguments for call in message.tool_calls] == ['{"factor": 2}', "{}"]
    assert len(choice.logprobs.content) == first.usage.completion_tokens

    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "Done"} for c in message.tool_calls
    ]
    history = [*ONE_IMAGE, message, *results]
    second = chats.create(messages=history, **ask)
    assert second.usage.prompt_tokens_details.cached_tokens > 0
    sent = [*ONE_IMAGE, message.to_dict(), *results]
    ids = scripted.post("/tokenize", messages=sent, tools=ask["tools"])["tokens"]
    assert len(ids) == second.usage.prompt_tokens
    prompt = scripted.post("/detokenize", tokens=ids)["prompt"]
    assert '"arguments": {"factor": 2}' in prompt
    assert prompt.count("Done") == 2


def test_the_stream_helper_parses_a_strict_tools_arguments(server):
    tools = [openai.pydantic_function_tool(Zoom, name="zoom")]
    ask = ASK | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with server.client.chat.completions.stream(messages=ONE_IMAGE, **ask) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Zoom)


def test_responses_stream(scripted):
    with scripted.client.responses.stream(input="Hi", tools=FLAT_TOOLS, **ASK) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        final = stream.get_final_response()
    assert text == final.output_text == "One moment."
    kinds = [item.type for item in final.output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]


@pytest.mark.parametrize("max_tokens", [2, 6, 99])
def test_chat_replies_have_openais_types(scripted, max_tokens):
    path = "/v1/chat/completions"
    ask = ASK | {"messages": TEXT, "tools": [ZOOM, RESET], "max_tokens": max_tokens, "n": 2}
    ask |= {"logprobs": True, "top_logprobs": 2}
    whole = strictly(ChatCompletion, body(scripted, path, **ask))
    stream = events(scripted, path, stream_options={"include_usage": True}, **ask)
    chunks = [strictly(ChatCompletionChunk, event) for event in stream]
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


@pytest.mark.parametrize("max_tokens", [2, 6, 99])
@pytest.mark.parametrize("choice", ["auto", {"type": "function", "name": "zoom"}])
def test_responses_have_openais_types(scripted, max_tokens, choice):
    ask = ASK | {"input": "Hi", "tools": FLAT_TOOLS, "tool_choice": choice}
    ask |= {"max_output_tokens": max_tokens}
    whole = strictly(Response, body(scripted, "/v1/responses", **ask))
    stream = [strictly(ResponseStreamEvent, e) for e in events(scripted, "/v1/responses", **ask)]
    assert stream[-1].type == f"response.{whole.status}"


def test_completions_and_models_have_openais_types(server):
    reply = body(server, "/v1/completions", prompt="Hi", logprobs=2, **ASK)
    assert strictly(Completion, reply).choices[0].logprobs.tokens
    assert strictly(Model, server.raw("/v1/models/tiny")[1]).id == "tiny"


def test_embeddings(embedder):
    client, asked = embedder.client, {"model": "", "input": ["A cat", "A dog"], "dimensions": 32}
    decoded = client.embeddings.create(**asked)  # the client asks for base64
    raw = client.embeddings.with_raw_response.create(**asked, encoding_format="float")
    floats = strictly(CreateEmbeddingResponse, raw.text)
    assert [each.embedding for each in decoded.data] == [each.embedding for each in floats.data]
    body = {"messages": ONE_IMAGE, "dimensions": 32}
    seen = client.post("/embeddings", body=body, cast_to=CreateEmbeddingResponse)
    for each in *floats.data, *seen.data:
        assert len(each.embedding) == 32
        assert sum(value**2 for value in each.embedding) == pytest.approx(1)
