"""The limits on scoring a prompt, and vLLM's `prompt_logprobs` field of a response."""

from vlm_server.api.http.choices_response import LOWEST_LOGPROB
from vlm_server.api.http.protocol import Json
from vlm_server.llm.outputs import logprobs_by_id
from vlm_server.llm.pipeline import GenerationJob
from vlm_server.output.processor import Logprob
from vlm_server.prompt.budget import RequestBudget
from vlm_server.types.errors import RequestError

# A prompt's logprobs leave the engine in one message, which every stream waits for.
MAX_PROMPT_LOGPROBS = 1 << 18
ENTRY_BYTES = 256  # estimated memory of a logprob in the engine, or in one more choice's JSON


def reserve_prompt_logprobs(job: GenerationJob, budget: RequestBudget, param: str) -> None:
    """Refuses a job whose prompt logprobs are too many, before any is computed."""
    if (count := job.sampling.prompt_logprobs) is None:
        return
    entries = [len(prompt.token_ids) * (1 + count) for prompt in job.prompts]
    if max(entries) > MAX_PROMPT_LOGPROBS:
        cause = f"asks for {max(entries):,} logprobs of one prompt, and the limit is "
        raise RequestError(
            f"{cause}{MAX_PROMPT_LOGPROBS:,}: lower it, or shorten the prompt", param
        )
    budget.reserve_bytes(sum(entries) * job.sampling.n * ENTRY_BYTES)


def prompt_logprobs_json(rows: list[list[Logprob]], count: int) -> list[Json | None]:
    """Lists each position's actual token and its `count` likeliest ones, and None for the first."""
    positions = (
        {
            str(token_id): vars(entry) | {"logprob": max(LOWEST_LOGPROB, entry.logprob)}
            for token_id, entry in logprobs_by_id(row[: 1 + count]).items()
        }
        for row in rows
    )
    return [None, *positions]
