"""A reranker's routes, against transformers."""

import json

import pytest

from chats import part, picture
from live import serving
from pooling import PAIR_TEMPLATE, VERDICT, content, pair, score

CAT, DOG = picture(150, 100), picture(90, 120, seed=1)
DOCUMENTS = [["The river runs past the market."], [DOG], [CAT, "A cat"]]
GIVEN = [DOCUMENTS[0][0], content(DOG), content("A cat", CAT)]
OVERRIDES = {"architectures": ["Qwen3VLForSequenceClassification"]} | VERDICT
OVERRIDES |= {"is_original_qwen3_reranker": True}


@pytest.fixture(scope="module", params=["built in", pytest.param("given", marks=pytest.mark.slow)])
def reranker(qwen, request):
    flags = "--runner", "pooling", "--dtype", "float32", "--hf_overrides", json.dumps(OVERRIDES)
    template = ["--chat-template", PAIR_TEMPLATE] if request.param == "given" else []
    with serving(qwen, *flags, *template, "--max-model-len", 512) as server:
        yield server


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank", "/invocations"])
def test_documents_are_ranked_by_the_verdict(reranker, qwen, path):
    right = [score(qwen, pair(["Which is a cat?"], each)) for each in DOCUMENTS]
    results = reranker.post(path, query="Which is a cat?", documents=GIVEN, top_n=2)["results"]
    assert [each["index"] for each in results] == sorted(range(3), key=lambda n: -right[n])[:2]
    for each in results:
        assert each["relevance_score"] == pytest.approx(right[each["index"]], abs=1e-4)
        given = GIVEN[each["index"]]
        assert given in (each["document"]["text"], {"content": each["document"]["multi_modal"]})


@pytest.mark.parametrize(
    "names", [("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2")]
)
def test_pairs_are_scored_under_an_instruction(reranker, qwen, names):
    asked = dict(zip(names, [[content(CAT), {"text": "Hi"}], [part(DOG), "Ho"]], strict=True))
    data = reranker.post("/score", **asked, instruction="Match them")["data"]
    right = [score(qwen, pair([q], [d], "Match them")) for q, d in [(CAT, DOG), ("Hi", "Ho")]]
    as_variable = {"chat_template_kwargs": {"instruct": "Match them"}}
    data += reranker.post("/score", **asked, **as_variable)["data"]
    assert [each["score"] for each in data] == pytest.approx(right * 2, abs=1e-4)


def test_a_number_too_large_for_a_float_is_echoed_as_null(reranker):
    given = b'{"type": "text", "text": "b", "rank": [1e999, -1e999, 0.5]}'
    body = b'{"query": "a", "documents": [%s, {"content": [%s]}]}' % (given, given)
    status, reply = reranker.raw("/v1/rerank", body)
    assert status == 200
    echoed = [each["document"]["multi_modal"] for each in json.loads(reply)["results"]]
    assert echoed == [[{"type": "text", "text": "b", "rank": [None, None, 0.5]}]] * 2


def test_a_text_that_is_no_string_is_refused_and_not_echoed(reranker):
    assert reranker.raw("/v1/rerank", b'{"query": "a", "documents": [{"text": 1e999}]}')[0] == 400


def test_truncation_shortens_the_document(reranker):
    def scored(document, **options):
        return reranker.post("/v1/score", text_1="Hi", text_2=document, **options)

    short = scored("123")
    cut = scored("1234567890" * 99, truncate_prompt_tokens=short["usage"]["prompt_tokens"])
    assert cut["data"][0]["score"] == pytest.approx(short["data"][0]["score"], abs=1e-5)
    assert scored("<|im_end|>")["usage"]["prompt_tokens"] > short["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("/v1/embeddings", {"input": "Hi"}, "served as a reranker"),
        ("/v1/messages", {}, "gives scores and does not chat"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "not 2 and 3"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents: must have from 1"),
        ("/v1/rerank", {"query": ["a"], "documents": ["b"]}, "query: must be a string"),
        ("/v1/rerank", {"query": "a", "documents": ["b", None]}, "documents[1]: must be"),
    ],
)
def test_refusals(reranker, path, fields, message):
    status, reply = reranker.raw(path, json.dumps(fields).encode())
    assert status == 400
    assert message in reply.decode()
