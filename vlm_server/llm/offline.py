"""The model in a Python program, in vLLM's call shapes."""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import Any, Self, TypeVar

from tqdm import tqdm

from vlm_server.engine.client import OutputQueue
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import transformers_tokenizer
from vlm_server.llm import outputs
from vlm_server.llm.outputs import RequestOutput
from vlm_server.llm.pipeline import Pipeline
from vlm_server.llm.prompts import PromptInput, draft_of, listed, text_of
from vlm_server.prompt.messages import Chat, Message, media_options
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import RequestError
from vlm_server.types.sampling import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Result = TypeVar("Result")


class _Model:
    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None:
        """Loads the model. Every flag of `vlm-server serve` is a keyword."""
        given = {
            name: value
            for name, value in ({"model": model} | settings).items()
            if value is not None
        }
        self._settings = Settings.read(given)
        self._pipeline = Pipeline(self._settings)
        self._close = weakref.finalize(self, self._pipeline.close)

    def shutdown(self) -> None:
        """Ends the model's processes now, and not when this object or the program ends."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._pipeline.sampling_defaults)

    def get_tokenizer(self) -> Any:
        """transformers' own, for scripts that render or count their prompts themselves."""
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        files = Checkpoint.find(self._settings.tokenizer or self._settings.model, weights=False)
        return transformers_tokenizer(files)


class AsyncLLM(_Model):
    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None:
        super().__init__(model, **settings)
        self._output_queues: dict[str, OutputQueue] = {}

    async def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """The output so far, after each token. Closing the generator cancels the request."""
        pipeline, request_id = self._pipeline, request_id or uuid.uuid4().hex
        if request_id in self._output_queues:
            raise RequestError("is in use", "request_id")
        # A copy: the caller may change its own, and copying checks any change so far.
        sampling = replace(sampling_params or self.get_default_sampling_params())
        output_queue = self._output_queues[request_id] = OutputQueue()
        try:
            draft = await draft_of(prompt, pipeline.prompts)
            result = outputs.blank(request_id, text_of(prompt), draft.token_ids, sampling)
            job = await pipeline.offline_job(draft, sampling)
            async with contextlib.aclosing(pipeline.generate(job, output_queue)) as pieces:
                async for piece in pieces:
                    outputs.extend(result, piece, sampling)
                    yield outputs.snapshot(result)
            if not result.finished:
                for output in result.outputs:
                    output.finish_reason = output.finish_reason or "abort"
                result.finished = True
                yield result
        finally:
            del self._output_queues[request_id]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its generator ends with the finish reason "abort". An unknown id is passed over."""
        for one in [request_id] if isinstance(request_id, str) else request_id:
            if output_queue := self._output_queues.get(one):
                output_queue.put(None)


class LLM(_Model):
    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Special tokens in these prompts are control tokens. Results keep the prompts' order."""
        many = listed(prompts)
        drafting = [partial(draft_of, prompt, self._pipeline.prompts) for prompt in many]
        return _wait(self._run(drafting, list(map(text_of, many)), sampling_params, use_tqdm))

    def chat(
        self,
        messages: list[Message] | list[list[Message]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One conversation in OpenAI's shape, or a list of them."""
        many: list[Any] = messages if messages and isinstance(messages[0], list) else [messages]
        if tools and not self._pipeline.prompts.template.shows_tools:
            raise RequestError("the model's chat template would drop them", "tools")
        chat = partial(
            Chat,
            must_fit=True,
            tools=tools,
            template_variables=chat_template_kwargs or {},
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
            media_options=media_options(mm_processor_kwargs),
        )
        drafting = [partial(self._pipeline.prompts.from_chat, chat(one)) for one in many]
        return _wait(self._run(drafting, [None] * len(many), sampling_params, use_tqdm))

    async def _run(
        self,
        drafting: Sequence[Callable[[], Awaitable[TokenizedPrompt]]],
        texts: Sequence[str | None],
        params: Params,
        show_progress: bool,
    ) -> list[RequestOutput]:
        pipeline, params = self._pipeline, params or self.get_default_sampling_params()
        given = [params] * len(texts) if isinstance(params, SamplingParams) else params
        samplings = [replace(one) for one in given]  # checks any change since they were made
        if len(samplings) != len(texts):
            raise RequestError(f"has {len(samplings)} for {len(texts)} prompts", "sampling_params")
        # Enough to keep the engine full, without every prompt's pixels in memory.
        slots = asyncio.Semaphore(2 * pipeline.deployment.limits.max_num_seqs)

        async def draft(number: int) -> TokenizedPrompt:
            async with slots:
                with _noting(number):
                    pipeline.prompts.check_fits(result := await drafting[number](), "prompt")
                return result

        async def answer(number: int) -> RequestOutput:
            sampling, token_ids = samplings[number], drafts[number].token_ids
            result = outputs.blank(str(number), texts[number], token_ids, sampling)
            async with slots:
                with _noting(number):
                    job = await pipeline.offline_job(drafts[number], sampling)
                    async for piece in pipeline.generate(job):
                        outputs.extend(result, piece, sampling)
            bar.update()
            return result

        # A prompt that is refused is refused before any work is done on the others.
        drafts = await asyncio.gather(*map(draft, range(len(texts))))
        with tqdm(
            total=len(texts), desc="Prompts", unit="prompt", disable=not show_progress
        ) as bar:
            return await asyncio.gather(*map(answer, range(len(texts))))


@contextlib.contextmanager
def _noting(number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.add_note(f"This is about prompt {number}.")
        raise


def _wait(work: Coroutine[Any, Any, Result]) -> Result:
    """On a thread of its own, since the caller's may run a loop already, as a notebook's does."""
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner()
        loop = thread.submit(runner.get_loop).result()
        task = loop.create_task(work)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # after Ctrl-C
            thread.submit(runner.close).result()
