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
    # The values of the `object` field.
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, body: GenerationRequest) -> None:
        self.id = body.request_id
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._n, self._options = body.n, body.stream_options
        self._latest: dict[int, TokenOutput] = {}
        self._returns_ids = body.return_token_ids
        self._names_tokens_by_id = body.return_tokens_as_token_ids
        self.prompt_ids: list[list[int]] = []  # the route sets them once the prompts are tokenized

    @abstractmethod
    def _whole_choice(self, outputs: list[TokenOutput]) -> Json: ...

    @abstractmethod
    def _streamed_choices(self, output: TokenOutput) -> list[Json]:
        """Returns the `choices` entry of each stream chunk that this token produces."""

    async def whole(self, outputs: AsyncIterator[TokenOutput]) -> Json:
        by_choice: dict[int, list[TokenOutput]] = {}
        num_logprobs = 0
        async for output in outputs:
            num_logprobs += output.logprob_count
            by_choice.setdefault(output.choice, []).append(output)
            self._latest[output.choice] = output
        formatted = (self._whole_choice(by_choice[index]) for index in sorted(by_choice))
        choices = (
            list(formatted)
            if num_logprobs <= MAX_INLINE_LOGPROBS
            else await asyncio.to_thread(list, formatted)
        )
        whole = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return self._head | whole | self._prompt_fields()

    async def events(self, outputs: AsyncIterator[TokenOutput]) -> AsyncGenerator[Json | None]:
        head, prompt_fields = self._head | {"object": self.chunk_object}, self._prompt_fields()
        async for output in outputs:
            self._latest[output.choice] = output
            usage = {"usage": self._usage()} if self._options.continuous_usage_stats else {}
            for choice in self._streamed_choices(output):
                yield head | {"choices": [choice]} | usage | prompt_fields
                prompt_fields = {}  # only the first chunk has them
            yield None
        if self._options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def failure_event(self, status: int, body: Json) -> Json:
        return body

    def _prompt_fields(self) -> Json:
        """Returns the fields that stand beside `choices`, in a whole response or a first chunk."""
        return {}

    def _token_ids(self, outputs: list[TokenOutput]) -> Json:
        return {"token_ids": [output.token_id for output in outputs]} if self._returns_ids else {}

    def _logprob_for_json(self, logprob: Logprob) -> tuple[str, float]:
        value = max(LOWEST_LOGPROB, logprob.value)
        if self._names_tokens_by_id:
            return f"token_id:{logprob.token_id}", value
        return logprob.token.decode(errors="replace"), value

    def _usage(self) -> Json:
        usage = total_usage(self._latest, self._n)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "image_tokens": usage.image_tokens,
                "text_tokens": usage.prompt_tokens - usage.image_tokens,
            },
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning_tokens,
                "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": usage.rejected_prediction_tokens,
            },
        }
