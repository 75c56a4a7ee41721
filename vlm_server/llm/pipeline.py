"""Prompt, engine, output. Every way in first has a job accepted, and then streams it."""

import contextlib
import itertools
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from vlm_server.engine.client import EngineClient, Inbox
from vlm_server.engine.masks import Grammars, tokenizer_definition
from vlm_server.families import generation
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.output.answer import Answer, Piece
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.planning.deployment import Deployment
from vlm_server.planning.room import fitted_to_memory
from vlm_server.prompt.builder import PromptBuilder
from vlm_server.prompt.claim import Claim
from vlm_server.prompt.draft import Draft
from vlm_server.prompt.messages import Chat
from vlm_server.prompt.rules import RuleBook, Rules, ToolUse
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import RequestError
from vlm_server.types.request import Prompt, Request
from vlm_server.types.sampling import SamplingParams


class Job(NamedTuple):
    """Nothing can refuse it any more. Choice `i` of prompt `p` has the index `p * n + i`."""

    prompts: list[Prompt]
    sampling: SamplingParams
    rules: Rules


class Pipeline:
    def __init__(self, settings: Settings) -> None:
        """Returns when the model has loaded."""
        self.deployment = deployment = fitted_to_memory(Deployment.resolve(settings), settings)
        checkpoint = deployment.checkpoint
        files = Checkpoint.find(settings.tokenizer, False) if settings.tokenizer else checkpoint
        self._request_ids = itertools.count()
        self.engine = EngineClient(deployment)
        with contextlib.ExitStack() as parts:
            parts.callback(self.engine.close)
            tokenizer = load_tokenizer(files)
            self.vocabulary = Vocabulary(tokenizer)
            self.sampling_defaults = generation.sampling_defaults(checkpoint)
            end_of_turn = self.vocabulary.added_id(files.named_tokens().get("eos_token", ""))
            self._end_ids = generation.end_token_ids(checkpoint, end_of_turn)
            vocab_size = deployment.architecture.decoder.vocab_size
            definition = tokenizer_definition(tokenizer, vocab_size)
            guarded = GuardedTokenizer(tokenizer)
            self.prompts = PromptBuilder(deployment, settings, guarded, files)
            parts.callback(self.prompts.close)
            gap = guarded.encode("\n\n", "")
            grammars = partial(Grammars, definition, vocab_size, self._end_ids)
            self._rules = RuleBook(self.prompts.template.source, self.vocabulary, gap, grammars)
            parts.callback(self._rules.close)
            self.engine.wait_until_ready(definition, self._end_ids, settings.engine_timeout)
            self._parts = parts.pop_all()

    def close(self) -> None:
        self._parts.close()

    async def chat_job(
        self,
        chat: Chat,
        sampling: SamplingParams,
        tools: ToolUse | None = None,
        format_param: str = "structured_outputs",
        truncate_to: int | None = None,
    ) -> Job:
        chat = replace(chat, must_fit=truncate_to is None)
        draft = self.truncated(await self.prompts.from_chat(chat), truncate_to, sampling)
        self.prompts.check_fits(draft, chat.param)
        rules = await self._rules.for_chat(
            draft.token_ids, sampling, tools, format_param, chat.claim
        )
        return await self._job([draft], sampling, rules, chat.param)

    async def text_job(
        self,
        drafts: list[Draft],
        sampling: SamplingParams,
        format_param: str = "structured_outputs",
        claim: Claim | None = None,
    ) -> Job:
        rules = await self._rules.for_text(sampling, format_param, claim or Claim())
        return await self._job(drafts, sampling, rules, "prompt")

    async def offline_job(self, draft: Draft, sampling: SamplingParams) -> Job:
        """A thought is looked for only if it has a budget. Otherwise a grammar begins at once."""
        if sampling.thinking_token_budget is None:
            return await self.text_job([draft], sampling)
        param = "structured_outputs"
        rules = await self._rules.for_chat(draft.token_ids, sampling, None, param, Claim())
        return await self._job([draft], sampling, rules, "prompt")

    def truncated(self, draft: Draft, length: int | None, sampling: SamplingParams) -> Draft:
        """Its last `length` tokens. -1 leaves room for the answer, up to half of the context."""
        if length == -1:
            context = self.deployment.limits.context
            length = context - min(sampling.max_tokens or 1, context // 2)
        if length is None or len(draft.token_ids) <= length:
            return draft
        if draft.figures:
            raise RequestError("cannot shorten a prompt that holds media", "truncate_prompt_tokens")
        return replace(draft, token_ids=draft.token_ids[-length:])

    async def generate(self, job: Job, inbox: Inbox | None = None) -> AsyncGenerator[Piece]:
        """One piece for each token. Closing the generator, or a None in `inbox`, cancels it.

        The engine has no more of its choices at once than a batch holds, so others get turns.
        """
        choices, inbox = job.sampling.n, inbox or Inbox()
        unstarted = deque(range(0, len(job.prompts) * choices, choices))
        answers: dict[int, Answer] = {}
        with self.engine.serving(inbox):
            while unstarted or answers:
                while unstarted and len(answers) < self.deployment.limits.sequences:
                    answers.update([self._start(job, unstarted.popleft(), inbox)])
                if not (progress := await inbox.get()):
                    return
                piece = answers[progress.request_id].add(progress)
                if piece.is_first and piece.choice % choices == 0:
                    # Only now, so that they find the prompt's pages and images in the caches.
                    unstarted.extendleft(range(piece.choice + choices - 1, piece.choice, -1))
                if piece.finish_reason:
                    del answers[progress.request_id]
                if piece.finish_reason and not progress.finish_reason:  # the engine is going on
                    self.engine.cancel(progress.request_id)
                    inbox.drop(progress.request_id)
                yield piece

    async def _job(
        self, drafts: list[Draft], sampling: SamplingParams, rules: Rules, param: str
    ) -> Job:
        self.engine.check_alive()  # now, while a stream can still have a status of its own
        self.prompts.check_ids(list(sampling.logit_bias or ()), "logit_bias")
        if rules.decides_the_end and sampling.min_tokens:
            raise RequestError(
                "cannot be combined with a grammar, which decides the end", "min_tokens"
            )
        return Job([await self.prompts.finish(draft, param) for draft in drafts], sampling, rules)

    def _start(self, job: Job, choice: int, inbox: Inbox) -> tuple[int, Answer]:
        sampling, rules = job.sampling, job.rules
        prompt, nth = job.prompts[choice // sampling.n], choice % sampling.n
        if nth:
            seed = None if sampling.seed is None else (sampling.seed + nth) % 2**64
            sampling = replace(sampling, seed=seed, prompt_logprobs=None)
            prompt = prompt.without_patches()  # the first choice has left them encoded
        room = self.deployment.limits.context - len(prompt.token_ids)
        ends = frozenset() if sampling.ignore_eos and not rules.decides_the_end else self._end_ids
        request = Request(
            next(self._request_ids),
            prompt,
            sampling,
            max_tokens=min(sampling.max_tokens or room, room),
            stop_token_ids=ends.union(sampling.stop_token_ids),
            barred_ids=rules.barred_ids,
            thought=rules.thought,
            grammar=rules.grammar,
            trigger=rules.trigger,
        )
        self.engine.submit(request, inbox)
        return request.id, Answer(request, self.vocabulary, rules.form, choice, rules.spelling)
