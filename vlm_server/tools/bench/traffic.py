"""Warms a server up, and puts a load on it."""

import asyncio
import gc
import json
import logging
import time
from typing import NamedTuple, Never

import numpy as np
from tqdm import tqdm

from vlm_server.tools.bench.client import Client, RequestResult
from vlm_server.tools.bench.content import Conversation, PromptGenerator
from vlm_server.tools.bench.workloads import Load, Workload
from vlm_server.types.errors import StartError

PROBE_WORDS = 60
PROBE_TOKENS = 4

log = logging.getLogger(__name__)


class Trial(NamedTuple):
    load: Load
    seconds: float
    replies: list[RequestResult]


async def warm_up(client: Client, generator: PromptGenerator, workload: Workload) -> None:
    """Warms the server up, and finds which request fields it accepts and its tokens per word."""

    async def probe(words: int, image_size: tuple[int, int] | None = None) -> int:
        question = generator.question(words, image_size)
        reply = await client.ask(client.body_prefix(PROBE_TOKENS), [question], RequestResult())
        if reply.status in (400, 422) and client.sends_extensions and not words:
            client.sends_extensions = False
            return await probe(words)
        # `reply.failure` is not the test here, because an answer this short may be empty.
        if not (reply.finished and reply.prompt_tokens):
            raise StartError(f"a warm-up request failed: {reply.failure}")
        return reply.prompt_tokens

    generator.fixed_tokens = await probe(0)
    if not client.sends_extensions:
        log.warning("The server takes only OpenAI's fields, so answers may end early")
    generator.tokens_per_word = max(
        1, (await probe(PROBE_WORDS) - generator.fixed_tokens) / PROBE_WORDS
    )
    if workload.image_size:
        await probe(1, workload.image_size)


async def run_load(
    client: Client, generator: PromptGenerator, workload: Workload, load: Load
) -> Trial:
    """Sends the workload at one concurrency or request rate, and collects the results."""
    conversations = [generator.conversation(workload, index) for index in range(load.num_prompts)]
    body_prefix = client.body_prefix(workload.output_len)
    mean_gap = 1 / load.request_rate if load.request_rate else 0
    starts = np.cumsum([0, *generator.rng.exponential(mean_gap, load.num_prompts - 1)])
    slots = asyncio.Semaphore(load.max_concurrency or load.num_prompts)
    replies: list[RequestResult] = []
    bar: tqdm[Never] = tqdm(desc=load.label, total=load.num_prompts * workload.turns, unit="req")

    async def converse(conversation: Conversation) -> None:
        messages: list[bytes] = []
        failed = False
        async with slots:
            for turn, question in enumerate(conversation.questions):
                reply = RequestResult(turn, conversation.has_image)
                if failed:
                    reply.failure = "not sent, because an earlier turn failed"
                else:
                    await client.ask(body_prefix, [*messages, question], reply)
                    answer = json.dumps({"role": "assistant", "content": reply.text})
                    messages += question, answer.encode()
                failed = bool(reply.failure)
                replies.append(reply)
                bar.update()

    # Exempt existing objects from garbage collection. Scanning them would look like a server pause.
    gc.freeze()
    with bar:
        began = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for start, conversation in zip(starts, conversations, strict=True):
                await asyncio.sleep(began + start - time.perf_counter())
                group.create_task(converse(conversation))
        return Trial(load, time.perf_counter() - began, replies)
