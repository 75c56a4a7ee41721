"""Builds the prompts of embedding models and rerankers, and shortens them on request."""

import asyncio
import re
import unicodedata
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any, Literal, NamedTuple

from vlm_server.families.checkpoint import Checkpoint
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.builder import PromptBuilder
from vlm_server.prompt.media_item import MediaItem
from vlm_server.prompt.messages import (
    Attachment,
    Chat,
    Message,
    Part,
    attachments,
    parts_of,
    text_part,
)
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.types.errors import RequestError, StartError

TOKEN_BYTES = 40  # a Python int in a list, which a request holds for each token of its prompts
# The words with which Qwen3-VL-Embedding and Qwen3-VL-Reranker were trained.
EMBEDDING_INSTRUCTION = "Represent the user's input."
RERANKING_INSTRUCTION = "Given a search query, retrieve relevant candidates that answer the query."
RERANKING_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)


class Content(NamedTuple):
    """A query, a document or another input, with its media loaded."""

    param: str
    parts: list[Part]
    items: list[MediaItem]


class PromptOptions(NamedTuple):
    chat: Chat  # has no messages; its other fields apply to every prompt
    instruction: str | None = None
    max_tokens: int | None = None  # a longer prompt loses some of its input's text
    side: Literal["left", "right"] = "right"  # the end of that text that is cut off


def takes_pairs(template: str) -> bool:
    """Whether a chat template is a reranker's, which reads the roles `query` and `document`."""
    return all(re.search(rf"""['"]{role}['"]""", template) for role in ("query", "document"))


def check_reranker_template(model: Checkpoint, tokenizer_files: Checkpoint) -> None:
    """Refuses a text reranker without a template for pairs, since its prompt is not known."""
    has_vision = "vision_config" in model.json("config.json")
    if not (has_vision or takes_pairs(tokenizer_files.chat_template() or "")):
        raise StartError(
            "only Qwen3-VL-Reranker's prompt is built in: give this reranker a chat_template that "
            'shows the messages with the roles "query" and "document"'
        )


class PoolingPrompts:
    """Builds one request's prompts."""

    def __init__(
        self, builder: PromptBuilder, options: PromptOptions, budget: RequestBudget
    ) -> None:
        self._builder, self._options, self._budget = builder, options, budget
        self._chat = replace(options.chat, must_fit=options.max_tokens is None)

    async def content(self, given: Any, param: str) -> Content:
        """Reads a string, a part, or an object with `content`. Videos go first and text last."""
        if not isinstance(given, str | dict):
            raise RequestError("must be a string, or an object with content", param)
        if isinstance(given, dict) and "content" in given:
            if others := given.keys() - {"content"}:
                raise RequestError(f"has {min(others)[:40]!r} beside its content", param)
            given = given["content"]
        message = {"role": "user", "content": given}
        chat = replace(self._chat, messages=[message], param=param, message_params=[param])
        (message,) = await asyncio.to_thread(self._builder.normalised, chat)
        message["content"] = sorted(parts_of(message), key=_videos_images_text)
        return Content(param, message["content"], await self._media_items([message]))

    async def raw(self, text: str, param: str, is_trusted: bool = False) -> TokenizedPrompt:
        """Tokenizes text without a template. Only trusted text can hold special tokens."""

        def build(parts: list[Part]) -> Awaitable[TokenizedPrompt]:
            chat = replace(self._chat, param=param)
            return self._builder.from_bare_text(_text(parts), chat, self._budget, is_trusted)

        return await self._fitted(build, [text_part(text)], param)

    async def ids(self, token_ids: list[int], param: str) -> TokenizedPrompt:
        """Takes token ids as they are. One empty part stands for them, so that all may be cut."""

        async def build(parts: list[Part]) -> TokenizedPrompt:
            return TokenizedPrompt(token_ids if parts else [], self._chat.cache_salt)

        return await self._fitted(build, [text_part("")], param)

    async def conversation(self, given: list[Message], param: str) -> TokenizedPrompt:
        """Renders messages as they are. Truncation shortens the last user message."""
        chat = replace(self._chat, messages=given, param=param)
        messages = await asyncio.to_thread(self._builder.normalised, chat)
        items = await self._media_items(messages)
        last = max((n for n, each in enumerate(messages) if each["role"] == "user"), default=0)
        whole = parts_of(messages[last])

        def build(parts: list[Part]) -> Awaitable[TokenizedPrompt]:
            shown = list(messages)
            if parts is not whole:
                shown[last] = shown[last] | {"content": parts or ""}
            return self._builder.from_messages(shown, items, chat, self._budget)

        return await self._fitted(build, whole, param)

    async def instructed(self, content: Content, instruction: str | None) -> TokenizedPrompt:
        """Builds an embedding model's prompt: the instruction, the input, and an open answer."""
        instruction = (instruction or "").strip() or EMBEDDING_INSTRUCTION
        if not unicodedata.category(instruction[-1]).startswith("P"):
            instruction += "."

        def build(parts: list[Part]) -> Awaitable[TokenizedPrompt]:
            turns = {"system": instruction, "user": parts or ""}
            return self._render(turns, content.items, content.param)

        return await self._fitted(build, content.parts, content.param)

    async def pair(self, query: Content, document: Content) -> TokenizedPrompt:
        """Builds a reranker's prompt. Truncation shortens the document."""
        instruction, items = self._options.instruction, query.items + document.items

        def with_pair_template(parts: list[Part]) -> Awaitable[TokenizedPrompt]:
            turns = {"system": instruction} if instruction else {}
            turns["query"] = self._builder.markers(query.items) + _text(query.parts)
            turns["document"] = self._builder.markers(document.items) + _text(parts)
            return self._render(turns, items, document.param)

        def as_chat(parts: list[Part]) -> Awaitable[TokenizedPrompt]:
            opening = text_part(f"<Instruct>: {instruction or RERANKING_INSTRUCTION}<Query>:")
            user = _joined([opening, *query.parts, text_part("\n<Document>:"), *parts])
            return self._render({"system": RERANKING_SYSTEM, "user": user}, items, document.param)

        build = with_pair_template if takes_pairs(self._builder.template.source) else as_chat
        return await self._fitted(build, document.parts, document.param)

    def _media_items(self, messages: list[Message]) -> Awaitable[list[MediaItem]]:
        options = self._chat.media_options
        return self._builder.media.load(attachments(messages), options, self._budget)

    def _render(
        self, turns: dict[str, Any], items: list[MediaItem], param: str
    ) -> Awaitable[TokenizedPrompt]:
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        params = ["instruction" if role == "system" else param for role in turns]
        chat = replace(self._chat, param=param, message_params=params)
        return self._builder.from_messages(messages, items, chat, self._budget)

    async def _fitted(
        self,
        build: Callable[[list[Part]], Awaitable[TokenizedPrompt]],
        parts: list[Part],
        param: str,
    ) -> TokenizedPrompt:
        """Builds the prompt around `parts`, and cuts their text if the request allows it.

        The template's tokens stay, because the result is read at the last of them. They are found
        by comparing with the prompt that has none of the text.
        """
        prompt, limit = await build(parts), self._options.max_tokens
        if limit and len(ids := prompt.token_ids) > limit:
            without_text = (await build([p for p in parts if isinstance(p, Attachment)])).token_ids
            first = _common_length(ids, without_text)
            end = len(ids) - _common_length(ids[::-1], without_text[first:][::-1])
            excess = len(ids) - limit
            if excess >= end - first or any(offset >= first for offset in prompt.offsets):
                cause = f"cutting the text after the last media of {param} does not make it fit"
                raise RequestError(cause, "truncate_prompt_tokens")
            cut = first if self._options.side == "left" else end - excess
            prompt = replace(prompt, token_ids=ids[:cut] + ids[cut + excess :])
        self._builder.check_fits(prompt, param)
        self._budget.reserve_bytes(len(prompt.token_ids) * TOKEN_BYTES)
        return prompt


def _videos_images_text(part: Part) -> int:
    return int(part.kind != "video") if isinstance(part, Attachment) else 2


def _text(parts: list[Part]) -> str:
    return "".join(part["text"] for part in parts if not isinstance(part, Attachment))


def _joined(parts: list[Part]) -> list[Part]:
    """Merges neighbouring texts, between which a template might put a separator."""
    joined: list[Part] = []
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, dict)):
        same = list(run)
        joined += [text_part(_text(same))] if is_text else same
    return joined


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, first, second)))
