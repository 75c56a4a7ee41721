"""Turns a request's tokens into the pieces of its answer."""

import codecs
from typing import Literal, NamedTuple

from vlm_server.output.parser import OutputParser, ParserOptions
from vlm_server.output.restore import Restorer, Spelling
from vlm_server.output.stop_strings import StopStrings
from vlm_server.output.tool_call import Delta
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


class TokenOutput(NamedTuple):
    """What one token adds. Its text may be empty, or include text that was held back."""

    choice: int
    token_id: int
    text: str
    deltas: list[Delta]  # the same text, sorted into thought, content and calls
    logprobs: list[Logprob]  # the token's own, then the likeliest tokens'; empty unless asked for
    prompt_logprobs: list[list[Logprob]]  # in the first piece, for each token but the first
    finish_reason: Ending | None
    stop_reason: str | None  # the stop string that ended it
    usage: Usage  # of this choice, so far
    admitted_at: float

    @property
    def is_first(self) -> bool:
        return self.usage.completion_tokens == 1

    @property
    def logprob_count(self) -> int:
        return len(self.logprobs) + sum(map(len, self.prompt_logprobs))


class OutputProcessor:
    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        form: ParserOptions | None,
        choice: int = 0,
        spelling: Spelling | None = None,
    ) -> None:
        self._sampling = sampling = request.sampling
        self._vocabulary, self._choice = vocabulary, choice
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        self._skipped = vocabulary.special_ids if sampling.skip_special_tokens else frozenset()
        self._parser = OutputParser(form or ParserOptions())
        self._restorer = Restorer(spelling) if spelling else None
        self._prompt_counts = len(request.prompt.token_ids), request.prompt.image_tokens
        self._tokens = self._reasoning_tokens = 0

    def add(self, progress: EngineOutput) -> TokenOutput:
        if (ending := progress.finish_reason) == "grammar_failed":
            raise RequestError(
                "the grammar is too complex to follow, or does not suit the tokenizer"
            )
        if ending == "no_token":
            cause = "no token could be drawn: the model's logits are NaN, or every token is barred"
            raise RequestError(cause, code="nan_logits")
        token_id, parser, stops = progress.sampled.token_id, self._parser, self._stops
        ends_silently = ending == "stop" and not self._sampling.include_stop_str_in_output
        shown = not ends_silently and token_id not in self._skipped
        text = self._utf8.decode(self._vocabulary.bytes_of(token_id) * shown, bool(ending))
        if self._restorer and (progress.is_constrained or ending):
            own, other = (text, "") if progress.is_constrained else ("", text)
            text = self._restorer.feed(own, bool(ending)) + other
        self._tokens += 1
        if self._tokens > self._sampling.min_tokens:
            text = stops.feed(text, bool(ending))
        was_thinking = parser.thinking
        deltas = parser.feed(text, last=bool(ending or stops.found))
        self._reasoning_tokens += was_thinking or parser.thinking

        finish: Ending | None = "stop" if stops.found or (parser.done and not ending) else ending
        counts = progress.cached_tokens, self._tokens, self._reasoning_tokens
        return TokenOutput(
            self._choice,
            token_id,
            text,
            deltas,
            self._logprobs(progress.sampled),
            list(map(self._logprobs, progress.prompt_logprobs)),
            "tool_calls" if finish == "stop" and parser.calls else finish,
            stops.found,
            Usage(*self._prompt_counts, *counts),
            progress.admitted_at,
        )

    def _logprobs(self, sampled: SampledToken) -> list[Logprob]:
        return [Logprob(n, self._vocabulary.bytes_of(n), value) for n, value in sampled.logprobs]


def total_usage(latest: dict[int, TokenOutput], choices_per_prompt: int) -> Usage:
    """From each choice's latest piece. A prompt counts once, however many choices it has."""
    usages = (
        piece.usage if choice % choices_per_prompt == 0 else Usage(0, 0, 0, *piece.usage[3:])
        for choice, piece in latest.items()
    )
    return Usage(*map(sum, zip(*usages, strict=True)))
