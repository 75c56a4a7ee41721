"""Splits an answer into its thought, its content and its tool calls.

It reads a character at a time, so the result cannot depend on how the text was cut into pieces.
"""

from dataclasses import dataclass
from typing import Literal

from vlm_server.output.tool_call import CALL_OPEN, Delta, ToolCall

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class ParserOptions:
    reasoning: Literal["none", "possible", "open"] = "none"
    # "instead": a grammar has the answer be either well-formed calls or content, never both.
    calls: Literal["none", "possible", "instead"] = "none"
    one_call: bool = False


class OutputParser:
    def __init__(self, form: ParserOptions) -> None:
        self.thinking = form.reasoning == "open"
        self.calls = 0
        self.done = False  # all that was asked for has come
        self._form = form
        self._may_think = form.reasoning == "possible"
        self._held = ""  # white space, then the start of what may be a tag
        self._after_tag = self.thinking  # white space next to a tag is not text
        self._has_content = False
        self._call: ToolCall | None = None
        self._deltas: list[Delta] = []

    def feed(self, text: str, last: bool) -> list[Delta]:
        for character in text:
            if self.done:
                break
            if self._call is None:
                self._read_text(character)
            elif self._call.add(character):
                self._end_call(self._call)
        if self._call and last:
            self._end_call(self._call)
        elif self._call:
            self._deltas += self._call.news()
        if last and (self._held.strip() or not self.thinking):
            self._say(self._held)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read_text(self, character: str) -> None:
        if self._after_tag and not self._held and character.isspace():
            return
        self._held += character
        tags, start = self._tags(), self._held.lstrip()
        if start in tags:
            self._take_tag(start)
        elif not any(tag.startswith(start) for tag in tags):
            self._may_think = False
            # The last character may itself begin a tag, or the white space before one.
            text = self._held
            certain = text.removesuffix("<").rstrip() if self._tags() else text
            self._held = text[len(certain) :]
            self._say(certain)

    def _tags(self) -> list[str]:
        if self.thinking:
            return [THINK_CLOSE]
        calls = self._form.calls
        may_call = calls != "none" and not (calls == "instead" and self._has_content)
        return [THINK_OPEN] * self._may_think + [CALL_OPEN] * may_call

    def _take_tag(self, tag: str) -> None:
        if tag == CALL_OPEN:
            self._call = ToolCall(self.calls, self._held, self._form.calls == "instead")
        self.thinking = tag == THINK_OPEN
        self._held, self._after_tag, self._may_think = "", True, False

    def _end_call(self, call: ToolCall) -> None:
        self._call = None
        if (deltas := call.end()) is None:
            self._say(call.as_text)
            return
        self._deltas += deltas
        self.calls += 1
        self.done = self._form.one_call

    def _say(self, text: str) -> None:
        if not text:
            return
        self._after_tag = False
        self._has_content |= not self.thinking
        kind: Literal["reasoning", "content"] = "reasoning" if self.thinking else "content"
        if self._deltas and self._deltas[-1].kind == kind:
            text = self._deltas.pop().text + text
        self._deltas.append(Delta(kind, text))
