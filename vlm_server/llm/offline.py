"""LLM and AsyncLLM: offline inference in a Python program, with vLLM's interface."""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sequence,
)
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import Any, Self

from tqdm import tqdm

from vlm_server.engine.client import OutputQueue
from vlm_server.families.tokenizer import transformers_tokenizer
from vlm_server.llm import outputs, tasks
from vlm_server.llm.adapters import Adapters, LoraChoice, adapter_number, adapter_numbers
from vlm_server.llm.blocking import run_blocking
from vlm_server.llm.offline_pooling import PoolingMethods
from vlm_server.llm.outputs import RequestOutput
from vlm_server.llm.pipeline import GenerationJob, Pipeline
from vlm_server.llm.prompts import PromptInput, listed, text_of, tokenize_prompt
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.messages import Chat, Message, media_options
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import RequestError
from vlm_server.types.sampling import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None


class _Model:
    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None:
        """Loads the model. Every flag of `vlm-server serve` is a keyword."""
        given = {
            name: value
            for name, value in ({"model": model} | settings).items()
            if value is not None
        }
        if given.get("tensor_parallel_size") == 0:  # torch.cuda.device_count(), without a GPU
            del given["tensor_parallel_size"]
        self._pipeline = Pipeline(Settings.read(given))
        self._close = weakref.finalize(self, self._pipeline.close)

    def shutdown(self) -> None:
        """Stops the model's processes now. Otherwise they stop when this object is collected."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._pipeline.defaults.values)

    def get_tokenizer(self) -> Any:
        """Returns transformers' tokenizer, for scripts that render or count their own prompts."""
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        return transformers_tokenizer(self._pipeline.tokenizer_files)


class AsyncLLM(_Model):
    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None:
        super().__init__(model, **settings)
        self._aborts: dict[str, Callable[[], None]] = {}  # cancels each open request, by its id

    async def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoraChoice = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Yields the output so far after each token. Closing the generator cancels the request."""
        pipeline, request_id = self._pipeline, request_id or uuid.uuid4().hex
        if request_id in self._aborts:
            raise RequestError("is in use", "request_id")
        # Copying validates the values again, and keeps the caller's later changes out.
        sampling = replace(sampling_params or self.get_default_sampling_params())
        sampling = pipeline.defaults.seeded(sampling)
        result = outputs.blank(request_id, text_of(prompt), [], sampling)
        budget, output_queue = RequestBudget.unlimited(), OutputQueue()
        self._aborts[request_id] = budget.close
        try:
            if job := await self._prepare(prompt, sampling, lora_request, budget, result):
                self._aborts[request_id] = partial(output_queue.put, None)
                async with contextlib.aclosing(pipeline.generate(job, output_queue)) as tokens:
                    async for token in tokens:
                        outputs.extend(result, token, sampling)
                        yield outputs.snapshot(result)
            if not result.finished:
                for output in result.outputs:
                    output.finish_reason = output.finish_reason or "abort"
                result.finished = True
                yield result
        finally:
            budget.close()
            del self._aborts[request_id]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests with the finish reason "abort". Unknown ids are ignored."""
        for one in [request_id] if isinstance(request_id, str) else request_id:
            if abort := self._aborts.get(one):
                abort()

    async def _prepare(
        self,
        prompt: PromptInput,
        sampling: SamplingParams,
        lora_request: LoraChoice,
        budget: RequestBudget,
        result: RequestOutput,
    ) -> GenerationJob | None:
        """Builds the job and sets `result.prompt_token_ids`. Returns None after an abort."""
        adapter = adapter_number(lora_request, self._pipeline.adapters)
        try:
            tokenized = await tokenize_prompt(prompt, self._pipeline.prompts, budget)
            result.prompt_token_ids = tokenized.token_ids
            job = await self._pipeline.offline_job(
                replace(tokenized, adapter=adapter), sampling, budget
            )
        except RequestError:
            if budget.is_cancelled:
                return None
            raise
        return None if budget.is_cancelled else job


class LLM(_Model, PoolingMethods):
    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Completes raw prompts, in order. Special tokens in them are read as control tokens."""
        many = listed(prompts)
        builders = [partial(tokenize_prompt, prompt, self._pipeline.prompts) for prompt in many]
        return run_blocking(
            self._run(builders, list(map(text_of, many)), sampling_params, lora_request, use_tqdm)
        )

    def chat(
        self,
        messages: list[Message] | list[list[Message]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation in OpenAI's format, or a list of them."""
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
        builders = [partial(self._pipeline.prompts.from_chat, chat(one)) for one in many]
        return run_blocking(
            self._run(builders, [None] * len(many), sampling_params, lora_request, use_tqdm)
        )

    async def _run(
        self,
        builders: Sequence[Callable[[RequestBudget], Awaitable[TokenizedPrompt]]],
        texts: Sequence[str | None],
        params: Params,
        lora_request: Adapters,
        show_progress: bool,
    ) -> list[RequestOutput]:
        pipeline, params = self._pipeline, params or self.get_default_sampling_params()
        tasks.require_generation(pipeline.pooling)
        given = [params] * len(texts) if isinstance(params, SamplingParams) else params
        # Copying validates them again. Seeds are drawn here, where the order is the caller's.
        samplings = [pipeline.defaults.seeded(replace(one)) for one in given]
        if len(samplings) != len(texts):
            cause = f"has {len(samplings)} items for {len(texts)} prompts"
            raise RequestError(cause, "sampling_params")
        adapters = adapter_numbers(lora_request, len(texts), pipeline.adapters)
        # Twice the batch size keeps the engine busy without holding every prompt's pixels in
        # memory.
        slots = asyncio.Semaphore(2 * pipeline.deployment.limits.max_num_seqs)
        budget = RequestBudget.unlimited()

        async def tokenize(number: int) -> TokenizedPrompt:
            async with slots:
                with _note_prompt_index(number):
                    result = await builders[number](budget)
                    pipeline.prompts.check_fits(result, "prompt")
                return replace(result, adapter=adapters[number])

        async def complete(number: int) -> RequestOutput:
            sampling, token_ids = samplings[number], tokenized_prompts[number].token_ids
            result = outputs.blank(str(number), texts[number], token_ids, sampling)
            async with slots:
                with _note_prompt_index(number):
                    job = await pipeline.offline_job(tokenized_prompts[number], sampling, budget)
                    async for token in pipeline.generate(job):
                        outputs.extend(result, token, sampling)
            bar.update()
            return result

        # Closing the budget stops the other prompts' media decoding after an error or Ctrl-C.
        with contextlib.closing(budget):
            # All prompts are tokenized first, so that a bad one fails before any generation starts.
            tokenized_prompts = await asyncio.gather(*map(tokenize, range(len(texts))))
            with tqdm(
                total=len(texts), desc="Prompts", unit="prompt", disable=not show_progress
            ) as bar:
                return await asyncio.gather(*map(complete, range(len(texts))))


@contextlib.contextmanager
def _note_prompt_index(number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.add_note(f"This is about prompt {number}.")
        raise
