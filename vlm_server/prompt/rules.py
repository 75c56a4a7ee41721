"""What an answer must keep to, and how it is to be read: thought, tools and grammar."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from vlm_server.output.reply import THINK_CLOSE, THINK_OPEN, ReplyFormat
from vlm_server.output.tool_call import CALL_OPEN
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.prompt import grammar
from vlm_server.types.errors import RequestError
from vlm_server.types.request import Thought
from vlm_server.types.sampling import SamplingParams


@dataclass(frozen=True)
class ToolUse:
    schemas: dict[str, Any]  # of the functions that may be called, by name
    choice: str = "auto"  # or "none", or "required"
    several: bool = True


class Rules(NamedTuple):
    form: ReplyFormat = ReplyFormat()
    thought: Thought | None = None
    grammar: str | None = None
    barred_ids: tuple[int, ...] = ()


class RuleBook:
    """A model's ways are read off its chat template, so there is no parser to name."""

    def __init__(self, template: str, vocabulary: Vocabulary, gap: list[int]) -> None:
        """`gap` is the blank line that follows a thought, as tokens."""
        self._vocabulary = vocabulary
        self._thinks = THINK_OPEN in template
        self._calls_tools = CALL_OPEN in template
        self._gap_id = gap[-1] if gap else None

    def for_text(self, sampling: SamplingParams, param: str = "structured_outputs") -> Rules:
        wanted = sampling.structured_outputs
        return Rules(grammar=grammar.for_output(wanted, param) if wanted else None)

    def for_chat(
        self, token_ids: list[int], sampling: SamplingParams, tools: ToolUse | None, param: str
    ) -> Rules:
        """`param` is what the request calls its structured output."""
        state = self._thought_state(token_ids)
        thought = self._thought(state, sampling.thinking_token_budget)
        if not thought and (sampling.structured_outputs or (tools and tools.choice == "required")):
            state = "none"  # without a closing token to wait for, the grammar begins at once
        rules = self.for_text(sampling, param)._replace(form=ReplyFormat(state), thought=thought)
        if tools is None:
            return rules
        if tools.choice == "none":
            opening = self._vocabulary.added_id(CALL_OPEN)
            return rules._replace(barred_ids=() if opening is None else (opening,))
        if not self._calls_tools:
            raise RequestError(
                "the model's chat template has no tool calls in Qwen's format", "tools"
            )
        if tools.choice == "auto" and not rules.grammar:
            return rules._replace(form=ReplyFormat(state, "possible", not tools.several))
        otherwise = _schema_of(sampling, param) if tools.choice == "auto" else None
        calls = grammar.for_calls(
            tools.schemas, tools.several, self._vocabulary.added_id, otherwise
        )
        return rules._replace(form=ReplyFormat(state, "instead"), grammar=calls)

    def _thought_state(self, token_ids: list[int]) -> Literal["none", "possible", "open"]:
        if not self._thinks:
            return "none"
        # Only the turn that is under way counts: a user may have typed the tags.
        special = self._vocabulary.special_ids
        last_turn = list(takewhile(lambda token_id: token_id not in special, reversed(token_ids)))
        text = self._vocabulary.text_of(reversed(last_turn))
        return "none" if THINK_CLOSE in text else "open" if THINK_OPEN in text else "possible"

    def _thought(self, state: str, budget: int | None) -> Thought | None:
        open_id, close_id = map(self._vocabulary.added_id, (THINK_OPEN, THINK_CLOSE))
        if state == "none" or open_id is None or close_id is None:
            return None
        return Thought(state == "open", open_id, close_id, self._gap_id, budget)


def _schema_of(sampling: SamplingParams, param: str) -> Any:
    wanted = sampling.structured_outputs or {}
    if wanted.get("json") is None and not wanted.get("json_object"):
        raise RequestError("must be JSON when tools may be called as well", param)
    return {"type": "object"} if wanted.get("json") is None else wanted["json"]
