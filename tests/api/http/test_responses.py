import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from chats import data_url, document, picture, saved, turn, user
from files import pdf
from tools import RESET, SHAPE, ZOOM

TOOLS = [{"type": "function"} | tool["function"] for tool in (ZOOM, RESET)]
PNG = saved(picture(96, 64))
ASK = {"model": "tiny", "temperature": 0}


def test_it_answers_as_chat_does(server):
    parts = [
        {"type": "input_image", "image_url": data_url(PNG)},
        {"type": "input_file", "filename": "a.pdf", "file_data": data_url(pdf("One"))},
        {"type": "input_text", "text": "Hi"},
    ]
    reply = server.client.responses.create(
        input=[{"role": "user", "content": parts}],
        instructions="Be brief.",
        max_output_tokens=8,
        **ASK,
    )
    chat = server.chat([turn("system", "Be brief."), user(PNG, document(pdf("One")), "Hi")])
    assert Response.model_validate(reply.to_dict()).output_text == chat.choices[0].message.content
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (chat.usage.prompt_tokens, 8)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_stream_announces_and_finishes_each_item(scripted):
    events = [
        e.to_dict()
        for e in scripted.client.responses.create(input="Hi", tools=TOOLS, stream=True, **ASK)
    ]
    for number, event in enumerate(events):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event).sequence_number == number
    with scripted.client.responses.stream(input="Hi", tools=TOOLS, **ASK) as stream:
        reasoning, message, *calls = stream.get_final_response().output
    assert (reasoning.content[0].text, message.content[0].text) == ("Let me look.", "One moment.")
    assert [(call.name, call.arguments) for call in calls] == [
        ("zoom", '{"factor": 2}'),
        ("reset", "{}"),
    ]


def test_a_tool_round_trip_gives_the_prompt_that_chat_would(scripted):
    first = scripted.client.responses.create(input="Hi", tools=TOOLS, **ASK)
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Done"}
        for c in first.output[2:]
    ]
    history = [{"role": "user", "content": "Hi"}, *first.output, *results]
    second = scripted.client.responses.create(input=history, tools=TOOLS, **ASK)
    options = {"tools": [ZOOM, RESET], "max_tokens": 99}
    asked = scripted.chat([user("Hi")], **options).choices[0].message
    chat = scripted.chat([user("Hi"), asked, *[turn("tool", "Done")] * 2], **options)
    assert second.usage.input_tokens == chat.usage.prompt_tokens > first.usage.input_tokens


def test_a_format_and_a_named_tool_are_enforced(server):
    form = {"format": {"type": "json_schema", "name": "a", "schema": SHAPE}}
    assert server.client.responses.create(input="Hi", text=form, **ASK).output_text.startswith(
        '{"factor": '
    )
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "reset"}}
    (call,) = server.client.responses.create(input="Hi", **named, **ASK).output
    assert (call.name, call.arguments) == ("reset", "{}")


def test_a_number_too_large_for_a_float_is_not_echoed_as_infinity(server):
    tool = b'{"type": "function", "name": "a", "parameters": {"maximum": 1e999}}'
    body = b'{"input": "Hi", "max_output_tokens": 1, "tools": [%s]}' % tool
    status, reply = server.raw("/v1/responses", body)
    assert (status, b"Infinity" in reply) == (200, False)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [user("Hi"), user(b"bad")], "instructions": "Hi"}, "input[1].content[0]"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (
            {
                "text": {"format": {"type": "json_object"}},
                "extra_body": {"structured_outputs": {"regex": "a"}},
            },
            "structured_outputs",
        ),
        ({"extra_body": {"structured_outputs": {"regex": "(a"}}}, "structured_outputs"),
        ({"tools": [{"type": "web_search", "name": "a"}]}, "tools[0].type"),
    ],
)
def test_refusals(server, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.responses.create(**{"input": "Hi"} | fields, **ASK)
    assert refusal.value.param == param
