"""Builds prompts from chats, raw text or token ids. Nothing slow runs on the event loop."""

import asyncio
import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vlm_server.chat_formats.base import load_chat_format
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.planning.deployment import Deployment
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.draft_text import DraftTexts
from vlm_server.prompt.media_item import MediaItem
from vlm_server.prompt.media_loader import MediaLoader
from vlm_server.prompt.messages import Attachment, Chat, Message, attachments, text_length
from vlm_server.prompt.normalise import normalised
from vlm_server.prompt.template import ChatTemplate
from vlm_server.prompt.template_check import check_coverage
from vlm_server.prompt.text import TextEncoder
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.prompt.unknown import UnknownNames
from vlm_server.settings.media import ProcessorOptions
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import RequestError, StartError
from vlm_server.types.request import Prompt

QWEN_MEDIA_TAGS = "<|vision_start|>", "<|vision_end|>"  # its templates put them around a marker


class PromptBuilder:
    def __init__(
        self,
        deployment: Deployment,
        settings: Settings,
        tokenizer: GuardedTokenizer,
        tokenizer_files: Checkpoint,
    ) -> None:
        self.chat_format = load_chat_format(deployment.architecture.chat_format)
        self.template = ChatTemplate(
            tokenizer_files, tokenizer, settings.default_chat_template_kwargs
        )
        self._model, self._max_model_len = deployment.architecture, deployment.limits.max_model_len
        self._settings, self._tokenizer = settings, tokenizer
        self._tokenizer_files = tokenizer_files
        generates = self._model.pooling is None
        self._max_prompt_len = self._max_model_len - generates  # an answer needs a token
        max_positions = self._model.decoder.max_positions
        self._text = TextEncoder(tokenizer, self._max_model_len, max_positions, generates)
        self._unknown = UnknownNames()
        self.media = media = MediaLoader(deployment, settings)
        self.draft_texts = DraftTexts(
            tokenizer, self._model.decoder.vocab_size, media.workers, media.reader.slow_threads
        )
        geometry = self._model.geometry
        placeholders = geometry.placeholders if geometry else ()
        self._placeholder_ids = set(map(tokenizer.special_id, placeholders))
        if None in self._placeholder_ids:
            raise StartError(f"the tokenizer lacks one of {', '.join(placeholders)}")
        if taken := {*placeholders} & {*settings.allowed_special_tokens}:
            raise StartError(f"allowed_special_tokens: {min(taken)} stands for an image or a video")
        tokenizer.allow(settings.allowed_special_tokens)
        markers = geometry.markers if geometry else {}
        self._markers = {kind: tokenizer.trust(marker) for kind, marker in markers.items()}
        self._any_marker = re.compile("|".join(map(re.escape, self._markers.values())) or "(?!)")

    def close(self) -> None:
        self.media.close()

    def with_template(self, source: str) -> "PromptBuilder":
        """Returns a builder with another chat template, which shares this one's workers."""
        builder, files = copy.copy(self), replace(self._tokenizer_files, template=source)
        defaults = self._settings.default_chat_template_kwargs
        builder.template = ChatTemplate(files, self._tokenizer, defaults)
        return builder

    async def from_chat(self, chat: Chat, budget: RequestBudget) -> TokenizedPrompt:
        messages = await asyncio.to_thread(self.normalised, chat)
        items = await self.media.load(attachments(messages), chat.media_options, budget)
        tokenized = await self.from_messages(messages, items, chat, budget)
        if messages[-1]["role"] == "user":
            return tokenized
        specials = await asyncio.to_thread(self._specials_after_query, messages, items, chat)
        return replace(tokenized, specials_after_query=specials)

    async def from_messages(
        self, messages: list[Message], items: list[MediaItem], chat: Chat, budget: RequestBudget
    ) -> TokenizedPrompt:
        """Renders normalised messages, whose attachments have been loaded as `items`."""
        render = partial(self._render, messages, items, chat)
        options = chat.param, chat.add_special_tokens, chat.must_fit
        token_ids = await self._text.encode(render, *options, budget)
        return await self._tokenized(token_ids, items, chat.cache_salt, chat.param)

    async def from_bare_text(
        self, text: str, chat: Chat, budget: RequestBudget, is_trusted: bool
    ) -> TokenizedPrompt:
        """Tokenizes text with a chat's options, but without its messages or the template."""
        self._text.check_characters(len(text), chat.param)
        render = partial(self._tokenizer.trust if is_trusted else str, text)
        options = chat.param, chat.add_special_tokens, chat.must_fit
        return TokenizedPrompt(await self._text.encode(render, *options, budget), chat.cache_salt)

    def markers(self, items: list[MediaItem]) -> str:
        """Returns the items' markers as text, for a message whose content must be a string."""
        is_qwen = self._tokenizer.special_id(QWEN_MEDIA_TAGS[0]) is not None
        start, end = map(self._tokenizer.trust, QWEN_MEDIA_TAGS) if is_qwen else ("", "")
        bare = (self._markers[item.kind].removeprefix(start).removesuffix(end) for item in items)
        return "".join(start + marker + end for marker in bare)

    async def from_text(
        self,
        text: str,
        budget: RequestBudget,
        media: Sequence[Attachment] = (),
        options: ProcessorOptions | None = None,
        cache_salt: str | None = None,
        add_special_tokens: bool = True,
        must_fit: bool = True,
    ) -> TokenizedPrompt:
        """Tokenizes raw text, and reads any special tokens in it as control tokens.

        With `media`, the text must contain one marker of its kind for each image and video.
        """
        self._text.check_characters(len(text), "prompt")
        items = await self.media.load(list(media), options or ProcessorOptions(), budget)
        if items:
            items = await asyncio.to_thread(self._in_marker_order, text, media, items)

        def render() -> str:
            return self._with_markup(self._tokenizer.trust(text), items)

        token_ids = await self._text.encode(render, "prompt", add_special_tokens, must_fit, budget)
        return await self._tokenized(token_ids, items, cache_salt, "prompt")

    def from_ids(self, token_ids: Sequence[int], cache_salt: str | None = None) -> TokenizedPrompt:
        self.check_ids(token_ids, "prompt")
        return TokenizedPrompt(list(token_ids), cache_salt)

    def check_ids(self, token_ids: Sequence[int], param: str) -> None:
        vocab_size = self._model.decoder.vocab_size
        if len(token_ids) and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
            raise RequestError(f"token ids must be from 0 to {vocab_size - 1}", param)

    def check_fits(self, tokenized: TokenizedPrompt, param: str) -> None:
        if (count := len(tokenized.token_ids)) > self._max_prompt_len:
            raise self._text.overflow(f"{count} tokens", param, count, bool(tokenized.media_items))
        if not tokenized.token_ids:
            raise RequestError("must not be empty", param)
        # A tokenizer may have more tokens than its model.
        self.check_ids(tokenized.token_ids, param)

    async def finish(self, tokenized: TokenizedPrompt, param: str, budget: RequestBudget) -> Prompt:
        """Checks that the prompt fits the context, and then decodes its media."""
        self.check_fits(tokenized, param)
        return await tokenized.finish(self._model, self.media.reader, budget)

    def normalised(self, chat: Chat) -> list[Message]:
        messages = normalised(chat, self._unknown)
        self._text.check_characters(text_length(messages), chat.param)
        return messages

    def _render(self, messages: list[Message], items: list[MediaItem], chat: Chat) -> str:
        """Renders the chat template. Raises if the template drops any of the chat's content."""

        def render(included: list[MediaItem]) -> tuple[list[Message], str]:
            converted = [_with_template_parts(each, included, self._markers) for each in messages]
            return converted, self.template.render(converted, chat)

        def has_markers(text: str, included: list[MediaItem]) -> bool:
            return self._any_marker.findall(text) == [self._markers[item.kind] for item in included]

        converted, text = render(items)
        if not has_markers(text, items):
            dropped = (item.param for item in items if not has_markers(render([item])[1], [item]))
            cause = "the model's chat template would drop this; send it in a user message"
            raise RequestError(cause, next(dropped, chat.param))
        self._text.check_characters(len(self._tokenizer.plain(text)), chat.param)
        check_coverage(converted, chat, self.template.render, self.chat_format.reasoning)
        return self._with_markup(text, items)

    def _specials_after_query(
        self, messages: list[Message], items: list[MediaItem], chat: Chat
    ) -> tuple[int, ...]:
        """Returns the template's special tokens that follow the last user message's content."""
        if not (queries := [n for n, each in enumerate(messages) if each["role"] == "user"]):
            return ()
        converted = [_with_template_parts(each, items, self._markers) for each in messages]
        text = self.template.text_after(queries[-1], converted, chat)
        return self._tokenizer.special_ids_in(text)

    def _in_marker_order(
        self, text: str, media: Sequence[Attachment], items: list[MediaItem]
    ) -> list[MediaItem]:
        """Interleaves images and videos as their markers stand in a raw prompt."""
        found = self._any_marker.findall(self._tokenizer.trust(text))
        # A model without a video marker uses the image marker for videos too.
        kinds = {each.param: each.kind if each.kind in self._markers else "image" for each in media}
        queues = {}
        for kind, marker in self._markers.items():
            same = [item for item in items if kinds[item.param] == kind]
            if (count := found.count(marker)) != len(same):
                raise RequestError(f"has {count} {kind} markers for {len(same)} {kind}s", "prompt")
            queues[marker] = iter(same)
        return [next(queues[marker]) for marker in found]

    def _with_markup(self, text: str, items: list[MediaItem]) -> str:
        """Replaces each media marker with its item's markup.

        This happens before tokenizing, because a newline in the markup can merge with the text
        beside it.
        """
        markups = (self._tokenizer.trust(item.layout.markup) for item in items)
        return self._any_marker.sub(lambda _: next(markups), text) if items else text

    async def _tokenized(
        self, token_ids: list[int], items: list[MediaItem], salt: str | None, param: str
    ) -> TokenizedPrompt:
        if not items:
            return TokenizedPrompt(token_ids, salt)
        return await asyncio.to_thread(self._expanded, token_ids, items, salt, param)

    def _expanded(
        self, unexpanded: list[int], items: list[MediaItem], salt: str | None, param: str
    ) -> TokenizedPrompt:
        """Repeats each placeholder once for each token of its view."""
        grids = (grid for item in items for grid in item.layout.grids)
        token_ids: list[int] = []
        offsets = []
        for token_id in unexpanded:
            if token_id not in self._placeholder_ids:
                token_ids.append(token_id)
            elif grid := next(grids, None):
                offsets.append(len(token_ids))
                token_ids += [token_id] * grid.tokens
            else:
                raise RequestError("has a placeholder token outside any marker", param)
        return TokenizedPrompt(token_ids, salt, tuple(items), tuple(offsets))


def _with_template_parts(
    message: Message, items: list[MediaItem], markers: dict[str, str]
) -> Message:
    """Replaces a message's attachments with the parts that the chat template expects."""
    if isinstance(message["content"], str):
        return message
    parts = []
    for part in message["content"]:
        if isinstance(part, Attachment):
            parts += [
                {"type": "text", "text": markers[item.kind]}
                if item.layout.as_text
                else {"type": item.kind}
                for item in items
                if item.param == part.param
            ]
        else:
            parts.append(part)
    return message | {"content": parts}
