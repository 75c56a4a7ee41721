"""Builds prompts from chats, raw text or token ids. Nothing slow runs on the event loop."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from vlm_server.families.checkpoint import Checkpoint
from vlm_server.planning.deployment import Deployment
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.coverage import check_coverage
from vlm_server.prompt.layout import check_counts, is_slow, lay_out, with_detected_kind
from vlm_server.prompt.media import sources
from vlm_server.prompt.media_item import MediaItem
from vlm_server.prompt.messages import Attachment, Chat, Message, attachments, text_length
from vlm_server.prompt.normalise import normalised
from vlm_server.prompt.pixels import MIN_IMAGE_BUDGET, PixelReader
from vlm_server.prompt.stills import is_parsed_in_worker
from vlm_server.prompt.template import ChatTemplate
from vlm_server.prompt.text import TextEncoder
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.prompt.unknown import UnknownNames
from vlm_server.prompt.workers import WorkerPool
from vlm_server.settings.media import ProcessorOptions
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import RequestError, StartError
from vlm_server.types.request import Prompt

IDLE_WORKER_BYTES = 256 << 20


class PromptBuilder:
    def __init__(
        self,
        deployment: Deployment,
        settings: Settings,
        tokenizer: GuardedTokenizer,
        tokenizer_files: Checkpoint,
    ) -> None:
        self.template = ChatTemplate(tokenizer_files, tokenizer)
        self._model, self._context = deployment.architecture, deployment.limits.max_model_len
        self._settings, self._tokenizer = settings, tokenizer
        self._text = TextEncoder(tokenizer, self._context)
        self._large_urls = ThreadPoolExecutor(1, "large-urls")
        self._unknown = UnknownNames()
        decode_bytes = max(settings.queued_bytes, MIN_IMAGE_BUDGET)
        self._renderers = WorkerPool(memory_bytes=IDLE_WORKER_BYTES + decode_bytes)
        self._reader = PixelReader(self._model.vision.patch_size if self._model.vision else 0)
        geometry = self._model.geometry
        placeholders = geometry.placeholders if geometry else ()
        self._placeholder_ids = set(map(tokenizer.special_id, placeholders))
        if None in self._placeholder_ids:
            raise StartError(f"the tokenizer lacks one of {', '.join(placeholders)}")
        markers = geometry.markers if geometry else {}
        self._markers = {kind: tokenizer.trust(marker) for kind, marker in markers.items()}
        self._any_marker = re.compile("|".join(map(re.escape, self._markers.values())) or "(?!)")

    def close(self) -> None:
        self._renderers.close()

    async def from_chat(self, chat: Chat) -> TokenizedPrompt:
        messages = await asyncio.to_thread(self._normalised, chat)
        figures = await self._figures(attachments(messages), chat.media_options, chat.budget)
        text = await asyncio.to_thread(self._render, messages, figures, chat)
        token_ids = await self._text.encode(text, chat.param, False, chat.must_fit, chat.budget)
        draft = await self._draft(token_ids, figures, chat.cache_salt, chat.param)
        return replace(draft, budget=chat.budget)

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
        """Special tokens in raw text are control tokens, and each marker stands for one medium."""
        self._text.check_characters(len(text), "prompt")
        figures = await self._figures(list(media), options or ProcessorOptions(), budget)

        def marked_up() -> str:
            trusted = self._tokenizer.trust(text)
            if figures and (markers := len(self._any_marker.findall(trusted))) != len(figures):
                raise RequestError(
                    f"has {markers} image markers for {len(figures)} images", "prompt"
                )
            return self._with_markup(trusted, figures)

        trusted = await asyncio.to_thread(marked_up)
        token_ids = await self._text.encode(trusted, "prompt", add_special_tokens, must_fit, budget)
        return await self._draft(token_ids, figures, cache_salt, "prompt")

    def from_ids(self, token_ids: Sequence[int], cache_salt: str | None = None) -> TokenizedPrompt:
        self.check_ids(token_ids, "prompt")
        return TokenizedPrompt(list(token_ids), cache_salt)

    def check_ids(self, token_ids: Sequence[int], param: str) -> None:
        vocab_size = self._model.decoder.vocab_size
        if len(token_ids) and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
            raise RequestError(f"token ids must be from 0 to {vocab_size - 1}", param)

    def check_fits(self, draft: TokenizedPrompt, param: str) -> None:
        if len(draft.token_ids) >= self._context:
            raise self._text.overflow(f"{len(draft.token_ids)} tokens", param)
        if not draft.token_ids:
            raise RequestError("must not be empty", param)
        self.check_ids(draft.token_ids, param)  # a tokenizer may have more tokens than its model

    async def finish(self, draft: TokenizedPrompt, param: str) -> Prompt:
        self.check_fits(draft, param)
        return await draft.finish(self._model, self._reader)

    def _normalised(self, chat: Chat) -> list[Message]:
        messages = normalised(chat, self._unknown)
        self._text.check_characters(text_length(messages), chat.param)
        return messages

    async def _figures(
        self, media: list[Attachment], options: ProcessorOptions, budget: RequestBudget
    ) -> list[MediaItem]:
        if not media:
            return []
        if self._model.geometry is None:
            raise RequestError("this is a text model, and takes no images or video", media[0].param)
        limits = self._settings.limit_mm_per_prompt
        check_counts(media, limits)
        loaded = await sources.load(media, self._settings, budget, self._large_urls)
        loaded = await asyncio.to_thread(list, map(with_detected_kind, loaded))
        check_counts(loaded, limits)
        work = partial(lay_out, loaded, self._model.geometry, options, limits, self._context)
        return await asyncio.get_running_loop().run_in_executor(
            self._threads_for(loaded), work, self._renderers, budget
        )

    def _threads_for(self, media: list[Attachment]) -> Executor | None:
        """Headers that may take long are kept off the default threads, which text needs."""
        if any(map(is_slow, media)):
            return self._reader.slow_threads
        return self._reader.quick_threads if any(map(is_parsed_in_worker, media)) else None

    def _render(self, messages: list[Message], figures: list[MediaItem], chat: Chat) -> str:
        def render(shown: list[MediaItem]) -> tuple[str, bool]:
            text = self.template.render([_showing(m, shown, self._markers) for m in messages], chat)
            return text, self._any_marker.findall(text) == [self._markers[f.kind] for f in shown]

        text, complete = render(figures)
        if not complete:
            lost = next((f.param for f in figures if not render([f])[1]), chat.param)
            cause = "the model's chat template would drop this; send it in a user message"
            raise RequestError(cause, lost)
        self._text.check_characters(len(self._tokenizer.plain(text)), chat.param)
        shown = [_showing(message, figures, self._markers) for message in messages]
        check_coverage(shown, chat, self.template.render)
        return self._with_markup(text, figures)

    def _with_markup(self, text: str, figures: list[MediaItem]) -> str:
        """The markup is tokenised with the text around it, since their newlines can merge."""
        markups = (self._tokenizer.trust(figure.layout.markup) for figure in figures)
        return self._any_marker.sub(lambda _: next(markups), text) if figures else text

    async def _draft(
        self, token_ids: list[int], figures: list[MediaItem], salt: str | None, param: str
    ) -> TokenizedPrompt:
        if not figures:
            return TokenizedPrompt(token_ids, salt)
        return await asyncio.to_thread(self._expanded, token_ids, figures, salt, param)

    def _expanded(
        self, unexpanded: list[int], figures: list[MediaItem], salt: str | None, param: str
    ) -> TokenizedPrompt:
        """Repeats each placeholder once for each token of its view."""
        grids = (grid for figure in figures for grid in figure.layout.grids)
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
        return TokenizedPrompt(token_ids, salt, tuple(figures), tuple(offsets))


def _showing(message: Message, figures: list[MediaItem], markers: dict[str, str]) -> Message:
    """With a template's part for each of the figures that stem from its attachments."""
    if isinstance(message["content"], str):
        return message
    parts = []
    for part in message["content"]:
        if isinstance(part, Attachment):
            parts += [
                {"type": "text", "text": markers[f.kind]} if f.layout.as_text else {"type": f.kind}
                for f in figures
                if f.param == part.param
            ]
        else:
            parts.append(part)
    return message | {"content": parts}
