"""What LLM and AsyncLLM give, under vLLM's names."""

from dataclasses import dataclass, field, replace

from vlm_server.output import processor
from vlm_server.output.processor import TokenOutput
from vlm_server.types.sampling import SamplingParams


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # None for a token that is not among the likeliest that were asked for
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # the stop string, or the one of stop_token_ids

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = False


def blank(
    request_id: str, text: str | None, token_ids: list[int], sampling: SamplingParams
) -> RequestOutput:
    choices = list(map(CompletionOutput, range(sampling.n)))
    return RequestOutput(request_id, text, token_ids, choices)


def extend(result: RequestOutput, piece: TokenOutput, sampling: SamplingParams) -> None:
    output = result.outputs[piece.choice]
    output.text += piece.text
    output.token_ids.append(piece.token_id)
    output.finish_reason, output.stop_reason = piece.finish_reason, piece.stop_reason
    if piece.finish_reason == "stop" and piece.token_id in sampling.stop_token_ids:
        output.stop_reason = piece.token_id
    if piece.logprobs:
        output.logprobs = output.logprobs or []
        output.logprobs.append(_by_id(piece.logprobs))
        output.cumulative_logprob = (output.cumulative_logprob or 0) + piece.logprobs[0].value
    if piece.is_first and not piece.choice:
        result.num_cached_tokens = piece.usage.cached_tokens
        if sampling.prompt_logprobs is not None:
            result.prompt_logprobs = [None, *map(_by_id, piece.prompt_logprobs)]
    result.finished = all(output.finish_reason for output in result.outputs)


def snapshot(result: RequestOutput) -> RequestOutput:
    """A copy that later pieces leave alone."""
    outputs = [
        replace(one, token_ids=one.token_ids[:], logprobs=one.logprobs and one.logprobs[:])
        for one in result.outputs
    ]
    return replace(result, outputs=outputs)


def _by_id(row: list[processor.Logprob]) -> dict[int, Logprob]:
    return {
        entry.token_id: Logprob(entry.value, rank or None, entry.token.decode(errors="replace"))
        for rank, entry in enumerate(row)
    }
