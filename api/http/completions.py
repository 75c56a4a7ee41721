"""POST /v1/completions"""

from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar

from fastapi import FastAPI, Response
from pydantic import field_validator

from vlm_server.api.http import foreign_fields
from vlm_server.api.http.choices_response import ChoicesResponse
from vlm_server.api.http.foreign_fields import Unsupported
from vlm_server.api.http.prompt_logprobs import prompt_logprobs_json, reserve_prompt_logprobs
from vlm_server.api.http.protocol import GenerationRequest, Json
from vlm_server.api.http.service import Service
from vlm_server.api.http.transport import post
from vlm_server.llm.pipeline import GenerationJob, Pipeline
from vlm_server.output.processor import Logprob, TokenOutput
from vlm_server.prompt.budget import RequestBudget
from vlm_server.types.errors import RequestError

MAX_CHOICES = 2048
# Estimated memory for each prompt token: its Python int, and its id and position in two processes.
TOKEN_BYTES = 64
RETURNED_ID_BYTES = 16  # a prompt token's id in one choice's JSON, which is copied once
Prompts = str | list[int] | list[str] | list[list[int]]


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar[Unsupported] = GenerationRequest.unsupported | foreign_fields.COMPLETIONS

    prompt: list[Any]  # of strings, or of lists of token ids
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before", json_schema_input_type=Prompts)
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        prompts = [given] if isinstance(given, str) or _is_ids(given) else given
        if not isinstance(prompts, list) or not all(
            isinstance(p, str) or _is_ids(p) for p in prompts
        ):
            raise ValueError("must be a string, token ids, or a list of either")
        return prompts

    @property
    def num_sequences(self) -> int:
        return len(self.prompt) * self.n

    @property
    def only_echoes(self) -> bool:
        """Whether the request only scores its prompt, and generates nothing."""
        return self.echo and self.max_tokens == 0


class CompletionResponse(ChoicesResponse):
    whole_object, chunk_object = "text_completion", "text_completion"

    def __init__(self, model: str, body: CompletionRequest, pipeline: Pipeline) -> None:
        super().__init__(model, body)
        self._body, self._vocabulary = body, pipeline.vocabulary
        # True if the grammar allows a leading space, which is then removed from the answer's text
        # but not from its first token. `text_offset` must not count that space.
        self.drops_space = False
        self._prompt_rows: dict[int, list[list[Logprob]]] = {}
        self._offsets: dict[int, int] = {}

    def _whole_choice(self, outputs: list[TokenOutput]) -> Json:
        first, body = outputs[0], self._body
        generated = [] if body.only_echoes else outputs
        text = "".join(output.text for output in generated)
        rows = [output.logprobs for output in generated]
        prompt_index = first.choice // body.n
        unscored: list[Logprob] = []
        # Only a prompt's first choice computes its logprobs, and the others start after it.
        scored = self._prompt_rows.setdefault(prompt_index, first.prompt_logprobs)
        if body.echo and first.is_first:
            given, ids = body.prompt[prompt_index], self.prompt_ids[prompt_index]
            as_given = isinstance(given, str) and not body.truncate_prompt_tokens
            text = (given if as_given else self._vocabulary.text_of(ids)) + text
            rows = [row[: 1 + (body.logprobs or 0)] for row in scored] + rows
            # Nothing comes before the prompt's first token, so it has no logprob.
            unscored = [Logprob(ids[0], self._vocabulary.bytes_of(ids[0]), 0)]
        choice: Json = {
            "index": first.choice,
            "text": text,
            "logprobs": None if body.logprobs is None else self._logprobs(first, unscored, rows),
            "finish_reason": "length" if body.only_echoes else outputs[-1].finish_reason,
        }
        if body.prompt_logprobs is not None and not body.stream:
            choice["prompt_logprobs"] = prompt_logprobs_json(scored, body.prompt_logprobs)
        if body.return_token_ids and first.is_first:
            choice["prompt_token_ids"] = self.prompt_ids[prompt_index]
        return choice | self._token_ids(generated)

    def _streamed_choices(self, output: TokenOutput) -> list[Json]:
        choice = self._whole_choice([output])
        has_content = any(map(choice.get, ("text", "logprobs", "finish_reason", "token_ids")))
        return [choice] if has_content else []

    def _logprobs(
        self, first: TokenOutput, unscored: list[Logprob], rows: list[list[Logprob]]
    ) -> Json:
        tokens = [*unscored, *(row[0] for row in rows)]
        named = list(map(self._logprob_for_json, tokens))
        start = self._offsets.get(first.choice, 0)
        first_sampled = len(self.prompt_ids[first.choice // self._body.n]) if self._body.echo else 0
        lengths = [len(each.token.decode(errors="replace")) for each in tokens]
        if self.drops_space and first.is_first and not self._body.only_echoes:
            lengths[first_sampled] -= tokens[first_sampled].token.startswith(b" ")
        *offsets, self._offsets[first.choice] = accumulate(lengths, initial=start)
        # Tokens that decode to the same string share one key, and the likeliest of them keeps it.
        tops = [
            dict(sorted(map(self._logprob_for_json, row), key=lambda pair: pair[1])) for row in rows
        ]
        nulls = [None] * len(unscored)
        return {
            "tokens": [token for token, _ in named],
            "token_logprobs": [*nulls, *(value for _, value in named[len(unscored) :])],
            "top_logprobs": [*nulls, *(dict(reversed(top.items())) for top in tops)],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        if self._body.only_echoes:  # the engine sampled one token, which is not returned
            for choice, output in self._latest.items():
                self._latest[choice] = output._replace(
                    usage=output.usage._replace(completion_tokens=0)
                )
        return super()._usage()


def add_routes(app: FastAPI, service: Service) -> None:
    pipeline = service.pipeline

    @post(app, "/v1/completions", CompletionRequest)
    async def completions(body: CompletionRequest, budget: RequestBudget) -> Response:
        response = CompletionResponse(service.accept(body), body, pipeline)
        return await service.respond(prepare(body, response, budget), response, body, budget)

    async def prepare(
        body: CompletionRequest, response: CompletionResponse, budget: RequestBudget
    ) -> GenerationJob:
        sampling = body.sampling_with(
            pipeline.defaults.values,
            max_tokens=1 if body.only_echoes else body.max_tokens,
            logprobs=body.logprobs,
        )
        logprobs_param = "prompt_logprobs"
        if (
            body.echo
            and body.logprobs is not None
            and body.logprobs >= (sampling.prompt_logprobs or 0)
        ):
            sampling.prompt_logprobs, logprobs_param = body.logprobs, "logprobs"
        if body.num_sequences > MAX_CHOICES:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", "prompt")
        tokenized_prompts = []
        token_bytes = TOKEN_BYTES + body.return_token_ids * body.n * RETURNED_ID_BYTES
        for prompt in body.prompt:
            if isinstance(prompt, str):
                tokenized = await pipeline.prompts.from_text(
                    prompt,
                    budget,
                    cache_salt=body.cache_salt,
                    add_special_tokens=body.add_special_tokens,
                    must_fit=body.truncation is None,
                )
            else:
                tokenized = pipeline.prompts.from_ids(prompt, body.cache_salt)
            tokenized = replace(tokenized, adapter=pipeline.adapter_for(body.model))
            tokenized = pipeline.truncated(tokenized, body.truncation, sampling)
            tokenized_prompts.append(tokenized)
            pipeline.prompts.check_fits(tokenized, "prompt")
            budget.reserve_bytes(len(tokenized.token_ids) * token_bytes)
        response.prompt_ids = [tokenized.token_ids for tokenized in tokenized_prompts]
        job = await pipeline.text_job(tokenized_prompts, sampling, budget, body.format_param())
        reserve_prompt_logprobs(job, budget, logprobs_param)
        spelling = job.rules.spelling
        response.drops_space = bool(spelling and spelling.leading_space)
        return job


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)
