"""Connects prompt building, the engine and output processing.

A caller first builds a GenerationJob, which validates the request, and then streams its tokens from
`Pipeline.generate`.
"""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from vlm_server.chat_formats.base import load_chat_format
from vlm_server.engine.child import ChildProcess
from vlm_server.engine.client import EngineClient, OutputQueue
from vlm_server.engine.masks import GrammarCompiler, tokenizer_definition
from vlm_server.families import generation
from vlm_server.families.opening import open_tokenizer_files
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.llm import tasks
from vlm_server.llm.sampling_defaults import SamplingDefaults
from vlm_server.output.processor import OutputProcessor, TokenOutput
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.planning.deployment import Deployment
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.builder import PromptBuilder
from vlm_server.prompt.messages import Chat
from vlm_server.prompt.output_rules import OutputRules, OutputRulesBuilder, ToolUse
from vlm_server.prompt.pooling import check_reranker_template
from vlm_server.prompt.token_limits import token_limits
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.settings.settings import Settings
from vlm_server.settings.system import require_linux
from vlm_server.types.errors import RequestError
from vlm_server.types.request import Prompt, Request, TokenLimits
from vlm_server.types.sampling import SamplingParams

# With a lower max_tokens, reading a PDF's text layer for drafts costs more time than it saves.
MIN_TOKENS_FOR_DRAFTS = 8


class GenerationJob(NamedTuple):
    """A validated request, ready for the engine. Choice `i` of prompt `p` has index `p * n + i`."""

    prompts: list[Prompt]
    sampling: SamplingParams
    rules: OutputRules
    token_limits: TokenLimits | None = None


class Truncation(NamedTuple):
    """How to shorten a prompt."""

    length: int  # -1 leaves room for max_tokens of output, up to half of the context
    side: Literal["left", "right"] = "left"  # the end that is cut off


class Pipeline:
    def __init__(self, settings: Settings, early_rank: ChildProcess | None = None) -> None:
        """Starts the engine, and returns when the model has loaded."""
        require_linux()
        self.deployment = deployment = Deployment.resolve(settings)
        checkpoint = deployment.checkpoint
        self.tokenizer_files = files = open_tokenizer_files(settings, checkpoint)
        self.defaults = defaults = SamplingDefaults(settings, checkpoint)
        self.adapters = settings.lora_modules
        self.pooling, self.pooler_config = deployment.architecture.pooling, settings.pooler_config
        if self.pooling and self.pooling.is_reranker:
            check_reranker_template(checkpoint, files)
        self.new_request_id = itertools.count().__next__
        self.engine = EngineClient(deployment, early_rank)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.engine.close)
            tokenizer = load_tokenizer(files)
            self.vocabulary = Vocabulary(tokenizer)
            end_of_turn = self.vocabulary.added_id(files.named_tokens().get("eos_token", ""))
            stop_tokens = load_chat_format(deployment.architecture.chat_format).stop_tokens
            self._end_ids = generation.end_token_ids(
                checkpoint, defaults.config, end_of_turn
            ).union(self.vocabulary.added_ids(stop_tokens).values())
            vocab_size = deployment.architecture.decoder.vocab_size
            definition = tokenizer_definition(tokenizer, vocab_size)
            guarded = GuardedTokenizer(tokenizer)
            self._token_limits = partial(token_limits, tokenizer=guarded, vocab=vocab_size)
            self.prompts = PromptBuilder(deployment, settings, guarded, files)
            cleanup.callback(self.prompts.close)
            self._rules = OutputRulesBuilder(
                self.prompts.chat_format,
                self.prompts.template.source,
                self.vocabulary,
                partial(guarded.encode, param=""),
                partial(GrammarCompiler, definition, vocab_size, self._end_ids),
            )
            cleanup.callback(self._rules.close)
            self.engine.wait_until_ready(definition, self._end_ids, settings.engine_timeout)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def adapter_for(self, model: str | None) -> int:
        """Returns the number of the LoRA adapter with that name, or else 0 for the base model."""
        return next((n for n, each in enumerate(self.adapters, 1) if each.name == model), 0)

    async def chat_job(
        self,
        chat: Chat,
        sampling: SamplingParams,
        budget: RequestBudget,
        tools: ToolUse | None = None,
        format_param: str = "structured_outputs",
        truncation: Truncation | None = None,
        adapter: int = 0,
        prediction: str = "",
    ) -> GenerationJob:
        chat, sampling = replace(chat, must_fit=truncation is None), self.defaults.served(sampling)
        tokenized = self.truncated(await self.prompts.from_chat(chat, budget), truncation, sampling)
        tokenized = replace(tokenized, adapter=adapter, prediction=prediction)
        self.prompts.check_fits(tokenized, chat.param)
        rules = await self._rules.for_chat(
            tokenized.token_ids, sampling, tools, format_param, budget
        )
        return await self._job([tokenized], sampling, rules, chat.param, budget)

    async def text_job(
        self,
        tokenized_prompts: list[TokenizedPrompt],
        sampling: SamplingParams,
        budget: RequestBudget,
        format_param: str = "structured_outputs",
    ) -> GenerationJob:
        sampling = self.defaults.served(sampling)
        rules = await self._rules.for_text(sampling, format_param, budget)
        return await self._job(tokenized_prompts, sampling, rules, "prompt", budget)

    async def offline_job(
        self, tokenized: TokenizedPrompt, sampling: SamplingParams, budget: RequestBudget
    ) -> GenerationJob:
        """Builds a job for LLM or AsyncLLM.

        A grammar applies from the first token. With `thinking_token_budget`, it applies after the
        model's reasoning instead.
        """
        param = "structured_outputs"
        if sampling.thinking_token_budget is None:
            rules = await self._rules.for_text(sampling, param, budget)
        else:
            rules = await self._rules.for_chat(tokenized.token_ids, sampling, None, param, budget)
        return await self._job([tokenized], sampling, rules, "prompt", budget)

    def truncated(
        self, tokenized: TokenizedPrompt, truncation: Truncation | None, sampling: SamplingParams
    ) -> TokenizedPrompt:
        if truncation is None:
            return tokenized
        length, side = truncation
        if length == -1:
            context = self.deployment.limits.max_model_len
            length = context - min(sampling.max_tokens or 1, context // 2)
        if len(tokenized.token_ids) <= length:
            return tokenized
        if tokenized.media_items:
            raise RequestError("cannot shorten a prompt that holds media", "truncate_prompt_tokens")
        if side == "right":
            return replace(
                tokenized, token_ids=tokenized.token_ids[:length], specials_after_query=()
            )
        return replace(tokenized, token_ids=tokenized.token_ids[-length:])

    async def generate(
        self, job: GenerationJob, output_queue: OutputQueue | None = None
    ) -> AsyncGenerator[TokenOutput]:
        """Yields each generated token. Closing the generator, or a queued None, cancels the job.

        At most max_num_seqs of the job's choices are in the engine at once, so that a large job
        does not starve other requests.
        """
        choices, output_queue = job.sampling.n, output_queue or OutputQueue()
        unstarted = deque(range(0, len(job.prompts) * choices, choices))
        processors: dict[int, OutputProcessor] = {}
        with self.engine.serving(output_queue):
            while unstarted or processors:
                while unstarted and len(processors) < self.deployment.limits.max_num_seqs:
                    processors.update([self._start(job, unstarted.popleft(), output_queue)])
                if not (engine_output := await output_queue.get()):
                    return
                output = processors[engine_output.request_id].add(engine_output)
                if output.is_first and output.choice % choices == 0:
                    # A prompt's other choices start after its first token, so that they hit the
                    # prefix cache and the encoder cache.
                    unstarted.extendleft(range(output.choice + choices - 1, output.choice, -1))
                if output.finish_reason:
                    del processors[engine_output.request_id]
                # A stop string or a complete tool call ended the output, which the engine does not
                # know.
                if output.finish_reason and not engine_output.finish_reason:
                    self.engine.cancel(engine_output.request_id)
                    output_queue.drop(engine_output.request_id)
                yield output

    async def _job(
        self,
        tokenized_prompts: list[TokenizedPrompt],
        sampling: SamplingParams,
        rules: OutputRules,
        param: str,
        budget: RequestBudget,
    ) -> GenerationJob:
        tasks.require_generation(self.pooling)
        self.engine.check_alive()  # checked before streaming, while a 503 can still be sent
        self.prompts.check_ids(list(sampling.logit_bias or ()), "logit_bias")
        if rules.decides_the_end and sampling.min_tokens:
            raise RequestError(
                "cannot be combined with a grammar, which decides the end", "min_tokens"
            )
        limits = None
        if sampling.allowed_token_ids or sampling.bad_words:
            limits = await asyncio.to_thread(self._token_limits, sampling)
            # The params travel to every rank in every step, so the long lists stay behind.
            sampling = replace(sampling, allowed_token_ids=None, bad_words=None)
        prompts = [await self.prompts.finish(each, param, budget) for each in tokenized_prompts]
        prompts = list(map(self._with_turn_ends, prompts, tokenized_prompts))
        is_short = sampling.max_tokens is not None and sampling.max_tokens < MIN_TOKENS_FOR_DRAFTS
        if self.deployment.limits.max_draft_tokens and not is_short:
            for index, tokenized in enumerate(tokenized_prompts):
                if text := await self.prompts.draft_texts.read(tokenized, budget):
                    prompts[index] = replace(prompts[index], draft_text=text)
        return GenerationJob(prompts, sampling, rules, limits)

    def _with_turn_ends(self, prompt: Prompt, tokenized: TokenizedPrompt) -> Prompt:
        """Finds where turns end: templates end them with a token that also ends answers."""
        ends = np.flatnonzero(np.isin(prompt.token_ids, list(self._end_ids))) + 1
        if not len(ends):
            return prompt
        num_later = sum(each in self._end_ids for each in tokenized.specials_after_query)
        query_end = int(ends[-num_later]) if 0 < num_later <= len(ends) else 0
        return replace(prompt, last_turn_end=int(ends[-1]), last_query_end=query_end)

    def _start(
        self, job: GenerationJob, choice: int, output_queue: OutputQueue
    ) -> tuple[int, OutputProcessor]:
        sampling, rules = job.sampling, job.rules
        prompt, nth = job.prompts[choice // sampling.n], choice % sampling.n
        if nth:
            seed = None if sampling.seed is None else (sampling.seed + nth) % 2**64
            sampling = replace(sampling, seed=seed, prompt_logprobs=None)
            prompt = prompt.without_patches()  # the first choice has filled the encoder cache
        remaining = self.deployment.limits.max_model_len - len(prompt.token_ids)
        end_ids = (
            frozenset() if sampling.ignore_eos and not rules.decides_the_end else self._end_ids
        )
        request = Request(
            self.new_request_id(),
            prompt,
            sampling,
            max_tokens=min(sampling.max_tokens or remaining, remaining),
            stop_token_ids=end_ids.union(sampling.stop_token_ids),
            banned_token_ids=rules.banned_token_ids,
            reasoning=rules.reasoning,
            grammar=rules.grammar,
            trigger=rules.trigger,
            token_limits=job.token_limits,
        )
        self.engine.submit(request, output_queue)
        return request.id, OutputProcessor(
            request, self.vocabulary, rules.parser_options, choice, rules.spelling
        )
