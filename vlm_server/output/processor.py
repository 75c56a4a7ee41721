"""Turns the engine's tokens for one choice into text, logprobs, usage and a finish reason."""

import codecs
from typing import Literal, NamedTuple

from vlm_server.chat_formats.deltas import Delta
from vlm_server.output.parser import OutputParser, ParserOptions
from vlm_server.output.restore import Restorer, Spelling
from vlm_server.output.stop_strings import StopStrings
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.types.errors import RequestError
from vlm_server.types.request import EngineOutput, Request, SampledToken

Ending = Literal["stop", "length", "tool_calls"]


class Logprob(NamedTuple):
    token_id: int
    token: bytes
    value: float


class Usage(NamedTuple):
    prompt_tokens: int = 0
    image_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class TokenOutput(NamedTuple):
    """The output for one token. Its text may be empty, or include text that was held back."""

    choice: int
    token_id: int
    text: str
    deltas: list[Delta]  # the same text, split into reasoning, content and tool calls
    logprobs: list[Logprob]  # the sampled token's, then the top tokens'; empty unless requested
    # With the first token only: one row for each prompt token after token 0.
    prompt_logprobs: list[list[Logprob]]
    finish_reason: Ending | None
    stop_reason: str | None  # the stop string that ended it
    usage: Usage  # this choice's counts so far
    admitted_at: float

    @property
    def is_first(self) -> bool:
        return self.usage.completion_tokens == 1

    @property
    def logprob_count(self) -> int:
        return len(self.logprobs) + sum(map(len, self.prompt_logprobs))


class OutputProcessor:
    """Detokenizes one choice incrementally, applies stop strings, and parses the text."""

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        parser_options: ParserOptions,
        choice: int = 0,
        spelling: Spelling | None = None,
    ) -> None:
        self._sampling = sampling = request.sampling
        self._vocabulary, self._choice = vocabulary, choice
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        skipped = vocabulary.special_ids if sampling.skip_special_tokens else frozenset()
        self._skipped = skipped.difference(vocabulary.added_ids(parser_options.tags).values())
        self._parser = OutputParser(parser_options)
        self._restorer = Restorer(spelling) if spelling else None
        self._prompt_counts = len(request.prompt.token_ids), request.prompt.image_tokens
        self._tokens = self._reasoning_tokens = 0

    def add(self, engine_output: EngineOutput) -> TokenOutput:
        if (ending := engine_output.finish_reason) == "grammar_failed":
            raise RequestError(
                "the grammar is too complex to follow, or does not suit the tokenizer"
            )
        if ending == "all_banned":
            raise RequestError(
                "every token is banned: allowed_token_ids or bad_words exclude all that may come "
                "next"
            )
        if ending == "no_token":
            cause = "no token could be drawn: the model's logits are NaN"
            raise RequestError(cause, code="nan_logits")
        token_id, parser, stops = engine_output.sampled.token_id, self._parser, self._stops
        hides_stop_token = ending == "stop" and not self._sampling.include_stop_str_in_output
        shown = not hides_stop_token and token_id not in self._skipped
        text = self._utf8.decode(self._vocabulary.bytes_of(token_id) * shown, bool(ending))
        if self._restorer and (engine_output.is_constrained or ending):
            constrained, free = (text, "") if engine_output.is_constrained else ("", text)
            text = self._restorer.feed(constrained, bool(ending)) + free
        self._tokens += 1
        if self._tokens > self._sampling.min_tokens:
            text = stops.feed(text, bool(ending))
        was_in_reasoning = parser.in_reasoning
        deltas = parser.feed(text, last=bool(ending or stops.found))
        self._reasoning_tokens += was_in_reasoning or parser.in_reasoning

        finish: Ending | None = "stop" if stops.found or (parser.done and not ending) else ending
        counts = engine_output.cached_tokens, self._tokens, self._reasoning_tokens
        return TokenOutput(
            self._choice,
            token_id,
            text,
            deltas,
            self._logprobs(engine_output.sampled),
            list(map(self._logprobs, engine_output.prompt_logprobs)),
            "tool_calls" if finish == "stop" and parser.num_calls else finish,
            stops.found,
            Usage(*self._prompt_counts, *counts, *engine_output.prediction_counts),
            engine_output.admitted_at,
        )

    def _logprobs(self, sampled: SampledToken) -> list[Logprob]:
        return [Logprob(n, self._vocabulary.bytes_of(n), value) for n, value in sampled.logprobs]


def total_usage(latest: dict[int, TokenOutput], choices_per_prompt: int) -> Usage:
    """Sums the usage in each choice's latest output. A prompt counts once for all its choices."""
    usages = (
        output.usage if choice % choices_per_prompt == 0 else Usage(0, 0, 0, *output.usage[3:])
        for choice, output in latest.items()
    )
    return Usage(*map(sum, zip(*usages, strict=True)))
