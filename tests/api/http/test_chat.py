"""A live server, through the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import oracle
from chats import CHATS, MANY_IMAGES, ONE_IMAGE, TEXT, picture, user
from live import serving

LONG = {"max_tokens": 60, "extra_body": {"ignore_eos": True}}


def test_health_and_models(server, qwen):
    assert server.raw("/health") == (200, b"")
    cards = server.client.models.list().data
    assert [card.id for card in cards] == ["tiny", "also-tiny"]
    assert (cards[0].root, cards[0].max_model_len) == (str(qwen), 1024)
    assert server.chat(TEXT, model="also-tiny").model == "also-tiny"
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        server.chat(TEXT, model="other")


def test_the_log_lists_every_kind_of_graph(server):
    for line in (
        "Vision graphs, by patches: 256 512 1024 2048",
        "Prefill graphs, by tokens x context: 32x1024 64x1024 128x1024 256x1024 512x1024",
        "Decode graphs, by rows x context: 1x1024 2x1024 4x1024 8x1024 16x1024 32x1024",
        "Head graphs, by rows: 1 2 4 8 16 32",
    ):
        assert line in server.log


def test_logprobs_agree_with_transformers(server, qwen):
    reply = server.chat(MANY_IMAGES, max_tokens=1, logprobs=True, top_logprobs=5)
    (row,) = reply.choices[0].logprobs.content
    right = oracle.logprobs(qwen, MANY_IMAGES, [0])[0].topk(5).values.tolist()
    assert [top.logprob for top in row.top_logprobs] == pytest.approx(right, abs=0.12)
    assert (row.logprob, row.bytes) == (row.top_logprobs[0].logprob, row.top_logprobs[0].bytes)


def test_usage_counts_image_and_cached_tokens(server, qwen):
    chat = [user(picture(320, 96), picture(64, 64), "Count.")]
    length = oracle.inputs(qwen, chat)["input_ids"].shape[1]
    salts = [{"cache_salt": salt, "ignore_eos": True} for salt in ("one", "one", "two")]
    usages = [server.chat(chat, extra_body=salt).usage for salt in salts]
    for usage in usages:
        assert usage.prompt_tokens_details.image_tokens == 10 * 3 + 2 * 2
        assert (usage.prompt_tokens, usage.total_tokens) == (length, length + 8)
    cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    assert cached == [0, (length - 1) // 16 * 16, 0]


def test_a_stream_joins_to_the_whole_answer(server):
    whole = server.chat(ONE_IMAGE, logprobs=True, **LONG).choices[0]
    usage = {"stream_options": {"include_usage": True}}
    *chunks, closing = server.chat(ONE_IMAGE, logprobs=True, stream=True, **usage, **LONG)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == whole.message.content
    assert [row for c in choices[1:] for row in c.logprobs.content] == whole.logprobs.content
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    assert (closing.choices, closing.usage.completion_tokens) == ([], 60)


def test_events_are_bare_data_lines(server):
    body = json.dumps({"messages": TEXT, "max_tokens": 5, "stream": True}).encode()
    *events, done, rest = server.raw("/v1/chat/completions", body)[1].split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert all(json.loads(event.removeprefix(b"data: "))["choices"] for event in events)


def test_a_crowd_gets_the_answers_that_each_gets_alone(server):
    def rows(chat):
        return server.chat(chat, logprobs=True, top_logprobs=3, **LONG).choices[0].logprobs

    chats = [*CHATS.values(), *([user(picture(64, 64, n))] for n in range(9))]
    with ThreadPoolExecutor(len(chats)) as pool:
        assert list(pool.map(rows, chats)) == [rows(chat) for chat in chats]


def test_a_seed_repeats_an_answer(server):
    texts = [server.text(TEXT, temperature=1, seed=seed, **LONG) for seed in (1, -1, 1, None, None)]
    assert texts[0] == texts[2]
    assert len(set(texts)) == 4


@pytest.mark.parametrize(
    "narrow",
    [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}, {"temperature": 5e-324}],
)
def test_narrow_sampling_is_greedy(server, narrow):
    assert server.text(TEXT, extra_body={"temperature": 2} | narrow) == server.text(TEXT)


def test_a_stop_string_ends_the_answer(server):
    text = server.text(TEXT, **LONG)
    stop = text[20:23]
    choice = server.chat(TEXT, stop=stop, **LONG).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")


def test_a_stop_token_ends_the_answer(server, qwen):
    first = int(oracle.logprobs(qwen, TEXT, [0]).argmax())
    reply = server.chat(TEXT, extra_body={"stop_token_ids": [first]})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)


def test_logit_bias_and_min_tokens(server):
    end, letter = server.post("/tokenize", prompt="<|im_end|>z")["tokens"]
    options = {"logit_bias": {end: 100, letter: 50}}
    assert server.text(TEXT, **options) == ""
    assert server.text(TEXT, extra_body={"min_tokens": 3}, **options) == "zzz"
    assert (
        server.text(TEXT, stop="z", logit_bias={letter: 100}, extra_body={"min_tokens": 2}) == "zz"
    )


def test_an_answer_ends_with_the_context(server):
    reply = server.chat(TEXT, max_tokens=10**12, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")


@pytest.mark.parametrize(("limit", "kept"), [(20, 20), (-1, 1024 - 8)])
def test_a_prompt_is_truncated_to_its_end(server, limit, kept):
    chat = [user("橋 1" * 400)]
    ids = server.post("/tokenize", messages=chat)["tokens"]
    ask = {"temperature": 0, "max_tokens": 8}
    right = server.post("/v1/completions", prompt=ids[-kept:], **ask)["choices"][0]["text"]
    ask["truncate_prompt_tokens"] = limit
    reply = server.post("/v1/chat/completions", messages=chat, **ask)
    assert reply["usage"]["prompt_tokens"] == kept
    assert reply["choices"][0]["message"]["content"] == right
    assert server.post("/v1/completions", prompt=ids, **ask)["choices"][0]["text"] == right


def test_generation_config_gives_the_defaults_and_the_end_tokens(qwen, tmp_path, server):
    for file in qwen.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    first = int(oracle.logprobs(qwen, ONE_IMAGE, [0]).argmax())
    config = {"temperature": 2, "top_k": 1, "eos_token_id": [9999, first]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    with serving(tmp_path) as other:
        assert other.text(TEXT, temperature=None, **LONG) == server.text(TEXT, **LONG)
        assert other.chat(ONE_IMAGE).usage.completion_tokens == 1
        assert other.chat(ONE_IMAGE, **LONG).usage.completion_tokens == 60
