"""What an answer must keep to, and how it is to be read: thought, tools and grammar."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, NamedTuple, TypeVar

from vlm_server.engine.masks import GrammarCompiler
from vlm_server.output.parser import THINK_CLOSE, THINK_OPEN, ParserOptions
from vlm_server.output.restore import Spelling
from vlm_server.output.tool_call import CALL_CLOSE, CALL_OPEN
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.prompt import grammar
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.workers import WorkerError, WorkerPool
from vlm_server.types.errors import RequestError
from vlm_server.types.request import ReasoningSpec
from vlm_server.types.sampling import SamplingParams

WRITERS = 2

Written = TypeVar("Written")


@dataclass(frozen=True)
class ToolUse:
    schemas: dict[str, Any]  # of the functions that may be called, by name
    choice: str = "auto"  # or "none", or "required"
    several: bool = True
    strict: frozenset[str] = frozenset()  # the names whose arguments must keep to the schema


class OutputRules(NamedTuple):
    form: ParserOptions = ParserOptions()
    reasoning: ReasoningSpec | None = None
    grammar: str | None = None
    banned_token_ids: tuple[int, ...] = ()
    trigger: bytes | None = None  # if given, the grammar holds only after each use of this tag
    spelling: Spelling | None = None

    @property
    def decides_the_end(self) -> bool:
        return self.grammar is not None and self.trigger is None


class OutputRulesBuilder:
    """A model's ways are read off its chat template, so there is no parser to name."""

    def __init__(
        self,
        template: str,
        vocabulary: Vocabulary,
        gap: list[int],
        make_grammars: Callable[[], GrammarCompiler],
    ) -> None:
        """`gap` is the blank line that follows a thought, as tokens."""
        self._vocabulary = vocabulary
        self._thinks = THINK_OPEN in template
        self._calls_tools = CALL_OPEN in template
        self._gap_id = gap[-1] if gap else None
        self._workers, self._writers = (
            WorkerPool(make_grammars),
            ThreadPoolExecutor(WRITERS, "rules"),
        )

    def close(self) -> None:
        self._workers.close()

    async def for_text(
        self, sampling: SamplingParams, param: str, budget: RequestBudget
    ) -> OutputRules:
        if not (wanted := sampling.structured_outputs):
            return OutputRules()
        text, spelling = await self._written(budget, param, grammar.for_output, dict(wanted), param)
        # The only token of an answer must not be a space that is then dropped.
        is_one_token = sampling.max_tokens == 1 and spelling.leading_space
        barred = self._vocabulary.space_ids if is_one_token else ()
        return OutputRules(grammar=text, spelling=spelling, banned_token_ids=barred)

    async def for_chat(
        self,
        token_ids: list[int],
        sampling: SamplingParams,
        tools: ToolUse | None,
        param: str,
        budget: RequestBudget,
    ) -> OutputRules:
        """`param` is what the request calls its structured output."""
        state = await asyncio.to_thread(self._thought_state, token_ids) if self._thinks else "none"
        reasoning = self._reasoning(state, sampling.thinking_token_budget)
        if not reasoning and (
            sampling.structured_outputs or (tools and tools.choice == "required")
        ):
            state = "none"  # without a closing token to wait for, the grammar begins at once
        rules = await self.for_text(sampling, param, budget)
        rules = rules._replace(form=ParserOptions(state), reasoning=reasoning)
        if tools is None:
            return rules
        if tools.choice == "none":
            opening = self._vocabulary.added_id(CALL_OPEN)
            barred = () if opening is None else (opening,)
            return rules._replace(banned_token_ids=(*rules.banned_token_ids, *barred))
        if not self._calls_tools:
            raise RequestError(
                "the model's chat template has no tool calls in Qwen's format", "tools"
            )
        tag_ids = {tag: self._vocabulary.added_id(tag) for tag in (CALL_OPEN, CALL_CLOSE)}
        functions = tools.schemas, tools.strict
        if tools.choice == "auto" and not rules.grammar:
            rules = rules._replace(form=ParserOptions(state, "possible", not tools.several))
            if not tools.strict:
                return rules
            call = await self._written(budget, "tools", grammar.for_open_call, *functions, tag_ids)
            return rules._replace(grammar=call, trigger=CALL_OPEN.encode())
        otherwise = _schema_of(sampling, param) if tools.choice == "auto" else None
        calls = await self._written(
            budget, "tools", grammar.for_calls, *functions, tools.several, tag_ids, otherwise
        )
        form = ParserOptions(state, "instead")
        return rules._replace(form=form, grammar=calls, spelling=Spelling(leading_space=True))

    async def _written(
        self, budget: RequestBudget, param: str, write: Callable[..., Written], *own: Any
    ) -> Written:
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._writers, self._workers.call, budget.raise_if_cancelled, write, *own
            )
        except WorkerError as error:
            raise RequestError(f"the grammar {error}", param) from None

    def _thought_state(self, token_ids: list[int]) -> Literal["none", "possible", "open"]:
        # Only the turn that is under way counts: a user may have typed the tags.
        special = self._vocabulary.special_ids
        last_turn = list(takewhile(lambda token_id: token_id not in special, reversed(token_ids)))
        text = self._vocabulary.text_of(reversed(last_turn))
        return "none" if THINK_CLOSE in text else "open" if THINK_OPEN in text else "possible"

    def _reasoning(self, state: str, budget: int | None) -> ReasoningSpec | None:
        open_id, close_id = map(self._vocabulary.added_id, (THINK_OPEN, THINK_CLOSE))
        if state == "none" or open_id is None or close_id is None:
            return None
        return ReasoningSpec(state == "open", open_id, close_id, self._gap_id, budget)


def _schema_of(sampling: SamplingParams, param: str) -> Any:
    wanted = sampling.structured_outputs or {}
    if wanted.get("json") is None and not wanted.get("json_object"):
        raise RequestError("must be JSON when tools may be called as well", param)
    return {"type": "object"} if wanted.get("json") is None else wanted["json"]
