"""The real prompt builder, engine and runner in this process, where a test can step them."""

import itertools

from tokenizers import Tokenizer

from vlm_server.engine.core import Engine
from vlm_server.families.deployment import Deployment
from vlm_server.kernels.choice import choose_backend
from vlm_server.prompt.builder import PromptBuilder
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.runner.runner import Runner
from vlm_server.settings.settings import Settings
from vlm_server.types.request import Request
from vlm_server.types.sampling import SamplingParams

GREEDY = SamplingParams(temperature=0, logprobs=20, max_tokens=6)


def deploy(model, **settings):
    return Deployment.resolve(Settings(model=str(model), **{"max_model_len": 1024} | settings))


def prompt_builder(deployment):
    tokenizer = Tokenizer.from_str(deployment.checkpoint.text("tokenizer.json"))
    return PromptBuilder(deployment, GuardedTokenizer(tokenizer))


class Rig:
    def __init__(self, model, backend=None, **settings):
        self.deployment = deployment = deploy(model, **settings)
        backend = backend or choose_backend(deployment.dtype, deployment.cpu_kernels)
        self.prompts = prompt_builder(deployment)
        self.runner = Runner(deployment, backend)
        self.engine = Engine(deployment.limits, self._run)
        self.plans = []
        self._ids = itertools.count()

    def answers(self, *chats, sampling=GREEDY, salt=None):
        """Each chat's sampled tokens, from one batch."""
        answers = {next(self._ids): [] for _ in chats}
        for request_id, chat in zip(answers, chats, strict=True):
            prompt = self.prompts.build(chat, salt)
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

    def _run(self, plan):
        self.plans.append(plan)
        return self.runner.run(plan)


def kv_bytes(model, tokens, dtype="bfloat16"):
    values = deploy(model).architecture.decoder.kv_values_per_token
    return tokens * values * {"bfloat16": 2, "float32": 4}[dtype]
