"""Splits generated text into reasoning, content and tool calls, in the model's chat format.

It reads a character at a time, so the result does not depend on where the tokens split the text.
"""

from typing import Literal, NamedTuple

from vlm_server.chat_formats.base import CallParser, ReasoningTags, Schemas, ToolCallSyntax
from vlm_server.chat_formats.deltas import Delta


class ReasoningOptions(NamedTuple):
    tags: ReasoningTags
    is_open: bool  # whether the prompt opened the reasoning; if not, the model may open it first


class ToolCallOptions(NamedTuple):
    syntax: ToolCallSyntax
    schemas: Schemas
    # Whether a grammar makes the output either valid calls or content, and never both.
    is_constrained: bool = False
    stop_after_first: bool = False


class ParserOptions(NamedTuple):
    """What to look for in one request's output. By default, everything is content."""

    reasoning: ReasoningOptions | None = None
    tool_calls: ToolCallOptions | None = None
    reasoning_recurs: bool = False  # whether the reasoning's tags count anywhere in the content

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that must reach the parser, even if they are special tokens."""
        reasoning, calls, _ = self
        reasoning_tags = (reasoning.tags.open, reasoning.tags.close) if reasoning else ()
        return *reasoning_tags, *(calls.syntax.tags if calls else ())


class OutputParser:
    def __init__(self, options: ParserOptions) -> None:
        reasoning, self._tool_calls, recurs = options
        self._tags = reasoning.tags if reasoning else None
        self.in_reasoning = bool(reasoning and reasoning.is_open)
        self.num_calls = 0
        self.done = False  # set once the only call that the request allows is complete
        # A tag that is recognised only if no other text comes before it. It is the reasoning's
        # opening tag at first, and the reasoning's label once that tag has been read.
        self._leading_tag = reasoning.tags.open if reasoning and not reasoning.is_open else ""
        # The reasoning's tags that count in the content too. A closing tag there is dropped.
        self._tags_in_content = [self._tags.open, self._tags.close] if self._tags and recurs else []
        self._held = ""  # white space, followed by what may be the start of a tag
        self._after_tag = self.in_reasoning  # white space next to a tag is dropped
        self._has_content = False
        self._call: CallParser | None = None
        self._call_text = ""  # the open call with its tag, which becomes content if it is invalid
        self._deltas: list[Delta] = []

    def feed(self, text: str, last: bool) -> list[Delta]:
        """Adds text, and returns the deltas that are now certain. `last` flushes the rest."""
        for character in text:
            if self.done:
                break
            if self._call is None:
                self._read_text(character)
            else:
                self._read_call(self._call, character)
        if self._call and last:
            self._end_call(self._call)
        elif self._call:
            self._deltas += self._call.take_deltas()
        # Within the reasoning, white space and a label that is cut off are dropped.
        if last and not (self.in_reasoning and self._leading_tag.startswith(self._held.strip())):
            self._emit(self._held)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read_text(self, character: str) -> None:
        if self._after_tag and not self._held and character.isspace():
            return
        self._held += character
        tags, start = self._expected_tags(), self._held.lstrip()
        if start in tags:
            self._take_tag(start)
        elif not any(tag.startswith(start) for tag in tags):
            self._leading_tag = ""
            text = _before_possible_tag(self._held, self._expected_tags())
            self._held = self._held[len(text) :]
            self._emit(text)

    def _read_call(self, call: CallParser, character: str) -> None:
        self._call_text += character
        if call.add(character):
            self._end_call(call)

    def _expected_tags(self) -> list[str]:
        tags, calls = [self._leading_tag] if self._leading_tag else [], self._tool_calls
        if self._tags and self.in_reasoning:
            tags.append(self._tags.close)
            if calls and calls.syntax.ends_reasoning:
                tags.append(calls.syntax.ends_reasoning)
            return tags
        if calls and not (calls.is_constrained and self._has_content):
            tags.append(calls.syntax.open)
        return tags + self._tags_in_content

    def _take_tag(self, tag: str) -> None:
        held, self._held, self._leading_tag, self._after_tag = self._held, "", "", True
        if self._tags and tag == self._tags.open:
            self.in_reasoning, self._leading_tag = True, self._tags.label.strip()
        elif self._tags and tag == self._tags.close:
            self.in_reasoning = False
        elif (calls := self._tool_calls) and tag.startswith(calls.syntax.open):
            if self._tags and self.in_reasoning:  # the model may still close it after the call
                self.in_reasoning, self._tags_in_content = (
                    False,
                    self._tags_in_content or [self._tags.close],
                )
            self._call = calls.syntax.parser(self.num_calls, calls.schemas, calls.is_constrained)
            self._call_text = held
            for character in tag.removeprefix(calls.syntax.open):
                self._call.add(character)

    def _end_call(self, call: CallParser) -> None:
        self._call = None
        if (deltas := call.finish()) is None:
            self._emit(self._call_text)
            return
        self._deltas += deltas
        self.num_calls += 1
        self.done = bool(self._tool_calls and self._tool_calls.stop_after_first)

    def _emit(self, text: str) -> None:
        if not text:
            return
        self._after_tag = False
        self._has_content |= not self.in_reasoning
        kind: Literal["reasoning", "content"] = "reasoning" if self.in_reasoning else "content"
        if self._deltas and self._deltas[-1].kind == kind:
            text = self._deltas.pop().text + text
        self._deltas.append(Delta(kind, text))


def _before_possible_tag(text: str, tags: list[str]) -> str:
    """Cuts off the end of `text` that may be the start of a tag, or the white space before one."""
    if not tags:
        return text
    for start in range(max(0, len(text) - max(map(len, tags))), len(text)):
        if any(tag.startswith(text[start:]) for tag in tags):
            return text[:start].rstrip()
    return text.rstrip()
