"""Anthropic's Messages API, against the chat route that it is translated into."""

import asyncio
import base64
import json

import pytest

from chats import TEXT, document, picture, saved, turn, user
from files import pdf
from live import ask, wait_for
from tools import RESET, SHAPE, ZOOM
from vlm_server.api.http.messages_request import MessagesRequest
from vlm_server.api.http.messages_response import MessagesResponse
from vlm_server.chat_formats.deltas import Delta
from vlm_server.output.processor import TokenOutput, Usage

PATH = "/v1/messages"
TOOLS = [{"name": "zoom", "input_schema": SHAPE}, {"name": "reset"}]
JPEG, PDF = saved(picture(96, 64), "JPEG"), pdf("One")
CACHED = {"cache_control": {"type": "ephemeral"}}
HI = [{"role": "user", "content": "Hi"}]


def block(kind, data):
    source = {"type": "base64", "media_type": "any", "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def result(call_id, content, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def create(server, messages=HI, **fields):
    return server.post(PATH, messages=messages, **{"max_tokens": 99, "temperature": 0} | fields)


def events(server, messages=HI, **fields):
    body = {"messages": messages, "max_tokens": 99, "temperature": 0, "stream": True} | fields
    status, reply = server.raw(PATH, json.dumps(body).encode())
    assert status == 200, reply
    found = []
    for frame in reply.decode().removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def gathered(stream):
    """Builds the message from its events, and checks their order."""
    start, *middle, ending, stop = stream
    kinds = [event["type"] for event in (start, ending, stop)]
    assert kinds == ["message_start", "message_delta", "message_stop"]
    content, is_open, arguments = [], False, ""
    for event in middle:
        assert is_open == (event["type"] != "content_block_start")
        is_open = event["type"] != "content_block_stop"
        content += [dict(event["content_block"])] if "content_block" in event else []
        assert event["index"] == len(content) - 1
        for key, text in event.get("delta", {}).items():
            if key == "partial_json":
                arguments += text
            elif key != "type":
                content[-1][key] += text
        if arguments and not is_open:
            content[-1]["input"], arguments = json.loads(arguments), ""
    assert not is_open
    return start["message"] | ending["delta"] | {"content": content, "usage": ending["usage"]}


def without_ids(message):
    return [{key: each[key] for key in each.keys() - {"id"}} for each in message["content"]]


def is_cached_from(server, chat, messages, tools=(), **fields):
    """Whether the messages give the chat's prompt: as many tokens, and every page cached."""
    salt = {"cache_salt": str(hash(json.dumps([messages, fields])))}
    asked = {"messages": chat, "max_tokens": 1, "tools": [ZOOM, RESET] if tools else []} | salt
    _, again = (server.post("/v1/chat/completions", **asked)["usage"] for _ in range(2))
    usage = create(server, messages, max_tokens=1, tools=list(tools), **fields, **salt)["usage"]
    cached = again["prompt_tokens_details"]["cached_tokens"]
    assert cached
    counts = usage["cache_read_input_tokens"], usage["input_tokens"]
    return counts == (cached, again["prompt_tokens"] - cached)


def test_it_answers_and_counts_as_chat_does(server):
    asked = {
        "system": [{"type": "text", "text": "Be brief."} | CACHED],
        "messages": [user(block("image", JPEG) | CACHED, block("document", PDF), "Hi")],
    }
    chat = server.chat([turn("system", "Be brief."), user(JPEG, document(PDF), "Hi")])
    reply = create(server, max_tokens=8, **asked)
    assert reply["content"] == [{"type": "text", "text": chat.choices[0].message.content}]
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 8)
    cached = reply["usage"]["cache_read_input_tokens"]
    assert 0 < cached == chat.usage.prompt_tokens - reply["usage"]["input_tokens"]
    assert server.post(f"{PATH}/count_tokens", **asked) == {
        "input_tokens": chat.usage.prompt_tokens
    }
    wait_for(lambda: f"{reply['id']} length prompt_tokens={chat.usage.prompt_tokens}" in server.log)


@pytest.mark.parametrize("eager", [False, True])
def test_thinking_text_and_calls_are_blocks_whole_or_streamed(scripted, eager):
    tools = [tool | {"eager_input_streaming": eager} for tool in TOOLS]
    whole, stream = create(scripted, tools=tools), events(scripted, tools=tools)
    thinking, text, *calls = whole["content"]
    assert (thinking["thinking"], text["text"]) == ("Let me look.", "One moment.")
    assert [(c["name"], c["input"]) for c in calls] == [("zoom", {"factor": 2}), ("reset", {})]
    assert without_ids(gathered(stream)) == without_ids(whole)
    assert whole["stop_reason"] == gathered(stream)["stop_reason"] == "tool_use"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_round_trip_gives_chats_prompt(scripted, display):
    first = create(scripted, tools=TOOLS, thinking={"type": "adaptive", "display": display})
    thinking, _, zoom, reset = first["content"]
    assert bool(thinking["thinking"]) == (display == "summarized")
    results = [
        result(reset["id"], "Stuck", is_error=True),
        result(zoom["id"], [block("image", JPEG)]),
    ]
    history = [*HI, {"role": "assistant", "content": first["content"]}, user(*results)]
    reply = scripted.post("/v1/chat/completions", messages=HI, tools=[ZOOM, RESET], temperature=0)
    asked = reply["choices"][0]["message"]
    chat = [*HI, asked, turn("tool", JPEG), turn("tool", "Error: ", "Stuck")]
    assert is_cached_from(scripted, chat, history, TOOLS)


def test_documents_of_text_are_text(server):
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "One" * 30}}
    found = {"type": "search_result", "title": "T", "source": "S", "content": TEXT[0]["content"]}
    text = f"Notes\n{'One' * 30}\nT\nS\n{TEXT[0]['content'][0]['text']}\n"
    assert is_cached_from(server, [user(text)], [user(notes, found)])


def test_what_claude_code_sends_is_taken(server):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": "Be brief."} | CACHED,
    ]
    fields = {
        "system": system,
        "messages": [*HI, turn("system", "Be kind.")],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "tools": [TOOLS[0] | {"defer_loading": True} | CACHED],
        "max_tokens": 32000,
    }
    chat = [turn("system", "Be brief."), *HI, turn("system", "Be kind.")]
    expected = server.post("/tokenize", messages=chat, tools=[ZOOM])["count"]
    counted = server.post(f"{PATH}/count_tokens?beta=true", **fields, **CACHED)
    assert counted == {"input_tokens": expected}
    assert f"of {PATH}" not in server.log


def test_a_last_assistant_message_is_continued(server):
    begun = [*TEXT, turn("assistant", "The bridge")]
    expected = server.text(begun, extra_body={"continue_final_message": True})
    assert create(server, begun, max_tokens=8)["content"][0]["text"] == expected
    empty = [*TEXT, {"role": "assistant", "content": ""}]
    assert create(server, empty, max_tokens=8)["content"][0]["text"] == server.text(TEXT)


def test_each_ending_has_its_stop_reason(scripted, server):
    stopped = create(scripted, stop_sequences=["moment"])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "moment")
    assert stopped["content"][-1]["text"].strip() == "One"
    assert create(scripted)["stop_reason"] == "end_turn"
    silent = gathered(events(scripted, stop_sequences=["Let"]))
    assert silent["content"] == [{"type": "text", "text": ""}]
    full = create(server, [user("X" * 990)], ignore_eos=True)
    assert full["stop_reason"] == "model_context_window_exceeded"


def test_tool_choice_and_a_format_are_enforced(server, scripted):
    (call,) = create(server, tools=TOOLS, tool_choice={"type": "tool", "name": "zoom"})["content"]
    assert (call["name"], list(call["input"])) == ("zoom", ["factor"])
    single = {"disable_parallel_tool_use": True}
    (call,) = create(server, tools=TOOLS[:1], tool_choice={"type": "any"} | single)["content"]
    assert call["name"] == "zoom"
    for choice, count in ({"type": "auto"} | single, 1), ({"type": "none"}, 0):
        content = create(scripted, tools=TOOLS, tool_choice=choice)["content"]
        assert sum(each["type"] == "tool_use" for each in content) == count
    form = {"format": {"type": "json_schema", "schema": SHAPE}}
    assert list(json.loads(create(server, output_config=form)["content"][0]["text"])) == ["factor"]


@pytest.mark.parametrize(
    ("thinking", "tokens"),
    [({"type": "disabled"}, 1), ({"type": "enabled", "budget_tokens": 3}, 4)],
)
def test_thinking_has_its_budget(thinker, thinking, tokens):
    usage = create(thinker, thinking=thinking, max_tokens=12)["usage"]
    assert usage["output_tokens_details"] == {"thinking_tokens": tokens}


@pytest.mark.parametrize("arguments", ['{"path": "/tmp/a', '{"a": 1e999}', "[1]", '{"a" 1}'])
def test_malformed_arguments_are_wrapped_and_not_guessed(arguments):
    async def outputs():
        deltas = [Delta("name", "remove"), Delta("arguments", arguments)]
        yield TokenOutput(0, 0, "", deltas, [], [], "tool_calls", None, Usage(1, 0, 0, 1), 0)

    async def both():
        one, other = (
            MessagesResponse("tiny", MessagesRequest(messages=HI), True, 99) for _ in "12"
        )
        return await one.whole(outputs()), gathered([e async for e in other.events(outputs()) if e])

    for message in asyncio.run(both()):
        assert message["content"][0]["input"] == {"arguments": arguments}


BAD_IMAGE = block("image", b"bad")
CALL = {"type": "tool_use", "id": "a", "name": "zoom", "input": {}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (
            {"system": "Hi", "messages": [user(result("a", ""), BAD_IMAGE)]},
            "messages[0].content[1]",
        ),
        ({"messages": [user(result("a", [BAD_IMAGE]))]}, "messages[0].content[0].content[0]"),
        (
            {"messages": [user({"type": "image", "source": {"type": "file", "file_id": "a"}})]},
            "messages[0].content[0].source.type",
        ),
        (
            {"messages": [user(block("document", PDF) | {"citations": {"enabled": True}})]},
            "messages[0].content[0].citations",
        ),
        ({"messages": [user(CALL)]}, "messages[0].content[0].type"),
        ({"messages": [*HI, turn("assistant", CALL)]}, "messages[1]"),
        ({"messages": [turn("tool", "Done")]}, "messages[0].role"),
        ({"messages": [turn("assistant")]}, "messages"),
        ({"system": 1}, "system"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "pan"}}, "tool_choice"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        (
            {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
            "context_management.edits[0].type",
        ),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"n": 2}, "n"),
        ({"best_of": 2}, "best_of"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(server, fields, param):
    status, reply = server.raw(PATH, json.dumps({"messages": HI, "stream": True} | fields).encode())
    error = json.loads(reply)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(f"{param}: ")


@pytest.mark.parametrize(
    ("fields", "headers", "status", "kind", "opening"),
    [
        ({"model": "claude"}, {}, 404, "not_found_error", "The model"),
        ({}, {"Origin": "https://a.test"}, 403, "permission_error", "pages of"),
        ({"messages": [user("X" * 2000)]}, {}, 400, "invalid_request_error", "prompt is too long"),
    ],
)
def test_errors_have_anthropics_shape(server, fields, headers, status, kind, opening):
    got, headers, body = ask(server, "POST", PATH, headers, json.dumps({"messages": HI} | fields))
    reply = json.loads(body)
    assert (got, reply["type"], reply["error"]["type"]) == (status, "error", kind)
    assert reply["error"]["message"].startswith(opening)
    assert reply["request_id"] == headers["Request-Id"] == headers["X-Request-Id"]


def test_a_failure_in_a_stream_is_an_error_event(tight):
    (event,) = events(tight, [user("~")])
    assert (event["type"], event["error"]["type"]) == ("error", "api_error")


def test_a_client_that_leaves_cancels_its_request(server):
    aborted = {"name": "vllm:request_success_total", "finished_reason": "abort"}
    before = server.metric(**aborted)
    for _ in range(5):  # a tiny model can finish before this process gets to leave
        with server.begin(PATH, messages=HI, stream=True, ignore_eos=True) as sock:
            received = b""
            while b"message_start" not in received:
                received += sock.recv(9999)
        server.wait_until_idle(30)
        if server.metric(**aborted) > before:
            break
    assert server.metric(**aborted) == before + 1
