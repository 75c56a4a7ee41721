"""Requests generated from the OpenAPI document, both valid and invalid."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

from chats import TEXT

EXAMPLES = 150
# One bad field refuses a request, so each made-up field is also tried alone in a good one.
GOOD = {
    "/v1/chat/completions": {"messages": TEXT, "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": TEXT, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": TEXT},
    "/invocations": {"messages": TEXT, "max_tokens": 2},
    "/tokenize": {"messages": TEXT},
    "/tokenize/media": {"messages": TEXT},
    "/detokenize": {"tokens": [1]},
}
POOLING = {
    "/v1/embeddings": {"input": "Hi"},
    "/v1/score": {"queries": "Hi", "documents": ["Ho"]},
    "/v1/rerank": {"query": "Hi", "documents": ["Ho"]},
}
POOLING_ALIASES = ["/score", "/rerank", "/v2/rerank"]
ON_EVERY_SERVER = ["/invocations", "/tokenize", "/tokenize/media", "/detokenize"]
READS = ["/v1/models", "/v1/models/{name}", "/health", "/ping", "/metrics", "/version"]


def document(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def test_no_route_is_left_out(brief, embedder):
    assert set(document(brief)) == {*GOOD, *READS}
    assert set(document(embedder)) == {*POOLING, *POOLING_ALIASES, *ON_EVERY_SERVER, *READS}


@pytest.mark.parametrize(
    ("path", "mode"),
    [(path, GenerationMode.POSITIVE) for path in (*GOOD, *POOLING, *READS)]
    # /invocations declares no fields, so only a body that is no object goes against its schema.
    + [(path, GenerationMode.NEGATIVE) for path in GOOD | POOLING if path != "/invocations"],
)
def test_the_server_never_fails(request, path, mode):
    server = request.getfixturevalue("embedder" if path in POOLING else "brief")
    good = GOOD | POOLING
    operation, statuses = document(server)[path]["POST" if path in good else "GET"], Counter()

    def send(case):
        response = case.call(timeout=120)
        statuses[response.status_code] += 1
        assert response.status_code < 500, (case.body, server.log[-3000:])

    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def probe(case):
        send(case)
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            send(operation.Case(body=good[path] | {name: value}, media_type="application/json"))

    probe()
    print(path, mode.value, dict(statuses))
    assert statuses[200] or path == "/v1/models/{name}"
    assert "Traceback" not in server.log
