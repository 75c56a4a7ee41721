"""Sends the same prompts to the running model singly, batched and streamed."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from starlette.types import ASGIApp, Message

from vlm_server.llm.pipeline import Pipeline
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.pixels import PixelReader
from vlm_server.tools.sse import DONE, event_data
from vlm_server.tools.verify.cases import Case
from vlm_server.tools.verify.trace import Array
from vlm_server.types.errors import EngineError, RequestError, StartError
from vlm_server.types.request import Prompt
from vlm_server.types.sampling import SamplingParams

ANSWER_TOKENS = 32
TOP_LOGPROBS = 20
GREEDY: dict[str, Any] = {"temperature": 0, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}


class ServedAnswer(NamedTuple):
    text: str
    tokens: list[list[bytes]]  # for each step: the sampled token, then the top tokens
    logprobs: Array  # in the same layout
    cached_tokens: int
    ids: Array | None = None  # in the same layout; a stream does not report token ids


Ask = Callable[[str, Case], Awaitable[ServedAnswer]]  # sends a case with a cache salt


async def prompt_of(pipeline: Pipeline, case: Case, must_fit: bool) -> Prompt:
    """Builds a case's prompt with all its pixels; the pipeline omits those of cached images."""
    model, budget = pipeline.deployment.architecture, RequestBudget.unlimited()
    try:
        tokenized = await pipeline.prompts.from_chat(case.chat(), budget)
        if must_fit:
            pipeline.prompts.check_fits(tokenized, "messages")
        reader = PixelReader(model.vision.patch_size if model.vision else 0)
        prompt = await tokenized.finish(model, reader, budget)
    except RequestError as error:
        raise StartError(f"the prompt with {case.name} is refused: {error}") from None
    # The prompt is pickled for the ranks, which a closure cannot be. `dict` gives no more patches.
    return replace(prompt, other_patches=dict)


async def single(pipeline: Pipeline, cases: list[Case]) -> list[ServedAnswer]:
    return await _sequentially(partial(_generate, pipeline), _salted(cases, "single"))


async def other_modes(
    pipeline: Pipeline, app: ASGIApp, cases: list[Case]
) -> dict[tuple[str, bool], list[ServedAnswer]]:
    """Returns answers keyed by (mode, is cached)."""
    modes: dict[str, Callable[[], Awaitable[list[ServedAnswer]]]] = {
        "single": partial(single, pipeline, cases),
        "batched": partial(_together, partial(_generate, pipeline), _salted(cases, "batched")),
        "streamed": partial(_sequentially, partial(_streamed, app), _salted(cases, "streamed")),
    }
    rounds = (False, True) if pipeline.deployment.limits.prefix_caching else (False,)
    # Skip ("single", False): the caller has already run it with `single`.
    wanted = [(mode, cached) for mode in modes for cached in rounds][1:]
    return {(mode, cached): await modes[mode]() for mode, cached in wanted}


def _salted(cases: list[Case], mode: str) -> dict[str, Case]:
    """Gives each case of each mode its own cache salt, so that its first request hits no cache."""
    return {f"{mode} {index}": case for index, case in enumerate(cases)}


async def _sequentially(ask: Ask, salted: dict[str, Case]) -> list[ServedAnswer]:
    return [await ask(salt, case) for salt, case in salted.items()]


async def _together(ask: Ask, salted: dict[str, Case]) -> list[ServedAnswer]:
    return await asyncio.gather(*(ask(salt, case) for salt, case in salted.items()))


async def _generate(pipeline: Pipeline, salt: str, case: Case) -> ServedAnswer:
    sampling = SamplingParams(**GREEDY, logprobs=TOP_LOGPROBS)
    job = await pipeline.chat_job(case.chat(salt), sampling, RequestBudget.unlimited())
    pieces = [piece async for piece in pipeline.generate(job)]
    return ServedAnswer(
        "".join(delta.text for piece in pieces for delta in piece.deltas),
        [[entry.token for entry in piece.logprobs] for piece in pieces],
        np.array([[entry.value for entry in piece.logprobs] for piece in pieces]),
        pieces[0].usage.cached_tokens,
        np.array([[entry.token_id for entry in piece.logprobs] for piece in pieces]),
    )


async def _streamed(app: ASGIApp, salt: str, case: Case) -> ServedAnswer:
    body = GREEDY | {
        "messages": case.messages(),
        "mm_processor_kwargs": case.options.model_dump(exclude_none=True),
        "cache_salt": salt,
        "repetition_penalty": 1,  # overrides the checkpoint's default
        "logprobs": True,
        "top_logprobs": TOP_LOGPROBS,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    sent = await _post(app, "/v1/chat/completions", json.dumps(body).encode())
    events = [json.loads(data) for data in event_data(sent) if data != DONE]
    if not events or "usage" not in events[-1]:
        raise EngineError(f"a stream failed: {sent[-300:].decode(errors='replace').strip()}")
    choices = [choice for event in events for choice in event["choices"]]
    scored = (
        row for choice in choices if choice["logprobs"] for row in choice["logprobs"]["content"]
    )
    rows = [[row, *row["top_logprobs"]] for row in scored]
    return ServedAnswer(
        "".join(c["delta"].get("reasoning") or c["delta"].get("content", "") for c in choices),
        [[bytes(entry["bytes"]) for entry in row] for row in rows],
        np.array([[entry["logprob"] for entry in row] for row in rows]),
        events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


async def _post(app: ASGIApp, path: str, body: bytes) -> bytes:
    """Calls the ASGI application directly, so that no port is opened."""
    inbox, sent = asyncio.Queue[Message](), bytearray()
    inbox.put_nowait({"type": "http.request", "body": body})

    async def send(message: Message) -> None:
        sent.extend(message.get("body", b""))

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await app(scope | {"headers": headers}, inbox.get, send)
    return bytes(sent)
