"""Turns a request's tokens into the pieces of its answer."""

import codecs
from typing import NamedTuple

from vlm_server.output.stop_strings import StopStrings
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.types.request import FinishReason, Progress, Request


class Logprob(NamedTuple):
    token: bytes
    value: float


class Usage(NamedTuple):
    prompt_tokens: int
    image_tokens: int
    cached_tokens: int
    completion_tokens: int


class Piece(NamedTuple):
    """What one token adds. Its text may be empty, or include text that was held back."""

    token_id: int
    text: str
    logprobs: list[Logprob]  # the token's own, then the likeliest tokens'; empty unless asked for
    finish_reason: FinishReason | None
    usage: Usage  # so far


class Answer:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        sampling = request.sampling
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        self._skipped = vocabulary.special_ids if sampling.skip_special_tokens else frozenset()
        self._shows_stop = sampling.include_stop_str_in_output
        self._prompt_counts = len(request.prompt.token_ids), request.prompt.image_tokens
        self._tokens = 0

    def add(self, progress: Progress) -> Piece:
        token_id, logprobs = progress.sampled
        bytes_of, last = self._vocabulary.bytes_of, progress.finish_reason is not None
        ends_silently = progress.finish_reason == "stop" and not self._shows_stop
        data = b"" if ends_silently or token_id in self._skipped else bytes_of(token_id)
        text = self._stops.feed(self._utf8.decode(data, last), last)
        self._tokens += 1
        return Piece(
            token_id,
            text,
            [Logprob(bytes_of(candidate), value) for candidate, value in logprobs],
            "stop" if self._stops.found else progress.finish_reason,
            Usage(*self._prompt_counts, progress.cached_tokens, self._tokens),
        )
