"""The real prompt builder, engine and runner in this process, where a test can step them."""

import asyncio
import itertools
from dataclasses import replace
from functools import cache, partial

from vlm_server.engine.core import Engine
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.kernels.choice import choose_backend
from vlm_server.planning.costs import kv_bytes_per_token
from vlm_server.planning.deployment import Deployment
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.builder import PromptBuilder
from vlm_server.prompt.messages import Chat
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.runner.rank import Rank
from vlm_server.runner.runner import Runner
from vlm_server.settings.settings import Settings
from vlm_server.types.request import Request
from vlm_server.types.sampling import SamplingParams
from vlm_server.types.step import View

GREEDY = SamplingParams(temperature=0, logprobs=20, max_tokens=6)


def settings_for(model, **settings):
    return Settings.read({"model": model, "max_model_len": 1024, "device": "cpu"} | settings)


def deploy(model, **settings):
    return Deployment.resolve(settings_for(model, **settings))


class Prompts:
    """Builds prompts from chats, with all their pixels."""

    def __init__(self, model, **settings):
        self.deployment = deployment = deploy(model, **settings)
        files, given = deployment.checkpoint, settings_for(model, **settings)
        tokenizer = GuardedTokenizer(load_tokenizer(files))
        self.builder = PromptBuilder(deployment, given, tokenizer, files)

    def tokenize(self, messages, salt=None, budget=None, **options):
        chat = Chat(messages, cache_salt=salt, **options)
        return asyncio.run(self.builder.from_chat(chat, budget or RequestBudget.unlimited()))

    def build(self, messages, salt=None, budget=None, adapter=0, **options):
        budget = budget or RequestBudget.unlimited()
        tokenized = replace(self.tokenize(messages, salt, budget, **options), adapter=adapter)
        prompt = asyncio.run(self.builder.finish(tokenized, "messages", budget))
        return replace(prompt, patches={**prompt.patches, **prompt.other_patches()})


def views(prompt):
    return [View(span.digest, span.grid, prompt.patches[span.digest]) for span in prompt.spans]


class Rig:
    """An engine and its one rank. Unlike the setting, `async_scheduling` works on a CPU."""

    def __init__(self, model, backend=None, clock=None, async_scheduling=False, **settings):
        self.prompts = Prompts(model, **settings)
        self.deployment = deployment = self.prompts.deployment
        chosen = cache(partial(choose_backend, cpu_kernels=deployment.target.cpu_kernels))
        backends = (backend or chosen(each.dtype) for each in deployment.towers)
        self.runner = Runner(deployment, Rank(deployment.mesh), *backends)
        self.engine = Engine(
            replace(deployment.limits, async_scheduling=async_scheduling), self._launch, clock
        )
        self.plans = []
        self._ids = itertools.count()

    def restart(self, **limits):
        """Starts a new engine with other limits. The runner keeps its graphs and stale caches."""
        self.runner.features.clear()
        self.engine = Engine(replace(self.deployment.limits, **limits), self._launch)

    def answers(self, *chats, sampling=GREEDY, salt=None, adapters=None):
        """Runs the chats as one batch, and returns each one's sampled tokens."""
        answers = {next(self._ids): [] for _ in chats}
        adapters = adapters or [0] * len(chats)
        for request_id, chat, adapter in zip(answers, chats, adapters, strict=True):
            prompt = self.prompts.build(chat, salt, adapter=adapter)
            request = Request(request_id, prompt, sampling, sampling.max_tokens, frozenset())
            self.engine.scheduler.add(request)
        self.plans.clear()
        while self.engine.scheduler.has_work:
            for progress in self.engine.step():
                answers[progress.request_id].append(progress.sampled)
        return list(answers.values())

    def answer(self, chat, **options):
        return self.answers(chat, **options)[0]

    @property
    def chunks(self):
        return [chunk for plan in self.plans for chunk in plan.chunks]

    def _launch(self, plan):
        self.plans.append(plan)
        return self.runner.launch(plan)


def kv_bytes(model, tokens, dtype="bfloat16"):
    return tokens * kv_bytes_per_token(deploy(model).architecture.decoder.spec(), dtype)


def finished(work):
    """Runs a resumable computation to its end, and returns its result."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value
