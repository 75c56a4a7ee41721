"""vLLM's `allowed_token_ids`, `bad_words` and `prompt_logprobs`."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

import oracle
from chats import ONE_IMAGE, TEXT
from vlm_server.api.http.prompt_logprobs import reserve_prompt_logprobs
from vlm_server.prompt.budget import RequestBudget, ServerBudget
from vlm_server.types.errors import RequestError
from vlm_server.types.sampling import SamplingParams

GREEDY = {"temperature": 0, "max_tokens": 6, "return_token_ids": True}


@pytest.fixture(scope="module")
def encode(qwen):
    return hf.AutoTokenizer.from_pretrained(qwen).encode


def complete(server, prompt="The river", **fields):
    return server.post("/v1/completions", prompt=prompt, **GREEDY | fields)["choices"]


def test_the_likeliest_allowed_token_is_taken(server, qwen):
    allowed = [40, 41, 97, 200]
    reply = server.post("/v1/chat/completions", messages=TEXT, allowed_token_ids=allowed, **GREEDY)
    ids = reply["choices"][0]["token_ids"]
    right = oracle.logprobs(qwen, TEXT, ids)
    assert set(ids) <= set(allowed)
    assert (right[:, allowed].amax(1) - right[range(6), ids]).max() < 0.12
    drawn = complete(server, allowed_token_ids=allowed, temperature=2, seed=0, n=8)
    assert {n for choice in drawn for n in choice["token_ids"]} == set(allowed)


def test_allowed_tokens_narrow_a_grammar(server, encode):
    wanted = {"structured_outputs": {"regex": "[XY]{9}"}, "allowed_token_ids": encode("YZ")}
    assert complete(server, logit_bias={encode("Z")[0]: 100}, **wanted)[0]["text"] == "YYYYYY"


@pytest.mark.parametrize(
    ("words", "text"),
    [([], "XXXXXX"), (["X"], "YYYYYY"), ([" XX"], "XYXYXY"), (["XXX", "XY"], "XXZXXZ")],
)
def test_only_a_bad_words_last_token_is_banned_and_the_prompt_does_not_count(
    server, encode, words, text
):
    bias = dict(zip(encode("XYZ"), (100, 70, 40), strict=True))
    assert complete(server, "XX", logit_bias=bias, bad_words=words)[0]["text"] == text


@pytest.mark.parametrize(("word", "token"), [("p", " p"), ("<|im_end|>", "<|im_end|>")])
def test_a_bad_word_is_banned_after_a_space_and_as_a_special_token(server, encode, word, token):
    (token_id,) = encode(token)
    assert token_id in complete(server, logit_bias={token_id: 100})[0]["token_ids"]
    banned = complete(server, logit_bias={token_id: 100}, bad_words=[word])
    assert token_id not in banned[0]["token_ids"]


def test_banning_every_allowed_token_is_refused_before_the_stream(server, encode):
    body = {"prompt": "Hi", "allowed_token_ids": encode("XY"), "bad_words": ["X", "Y"]}
    status, reply = server.raw("/v1/completions", json.dumps(body | {"stream": True}).encode())
    assert (status, json.loads(reply)["error"]["param"]) == (400, "bad_words")


def test_banning_every_token_fails_that_request_and_keeps_the_prefix_cache(server, encode):
    body = {"prompt": [50] * 40, "max_tokens": 1}
    server.post("/v1/completions", **body)
    banned = body | {"allowed_token_ids": encode("X"), "bad_words": ["XX"], "max_tokens": 2}
    status, reply = server.raw("/v1/completions", json.dumps(banned).encode())
    assert status == 400
    assert b"every token is banned" in reply
    usage = server.post("/v1/completions", **body)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 32


def test_a_chats_prompt_logprobs_agree_with_a_cold_and_a_warm_cache(server, qwen):
    given = oracle.inputs(qwen, ONE_IMAGE)
    ids = given["input_ids"][0].tolist()
    with torch.no_grad():
        right = oracle.model(qwen)(**given).logits[0].log_softmax(-1)
    body = {"messages": ONE_IMAGE, "max_tokens": 1, "n": 2, "cache_salt": "scores"}
    cold, warm = (
        server.post("/v1/chat/completions", prompt_logprobs=2, **body)["prompt_logprobs"]
        for _ in range(2)
    )
    assert cold == warm
    assert cold[0] is None
    for row, token_id, expected in zip(cold[1:], ids[1:], right[:-1], strict=True):
        assert next(iter(row)) == str(token_id)
        assert sorted(entry["rank"] for entry in row.values() if entry["rank"]) == [1, 2]
        for name, entry in row.items():
            assert entry.keys() == {"logprob", "rank", "decoded_token"}
            assert entry["logprob"] == pytest.approx(expected[int(name)].item(), abs=0.12)


@pytest.mark.parametrize(("echoed", "asked"), [(0, 3), (3, 1)])
def test_each_completion_has_its_prompts_logprobs_beside_an_echo(server, echoed, asked):
    prompts, fields = [[50, 51, 52], [60, 61]], {"logprobs": echoed, "prompt_logprobs": asked}
    choices = complete(server, prompts, n=2, echo=True, return_tokens_as_token_ids=True, **fields)
    for choice in choices:
        prompt, (first, *rows) = prompts[choice["index"] // 2], choice["prompt_logprobs"]
        own = [row[str(n)]["logprob"] for row, n in zip(rows, prompt[1:], strict=True)]
        assert [first, *own] == choice["logprobs"]["token_logprobs"][: len(prompt)]
        assert max(entry["rank"] or 0 for entry in rows[0].values()) == asked
        assert len(choice["logprobs"]["top_logprobs"][1]) in (echoed, echoed + 1)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("allowed_token_ids", [], "must not be empty"),
        ("allowed_token_ids", [3, 99_999], "token ids must be from 0"),
        ("allowed_token_ids", [-1], "token ids must be from 0"),
        ("bad_words", ["a"] * 257, "at most 256"),
        ("bad_words", [""], "1 to 128 characters"),
        ("bad_words", [" "], "more than white space"),
        ("prompt_logprobs", -1, "from 0 to 20"),
        ("prompt_logprobs", 1, "cannot be streamed"),
    ],
)
def test_refusals_name_the_field(server, field, value, cause):
    body = {"prompt": "Hi", "stream": value == 1, field: value}
    status, reply = server.raw("/v1/completions", json.dumps(body).encode())
    error = json.loads(reply)["error"]
    assert (status, error["param"]) == (400, field)
    assert cause in error["message"]


def test_too_many_prompt_logprobs_are_refused_before_any_is_computed():
    def reserve(tokens, n):
        sampling = SamplingParams(prompt_logprobs=15, n=n)
        job = SimpleNamespace(prompts=[SimpleNamespace(token_ids=range(tokens))], sampling=sampling)
        reserve_prompt_logprobs(job, RequestBudget(ServerBudget(max_bytes=1e8)), "logprobs")

    reserve(16_384, 1)
    with pytest.raises(RequestError, match="262,160 logprobs"):
        reserve(16_385, 1)
    with pytest.raises(RequestError, match="max-queued-bytes"):
        reserve(16_384, 2)
