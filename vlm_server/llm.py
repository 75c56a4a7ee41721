"""Prompt, engine, output: all that the ways in generate with."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from tokenizers import Tokenizer

from vlm_server.engine.client import EngineClient
from vlm_server.families import generation
from vlm_server.families.deployment import Deployment
from vlm_server.output.answer import Answer, Piece
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.prompt.builder import PromptBuilder
from vlm_server.prompt.template import Message
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.types.errors import StartError
from vlm_server.types.request import Prompt, Request
from vlm_server.types.sampling import SamplingParams

PROMPT_WORKERS = 4  # each may hold a decoded image


class AsyncLLM:
    def __init__(self, deployment: Deployment, engine: EngineClient) -> None:
        checkpoint = deployment.checkpoint
        self.max_model_len = deployment.limits.context
        self.sampling_defaults = generation.sampling_defaults(checkpoint)
        self._end_token_ids = generation.end_token_ids(checkpoint)
        self._engine = engine
        definition = checkpoint.text("tokenizer.json")
        try:
            tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise StartError(f"the model's tokenizer.json does not load: {error}") from error
        self._vocabulary = Vocabulary(tokenizer)
        self._prompts = PromptBuilder(deployment, GuardedTokenizer(tokenizer))
        self._workers = ThreadPoolExecutor(PROMPT_WORKERS, "prompt")
        self._request_ids = itertools.count()

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, deployment: Deployment) -> AsyncIterator[Self]:
        with contextlib.closing(EngineClient(deployment)) as engine:
            llm = cls(deployment, engine)
            await engine.ready()
            try:
                yield llm
            finally:
                llm._workers.shutdown(wait=False, cancel_futures=True)

    @property
    def healthy(self) -> bool:
        return self._engine.alive

    async def build_prompt(self, messages: list[Message], cache_salt: str | None = None) -> Prompt:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._workers, self._prompts.build, messages, cache_salt)

    async def generate(self, prompt: Prompt, sampling: SamplingParams) -> AsyncGenerator[Piece]:
        """One piece for each token. Closing the generator early cancels the request."""
        room = self.max_model_len - len(prompt.token_ids)
        ends = frozenset() if sampling.ignore_eos else self._end_token_ids
        request = Request(
            next(self._request_ids),
            prompt,
            sampling,
            max_tokens=min(sampling.max_tokens or room, room),
            stop_token_ids=ends.union(sampling.stop_token_ids),
        )
        answer = Answer(request, self._vocabulary)
        async with contextlib.aclosing(self._engine.generate(request)) as tokens:
            async for progress in tokens:
                yield (piece := answer.add(progress))
                if piece.finish_reason:
                    return
