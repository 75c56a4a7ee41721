"""Runs a pooling model's prompts through the engine, and post-processes the results."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from vlm_server.engine.client import OutputQueue
from vlm_server.llm.pipeline import Pipeline
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.pooling import PoolingPrompts
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.settings.pooler import PoolerConfig
from vlm_server.types.errors import RequestError
from vlm_server.types.request import Request
from vlm_server.types.sampling import SamplingParams

INPUTS_READ_AT_ONCE = 8
ONE_STEP = SamplingParams(temperature=0, max_tokens=1)

Vector = NDArray[np.float32]
Result = TypeVar("Result")
Named = tuple[Any, str]  # an input as it was given, and its field name for errors


@dataclass(kw_only=True)
class PoolingParams:
    """Post-processing of a pooling model's result. None leaves the choice to `pooler_config`."""

    dimensions: int | None = None  # an embedding keeps only its first values
    use_activation: bool | None = None  # scale an embedding to length 1, or take a score's sigmoid
    normalize: bool | None = None  # vLLM's older name of use_activation

    def resolved(self, defaults: PoolerConfig, width: int) -> "PoolingParams":
        """Applies the defaults, and checks `dimensions` against the model's `width`."""
        dimensions = defaults.dimensions if self.dimensions is None else self.dimensions
        if dimensions is not None and dimensions not in range(1, width + 1):
            raise RequestError(f"must be from 1 to {width}", "dimensions")
        choices = self.use_activation, self.normalize, defaults.use_activation, defaults.normalize
        activates = next((choice for choice in choices if choice is not None), True)
        return PoolingParams(dimensions=int(dimensions or width), use_activation=activates)

    def embedding(self, pooled: Vector) -> Vector:
        return (
            _unit_vector(pooled[: self.dimensions])
            if self.use_activation
            else pooled[: self.dimensions]
        )

    def score(self, pooled: Vector) -> float:
        logit = float(pooled[0])
        return float(np.exp(-np.logaddexp(0, -logit))) if self.use_activation else logit


class Pooled(NamedTuple):
    number: int  # the prompt's index in its request
    values: Vector  # the last token's final hidden state, or a reranker's one logit
    cached_tokens: int
    admitted_at: float


class Scoring(NamedTuple):
    """The prompts of a scoring request: one for each pair for a reranker, else for each input."""

    prompts: list[TokenizedPrompt]
    pairs: list[tuple[int, ...]]  # the numbers of each pair's prompts

    def scores(self, results: Sequence[Pooled], params: PoolingParams) -> list[float]:
        def score(first: Vector, second: Vector | None = None) -> float:
            if second is None:
                return params.score(first)
            return float(
                _unit_vector(params.embedding(first)) @ _unit_vector(params.embedding(second))
            )

        return [score(*(results[number].values for number in pair)) for pair in self.pairs]


async def scoring(
    prompts: PoolingPrompts,
    queries: list[Named],
    documents: list[Named],
    instruction: str | None,
    is_reranker: bool,
) -> Scoring:
    """Pairs one query with every document, or else each query with the document at its index."""
    if not (queries and documents) or len(queries) not in (1, len(documents)):
        counts = f"{len(queries)} and {len(documents)}"
        raise RequestError(f"give one query and some documents, or as many of each, not {counts}")
    inputs, count = queries + documents, len(queries)
    pairs = [(number % count, count + number) for number in range(len(documents))]
    if not is_reranker and instruction is None and all(isinstance(x, str) for x, _ in inputs):
        return Scoring(await in_order(partial(prompts.raw, *each) for each in inputs), [*pairs])
    contents = await in_order(partial(prompts.content, *each) for each in inputs)
    if is_reranker:
        built = await in_order(partial(prompts.pair, contents[q], contents[d]) for q, d in pairs)
        return Scoring(built, [(number,) for number in range(len(built))])
    builders = (
        partial(prompts.instructed, content, instruction if number < count else None)
        for number, content in enumerate(contents)
    )
    return Scoring(await in_order(builders), [*pairs])


async def in_order(jobs: Iterable[Callable[[], Awaitable[Result]]]) -> list[Result]:
    """Runs a few jobs at a time, so that downloads overlap. The first failure cancels the rest."""
    numbered, results = enumerate(jobs), dict[int, Result]()

    async def work() -> None:
        for number, job in numbered:
            results[number] = await job()

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(INPUTS_READ_AT_ONCE):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[number] for number in range(len(results))]


async def pool(
    pipeline: Pipeline,
    prompts: Sequence[TokenizedPrompt],
    adapters: Sequence[int],
    budget: RequestBudget,
) -> AsyncGenerator[Pooled]:
    """Yields each prompt's result as it comes. Closing the generator cancels the others.

    At most max_num_seqs prompts are in the engine at once, and only those hold their pixels.
    """
    unstarted, output_queue = deque(range(len(prompts))), OutputQueue()
    running: dict[int, tuple[int, RequestBudget]] = {}

    async def start(number: int) -> bool:
        """Returns False if the prompt's pixels must wait for the memory of those before it."""
        prompt_budget = cleanup.enter_context(contextlib.closing(budget.sub_budget()))
        tokenized = replace(prompts[number], adapter=adapters[number])
        try:
            prompt = await pipeline.prompts.finish(tokenized, "input", prompt_budget)
        except RequestError as error:
            if running and error.code == "overloaded":
                return False
            raise
        request = Request(pipeline.new_request_id(), prompt, ONE_STEP, 1, frozenset())
        running[request.id] = number, prompt_budget
        pipeline.engine.submit(request, output_queue)
        return True

    with contextlib.ExitStack() as cleanup, pipeline.engine.serving(output_queue):
        while unstarted or running:
            is_below_limit = len(running) < pipeline.deployment.limits.max_num_seqs
            if unstarted and is_below_limit and output_queue.is_empty and await start(unstarted[0]):
                unstarted.popleft()
                continue
            if not (output := await output_queue.get()):
                return
            if (values := output.sampled.pooled) is None:
                raise RequestError("the model's hidden states are NaN", code="nan_logits")
            number, prompt_budget = running.pop(output.request_id)
            prompt_budget.close()
            output_queue.other_patches.pop(output.request_id, None)
            yield Pooled(number, values, output.cached_tokens, output.admitted_at)


def _unit_vector(vector: Vector) -> Vector:
    return vector / np.float32(np.linalg.norm(vector) or 1)
