"""POST /v1/embeddings, /v1/score and /v1/rerank."""

import base64
import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
from fastapi import FastAPI, Response
from pydantic_core import to_jsonable_python

from vlm_server.api.http.pooling_request import (
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
    is_ids,
    named,
)
from vlm_server.api.http.protocol import Json
from vlm_server.api.http.service import Service, encode_json
from vlm_server.api.http.transport import post
from vlm_server.llm import tasks
from vlm_server.llm.pooling import Named, Pooled, PoolingParams, Vector, in_order, pool, scoring
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.pooling import PoolingPrompts
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.types.errors import RequestError

EMBEDDING_PATHS = ("/v1/embeddings",)
SCORE_PATHS = ("/v1/score", "/score")
RERANK_PATHS = ("/v1/rerank", "/rerank", "/v2/rerank")
# Estimated memory for each value of an embedding: itself, and its text, which is copied once.
VALUE_BYTES = {"float": 52, "base64": 20}


class PoolingCall:
    """Runs one request's prompts through the model, and builds its response."""

    def __init__(self, service: Service, body: PoolingRequest, budget: RequestBudget) -> None:
        self._service, self._body, self._budget = service, body, budget
        self._arrived = time.monotonic()
        self._model, pipeline = service.accept(body), service.pipeline
        self.hidden_size = pipeline.deployment.architecture.decoder.hidden_size
        self.params: PoolingParams = body.params.resolved(pipeline.pooler_config, self.hidden_size)
        options = body.prompt_options(pipeline.deployment.limits.max_model_len)
        self.prompts = PoolingPrompts(pipeline.prompts, options, budget)
        self._usage: Json = {}

    async def run(self, prompts: list[TokenizedPrompt]) -> list[Pooled]:
        """Returns the prompts' results, in their order."""
        pipeline, metrics, results = self._service.pipeline, self._service.metrics, []
        lengths = [len(prompt.token_ids) for prompt in prompts]
        adapters = [pipeline.adapter_for(self._body.model)] * len(prompts)
        with metrics.watching_pooling(self._body.request_id, lengths, self._arrived) as watch:
            async with contextlib.aclosing(pool(pipeline, prompts, adapters, self._budget)) as each:
                async for result in each:
                    watch(result)
                    results.append(result)
        self._usage = {
            "prompt_tokens": sum(lengths),
            "total_tokens": sum(lengths),
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in results)},
        }
        return sorted(results, key=lambda result: result.number)

    async def scores(self, queries: list[Named], documents: list[Named]) -> list[float]:
        is_reranker = tasks.require(self._service.pipeline.pooling, "score").is_reranker
        if not is_reranker:
            self._budget.reserve_bytes(4 * self.hidden_size * (len(queries) + len(documents)))
        job = await scoring(self.prompts, queries, documents, self._body.instruction, is_reranker)
        return job.scores(await self.run(job.prompts), self.params)

    async def respond(self, prefix: str, **fields: Any) -> Response:
        head = {"id": f"{prefix}-{self._body.request_id}", "object": "list"}
        reply = head | {"created": int(time.time()), "model": self._model, **fields}
        data = await encode_json(reply | {"usage": self._usage}, default=np.ndarray.tolist)
        return Response(data, media_type="application/json")


def add_routes(app: FastAPI, service: Service) -> None:
    """Adds the routes of the tasks that the model can do."""

    async def embeddings(body: EmbeddingRequest, budget: RequestBudget) -> Response:
        call = PoolingCall(service, body, budget)
        build, inputs = _prompt_builder(body, call.prompts), body.inputs
        budget.reserve_bytes(len(inputs) * call.hidden_size * VALUE_BYTES[body.encoding_format])
        results = await call.run(await in_order(partial(build, *each) for each in inputs))
        vectors = (_encoded(call.params.embedding(each.values), body) for each in results)
        data = [{"index": n, "object": "embedding", "embedding": x} for n, x in enumerate(vectors)]
        return await call.respond("embd", data=data)

    async def score(body: ScoreRequest, budget: RequestBudget) -> Response:
        call = PoolingCall(service, body, budget)
        scores = await call.scores(
            named(body.queries, "queries"), named(body.documents, "documents")
        )
        data = [{"index": n, "object": "score", "score": x} for n, x in enumerate(scores)]
        return await call.respond("score", data=data)

    async def rerank(body: RerankRequest, budget: RequestBudget) -> Response:
        call, documents = PoolingCall(service, body, budget), named(body.documents, "documents")
        scores = await call.scores([(body.query, "query")], documents)
        best = sorted(range(len(scores)), key=lambda n: -scores[n])
        results = [
            {"index": n, "relevance_score": scores[n]}
            | ({"document": _echoed(documents[n][0])} if body.return_documents else {})
            for n in best[: body.top_n if body.top_n > 0 else None]
        ]
        return await call.respond("rerank", results=results)

    if not tasks.refusal(service.pipeline.pooling, "embed"):
        for path in EMBEDDING_PATHS:
            post(app, path, EmbeddingRequest)(embeddings)
    if not tasks.refusal(service.pipeline.pooling, "score"):
        for path in SCORE_PATHS:
            post(app, path, ScoreRequest)(score)
        for path in RERANK_PATHS:
            post(app, path, RerankRequest)(rerank)


def _prompt_builder(
    body: EmbeddingRequest, prompts: PoolingPrompts
) -> Callable[[Any, str], Awaitable[TokenizedPrompt]]:
    """Chooses how the request's inputs become prompts. One way must suit all of them."""

    async def instructed(given: Any, param: str) -> TokenizedPrompt:
        return await prompts.instructed(await prompts.content(given, param), body.instruction)

    if (body.input is None) == (body.messages is None):
        raise RequestError("give either input or messages")
    if body.messages is not None:
        if body.instruction is not None:
            raise RequestError("is for input; among messages, use a system message", "instruction")
        return prompts.conversation
    inputs = [given for given, _ in body.inputs]
    if body.instruction is not None or all(isinstance(given, dict) for given in inputs):
        return instructed
    if all(isinstance(given, str) for given in inputs):
        return prompts.raw
    if all(map(is_ids, inputs)):
        return prompts.ids
    cause = (
        "must be all strings, all token ids or all objects; "
        "with an instruction, strings and objects may be mixed"
    )
    raise RequestError(cause, "input")


def _encoded(vector: Vector, body: EmbeddingRequest) -> Vector | str:
    if body.encoding_format == "float":
        return vector  # it becomes a list only while it is written
    dtype = np.dtype(body.embed_dtype).newbyteorder(body.endianness)
    return base64.b64encode(vector.astype(dtype).tobytes()).decode()


def _echoed(document: str | Json) -> Json:
    if isinstance(document, str):
        return {"text": document, "multi_modal": None}
    if document.keys() == {"text"}:
        return document | {"multi_modal": None}
    # A number such as 1e999 is parsed as infinity, which JSON cannot hold.
    parts = to_jsonable_python(document.get("content", [document]), inf_nan_mode="null")
    return {"text": None, "multi_modal": parts}
