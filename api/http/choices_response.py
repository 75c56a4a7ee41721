"""The base class of the chat and completions responses, which both hold a list of choices."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator

from vlm_server.api.http.protocol import GenerationRequest, Json
from vlm_server.output.processor import Logprob, TokenOutput, total_usage

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
MAX_INLINE_LOGPROBS = 1000  # a response with more is built on a thread, off the event loop


class ChoicesResponse(ABC):
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, body: GenerationRequest) -> None:
        self.id = body.request_id
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._choices, self._options = body.n, body.stream_options
        self._latest: dict[int, TokenOutput] = {}

    @abstractmethod
    def _whole_choice(self, outputs: list[TokenOutput]) -> Json: ...

    @abstractmethod
    def _streamed_choices(self, output: TokenOutput) -> list[Json]:
        """Returns the `choices` entry of each stream chunk that this token produces."""

    async def whole(self, outputs: AsyncIterator[TokenOutput]) -> Json:
        by_choice: dict[int, list[TokenOutput]] = {}
        logprobs = 0
        async for output in outputs:
            logprobs += output.logprob_count
            by_choice.setdefault(output.choice, []).append(output)
            self._latest[output.choice] = output
        shaping = (self._whole_choice(by_choice[index]) for index in sorted(by_choice))
        choices = (
            list(shaping)
            if logprobs <= MAX_INLINE_LOGPROBS
            else await asyncio.to_thread(list, shaping)
        )
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    async def events(self, outputs: AsyncIterator[TokenOutput]) -> AsyncGenerator[Json | None]:
        head = self._head | {"object": self.chunk_kind}
        async for output in outputs:
            self._latest[output.choice] = output
            usage = {"usage": self._usage()} if self._options.continuous_usage_stats else {}
            for choice in self._streamed_choices(output):
                yield head | {"choices": [choice]} | usage
            yield None
        if self._options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        usage = total_usage(self._latest, self._choices)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "image_tokens": usage.image_tokens,
                "text_tokens": usage.prompt_tokens - usage.image_tokens,
            },
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def logprob_for_json(logprob: Logprob) -> tuple[str, float]:
    return logprob.token.decode(errors="replace"), max(LOWEST_LOGPROB, logprob.value)
