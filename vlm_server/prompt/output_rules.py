"""Decides how a request's output is constrained and parsed: reasoning, tool calls and grammar."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from vlm_server.chat_formats.base import ChatFormat, ReasoningTags
from vlm_server.engine.masks import GrammarCompiler
from vlm_server.output.parser import ParserOptions, ReasoningOptions, ToolCallOptions
from vlm_server.output.restore import Spelling
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.prompt import grammar
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.workers import WorkerError, WorkerPool
from vlm_server.types.errors import RequestError
from vlm_server.types.request import ReasoningSpec
from vlm_server.types.sampling import SamplingParams

GRAMMAR_THREADS = 2

Result = TypeVar("Result")


@dataclass(frozen=True)
class ToolUse:
    schemas: dict[str, Any]  # the callable functions' JSON schemas, by name
    choice: str = "auto"  # "auto", "none" or "required"
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # the functions whose arguments must match their schema


class OutputRules(NamedTuple):
    parser_options: ParserOptions = ParserOptions()
    reasoning: ReasoningSpec | None = None
    grammar: str | None = None
    banned_token_ids: tuple[int, ...] = ()
    trigger: bytes | None = None  # a call's opening tag; if set, the grammar applies only after it
    spelling: Spelling | None = None

    @property
    def decides_the_end(self) -> bool:
        """Whether a grammar covers the output up to its end."""
        return self.grammar is not None and self.trigger is None


class OutputRulesBuilder:
    """Builds each request's OutputRules.

    The parts of the chat format whose opening tag is in the chat template are enabled. So a
    fine-tune that adds or removes reasoning or tools needs no flag.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        template: str,
        vocabulary: Vocabulary,
        encode: Callable[[str], list[int]],
        make_compiler: Callable[[], GrammarCompiler],
    ) -> None:
        self._format, self._vocabulary = chat_format, vocabulary
        tags, syntax = chat_format.reasoning, chat_format.tool_calls
        self._reasoning_tags = tags if tags and tags.open in template else None
        self._call_syntax = syntax if syntax and syntax.open in template else None
        gap = encode(tags.gap) if tags else []
        self._gap_id = gap[-1] if gap else None
        self._tag_ids = vocabulary.added_ids(
            [*((tags.open, tags.close) if tags else ()), *(syntax.tags if syntax else ())]
        )
        self._num_label_tokens = len(encode(tags.label)) if tags and tags.label else 0
        self._call_start_ids: tuple[int, ...] = ()
        if syntax and syntax.ends_reasoning:
            opening = self._tag_ids.get(syntax.open)
            rest = syntax.ends_reasoning.removeprefix(syntax.open)
            ids = encode(syntax.ends_reasoning) if opening is None else [opening, *encode(rest)]
            self._call_start_ids = tuple(ids)
        self._turn_boundary_ids = vocabulary.special_ids.difference(self._tag_ids.values())
        self._workers = WorkerPool(make_compiler)
        self._threads = ThreadPoolExecutor(GRAMMAR_THREADS, "rules")

    def close(self) -> None:
        self._workers.close()

    async def for_text(
        self, sampling: SamplingParams, param: str, budget: RequestBudget
    ) -> OutputRules:
        """Builds the rules for raw text. `param` names the structured output's field in errors."""
        if not (structured := sampling.structured_outputs):
            return OutputRules()
        text, spelling = await self._in_worker(
            budget, param, grammar.for_output, dict(structured), param
        )
        # If only one token is generated, it must not be the leading space, which is dropped.
        is_one_token = sampling.max_tokens == 1 and spelling.leading_space
        banned = self._vocabulary.space_ids if is_one_token else ()
        return OutputRules(grammar=text, spelling=spelling, banned_token_ids=banned)

    async def for_chat(
        self,
        token_ids: list[int],
        sampling: SamplingParams,
        tools: ToolUse | None,
        param: str,
        budget: RequestBudget,
    ) -> OutputRules:
        """Builds the rules for a chat. `param` names the structured output's field in errors."""
        tags = self._reasoning_tags
        reasoning = await asyncio.to_thread(self._reasoning, tags, token_ids) if tags else None
        spec = self._reasoning_spec(reasoning, sampling.thinking_token_budget)
        if not spec and (sampling.structured_outputs or (tools and tools.choice == "required")):
            reasoning = None  # without a closing token to wait for, the grammar begins at once
        rules = await self.for_text(sampling, param, budget)
        rules = rules._replace(parser_options=ParserOptions(reasoning), reasoning=spec)
        if tools and tools.choice == "none":
            syntax = self._format.tool_calls
            banned = [self._tag_ids[syntax.open]] if syntax and syntax.open in self._tag_ids else []
            rules = rules._replace(banned_token_ids=(*rules.banned_token_ids, *banned))
        elif tools:
            rules = await self._with_tools(rules, tools, sampling, param, budget)
        # Under a grammar, text that spells the tags is part of the answer.
        if tags and tags.recurs and not rules.decides_the_end:
            options = rules.parser_options._replace(
                reasoning=reasoning or ReasoningOptions(tags, is_open=False), reasoning_recurs=True
            )
            rules = rules._replace(parser_options=options)
        return rules

    async def _with_tools(
        self,
        rules: OutputRules,
        tools: ToolUse,
        sampling: SamplingParams,
        param: str,
        budget: RequestBudget,
    ) -> OutputRules:
        if (syntax := self._call_syntax) is None:
            cause = f"the model's chat template has no tool calls in {self._format.name}'s format"
            raise RequestError(cause, "tools")
        # Unless a grammar covers the whole output, the model decides whether it calls a tool.
        is_unconstrained = tools.choice == "auto" and not rules.grammar
        calls = ToolCallOptions(
            syntax, tools.schemas, not is_unconstrained, is_unconstrained and not tools.parallel
        )
        rules = rules._replace(parser_options=rules.parser_options._replace(tool_calls=calls))
        if spec := rules.reasoning:
            start, ids = syntax.ends_reasoning.encode(), self._call_start_ids
            rules = rules._replace(reasoning=spec._replace(call_start=start, call_start_ids=ids))
        functions = grammar.Functions(syntax, self._tag_ids, tools.schemas, tools.strict)
        if is_unconstrained and not tools.strict:
            return rules
        if is_unconstrained:
            text = await self._in_worker(budget, "tools", grammar.for_open_call, functions)
            return rules._replace(grammar=text, trigger=syntax.open.encode())
        answer_schema = _schema_of(sampling, param) if tools.choice == "auto" else None
        text = await self._in_worker(
            budget, "tools", grammar.for_calls, functions, tools.parallel, answer_schema
        )
        return rules._replace(grammar=text, spelling=Spelling(leading_space=True))

    async def _in_worker(
        self, budget: RequestBudget, param: str, function: Callable[..., Result], *args: Any
    ) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, self._workers.call, budget.raise_if_cancelled, function, *args
            )
        except WorkerError as error:
            raise RequestError(f"the grammar {error}", param) from None

    def _reasoning(self, tags: ReasoningTags, token_ids: list[int]) -> ReasoningOptions | None:
        """Reads the reasoning's state at the end of the prompt. Returns None if it is closed."""
        # Only the last turn counts, because a user may have typed the tags in an earlier one.
        boundaries = self._turn_boundary_ids
        last_turn = list(takewhile(lambda n: n not in boundaries, reversed(token_ids)))
        text = self._vocabulary.text_of(reversed(last_turn))
        _, is_closed, rest = text.rpartition(tags.close)
        # A template may put empty reasoning before a continued message that opens it again.
        if is_closed and not rest.lstrip().startswith(tags.open):
            return None
        return ReasoningOptions(tags, is_open=tags.open in rest)

    def _reasoning_spec(
        self, reasoning: ReasoningOptions | None, max_tokens: int | None
    ) -> ReasoningSpec | None:
        """Describes the reasoning for the engine, which needs each tag to be a single token."""
        if reasoning is None:
            return None
        tags, is_open = reasoning
        open_id, close_id = self._tag_ids.get(tags.open), self._tag_ids.get(tags.close)
        if open_id is None or close_id is None:
            return None
        if max_tokens is not None and not is_open:
            max_tokens += self._num_label_tokens  # the model writes the label, even if nothing else
        close_tag = tags.close.encode()
        return ReasoningSpec(is_open, open_id, close_id, close_tag, self._gap_id, max_tokens)


def _schema_of(sampling: SamplingParams, param: str) -> Any:
    structured = sampling.structured_outputs or {}
    if structured.get("json") is None and not structured.get("json_object"):
        raise RequestError("must be JSON when tools may be called as well", param)
    return {"type": "object"} if structured.get("json") is None else structured["json"]
