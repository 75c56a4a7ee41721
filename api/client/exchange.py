"""Builds a chat request and collects its streamed answer, for both clients."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, TypedDict, TypeVar

import openai
from openai.types import CompletionUsage
from openai.types.chat import ChatCompletionChunk
from pydantic import BaseModel

from vlm_server.api.client.media import Json, Medium, part
from vlm_server.settings.keys import unknown_key_message

Shape = TypeVar("Shape", bound=BaseModel)

PASSED_THROUGH = ("max_tokens", "temperature", "top_p", "seed", "stop", "reasoning_effort")


class Options(TypedDict, total=False):
    system: str | None
    detail: Literal["auto", "low", "high"] | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    stop: str | list[str] | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    on_reasoning: Callable[[str], object] | None
    extra_body: Json | None


class Answer(str):
    """The answer's text, with its reasoning, finish reason and token usage."""

    reasoning: str = ""
    finish_reason: str | None = None
    usage: CompletionUsage | None = None


class Exchange:
    """One question and its answer."""

    def __init__(
        self, question: str, media: Sequence[Medium], options: Options, history: list[Json]
    ) -> None:
        """The question and the answer are appended to `history` when the answer is complete."""
        if not isinstance(question, str):
            raise TypeError("the question comes first, as a string, and the media after it")
        refuse_unknown_options(options, Options.__optional_keys__)
        self._user_message: Json = {"role": "user", "content": question}
        self._media, self._options, self._history = media, options, history
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._finish_reason: str | None = None
        self._usage: CompletionUsage | None = None

        system = [{"role": "system", "content": text}] if (text := options.get("system")) else []
        given = {name: options.get(name) for name in PASSED_THROUGH}
        self.body: Json = (
            {"messages": [*system, *history, self._user_message]}
            | {name: value for name, value in given.items() if value is not None}
            | (options.get("extra_body") or {})
        )

    def read_media(self) -> None:
        """Reads the media and adds them to `body`. It may block on files."""
        if parts := [part(medium, self._options.get("detail")) for medium in self._media]:
            question = {"type": "text", "text": self._user_message["content"]}
            self._user_message["content"] = [*parts, question]

    def streamed(self, model: str) -> Json:
        """Returns the arguments for openai's `create`.

        Every request is streamed, so that the timeout applies to silence and not to a long answer.
        """
        fields = self.body | {"stream": True, "stream_options": {"include_usage": True}}
        return {"model": model, "messages": [], "extra_body": fields}

    def add(self, chunk: ChatCompletionChunk) -> str:
        """Records a chunk, and returns its answer text, which may be empty."""
        self._usage = chunk.usage or self._usage
        if not chunk.choices or (choice := chunk.choices[0]).index:
            return ""
        self._finish_reason = choice.finish_reason or self._finish_reason
        if reasoning := getattr(choice.delta, "reasoning", None):
            self._reasoning.append(reasoning)
            if report := self._options.get("on_reasoning"):
                report(reasoning)
        self._text.append(choice.delta.content or "")
        return self._text[-1]

    def finish(self) -> None:
        if not self._finish_reason:
            raise ConnectionError("the server ended the stream before the answer had ended")
        self._history += [self._user_message, {"role": "assistant", "content": "".join(self._text)}]

    @property
    def answer(self) -> Answer:
        answer = Answer("".join(self._text))
        answer.reasoning = "".join(self._reasoning)
        answer.finish_reason, answer.usage = self._finish_reason, self._usage
        return answer


def refuse_unknown_options(names: Iterable[str], known: Collection[str]) -> None:
    """Raises for a misspelt option. Nothing checks a TypedDict's keys at run time."""
    if unknown := set(names).difference(known):
        cause = unknown_key_message(min(unknown), known)
        raise TypeError(f"the option {cause} (other fields go in extra_body)")


def with_json_schema(shape: type[BaseModel], options: Options) -> Options:
    """Adds a response format that constrains the answer to the JSON schema of `shape`."""
    # Use openai's strict form of the schema, which forbids extra properties. Otherwise a small
    # model can invent properties for ever.
    schema = openai.pydantic_function_tool(shape)["function"]["parameters"]
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return options | {"extra_body": (options.get("extra_body") or {}) | {"response_format": form}}


def parsed(shape: type[Shape], answer: Answer) -> Shape:
    if answer.finish_reason == "length":
        raise ValueError(f"the tokens ran out before the {shape.__name__} was complete")
    return shape.model_validate_json(str(answer))
