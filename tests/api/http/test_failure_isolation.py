"""Requests that could take the server, or their neighbours, down with them."""

import json

import pytest

from chats import TEXT, document, picture, user, video
from files import endless_pdf, numbered_frame, video_file
from vlm_server.types.sampling import RANGES

LINKS = 20_000
CHAINED_RULES = "".join(f'a{n}: a{n + 1} "x"\n' for n in range(LINKS)) + f'a{LINKS}: "x"'
CHAINED_REFERENCES = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(LINKS)} | {str(LINKS): {}},
}
TINY, HUGE = 5e-324, 10**400
EDGES = [
    *({name: edge} for name in ("temperature", "top_p", "min_p") for edge in (*RANGES[name], TINY)),
    *(
        {name: edge}
        for name in ("presence_penalty", "frequency_penalty", "seed")
        for edge in RANGES[name]
    ),
    *({"repetition_penalty": edge} for edge in (TINY, 1e308)),
    *({name: HUGE} for name in ("top_k", "thinking_token_budget", "truncate_prompt_tokens")),
    {"max_tokens": HUGE, "min_tokens": HUGE, "messages": [user("X" * 1000)]},
    {"temperature": 1e-5, "repetition_penalty": TINY, "logit_bias": {"1": 100, "2": -100}},
    {"stop_token_ids": [-HUGE, HUGE], "min_tokens": 2},
    {"n": 128},
    *(
        {"mm_processor_kwargs": {name: edge}}
        for name in ("max_pixels", "num_frames")
        for edge in (1, 2**40 - 1)
    ),
    *({"mm_processor_kwargs": {"min_pixels": edge}} for edge in (1, 384 * 384)),
    *({"mm_processor_kwargs": {"fps": edge}} for edge in (TINY, 1000)),
]


def ask(server, **fields):
    body = {"messages": TEXT, "max_tokens": 4} | fields
    return server.raw("/v1/chat/completions", json.dumps(body).encode())


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"grammar": f"start: a0\n{CHAINED_RULES}"}, b"too deeply nested"),
        ({"json": CHAINED_REFERENCES}, b"too deeply nested"),
        ({"json": '{"items":' * 900 + "{}" + "}" * 900}, b"recursion limit"),
        ({"grammar": "start: <|unknown|>"}, b"unknown special token"),
        ({"grammar": "start: <[999999]>"}, b"999999"),
    ],
    ids=range(5),
)
def test_a_grammar_is_refused_before_the_headers(server, wanted, cause):
    status, reply = ask(server, stream=True, structured_outputs=wanted)
    assert (status, cause in reply) == (400, True), reply
    assert server.text(TEXT, extra_body={"structured_outputs": {"choice": ["yes"]}}) == "yes"


def test_a_grammar_that_fails_on_the_way_ends_only_its_own_stream(server):
    options = {"max_tokens": 300, "extra_body": {"ignore_eos": True}}
    neighbour = server.chat(TEXT, stream=True, **options)
    rules = "".join(f'b{n}: "y" "z{n}"\n' for n in range(3000))
    grammar = (
        'start: "x" /[0-9]/ "x" /[0-9]/ ('
        + " | ".join(f"b{n}" for n in range(3000))
        + ")\n"
        + rules
    )
    status, reply = ask(server, stream=True, max_tokens=20, structured_outputs={"grammar": grammar})
    assert (status, b"too complex" in reply) == (200, True), reply
    text = "".join(chunk.choices[0].delta.content for chunk in neighbour)
    assert text == server.text(TEXT, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_nan_logits_fail_their_own_request_and_poison_no_page(tight, stream):
    options = {"max_tokens": 300, "extra_body": {"ignore_eos": True}}
    # The bad token comes at each place in a page.
    openings = [f"{stream}{length}".ljust(length, "X") for length in range(30, 46)]
    # A table with a NaN is packed in another format, so the clean model would round differently.
    apart = {"cache_salt": "before"}
    expected = {opening: tight.text([user(opening)], extra_body=apart) for opening in openings}
    undisturbed = tight.text(TEXT, max_tokens=300, extra_body=apart | options["extra_body"])
    neighbour = tight.chat(TEXT, stream=True, **options)
    for opening in openings:
        status, reply = ask(tight, messages=[user(opening + "~")], stream=stream, logprobs=True)
        assert (status, b"nan_logits" in reply) == (200 if stream else 500, True)
        assert tight.text([user(opening)]) == expected[opening]
    text = "".join(chunk.choices[0].delta.content for chunk in neighbour)
    assert text == undisturbed


def test_a_template_that_fails_is_a_refusal(tight):
    status, reply = ask(tight, stream=True, chat_template_kwargs={"divisor": 0})
    assert (status, b"chat template" in reply, b"by zero" in reply) == (400, True, True)
    assert tight.text(TEXT)


def test_every_number_works_at_its_edges(server):
    media = [user(picture(64, 64), video(video_file(map(numbered_frame, range(8)))))]
    for fields in EDGES:
        given = {"messages": media} if "mm_processor_kwargs" in fields else {}
        status, reply = ask(server, logprobs=True, **given | fields)
        assert status == 200, (fields, reply)


def test_nesting_is_limited_inside_strings_too(server):
    call = {"function": {"name": "f", "arguments": "[" * 300 + "]" * 300}}
    assert ask(server, messages=[*TEXT, {"role": "assistant", "tool_calls": [call]}])[0] == 200
    assert ask(server, padding=json.loads("[" * 300 + "]" * 300))[0] == 400


@pytest.mark.slow
def test_a_page_that_takes_too_long_is_refused(server):
    status, reply = ask(server, messages=[user(document(endless_pdf()))])
    assert (status, b"more than 20 s" in reply) == (400, True)
