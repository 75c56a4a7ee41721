"""Builds a prompt from a chat. Tokens are counted, and the chat refused, before any resizing."""

import hashlib
from collections.abc import Iterator

import numpy as np

from vlm_server.encoders import patches
from vlm_server.encoders.geometry import Layout
from vlm_server.families.deployment import Deployment
from vlm_server.prompt.images import Picture
from vlm_server.prompt.template import ChatTemplate, Message
from vlm_server.prompt.tokenizer import GuardedTokenizer
from vlm_server.text_decoder.positions import prompt_positions
from vlm_server.types.errors import RequestError, StartError
from vlm_server.types.request import Prompt, Span

# Longer text is refused without tokenising it. Prose has about four.
MAX_CHARACTERS_PER_TOKEN = 64


class PromptBuilder:
    def __init__(self, deployment: Deployment, tokenizer: GuardedTokenizer) -> None:
        self._model = deployment.architecture
        self._context = deployment.limits.context
        self._max_images = deployment.max_images
        self._tokenizer = tokenizer
        self._template = ChatTemplate(deployment.checkpoint, tokenizer.trust)
        placeholder = self._model.geometry.placeholder
        if (placeholder_id := tokenizer.special_id(placeholder)) is None:
            raise StartError(f"the tokenizer has no special token {placeholder}")
        self._placeholder, self._placeholder_id = tokenizer.trust(placeholder), placeholder_id

    def build(self, messages: list[Message], cache_salt: str | None = None) -> Prompt:
        """`messages` are in OpenAI's shape."""
        messages, urls = _lift_images(messages)
        if len(urls) > self._max_images:
            cause = (
                f"{len(urls)} images, and this server takes at most {self._max_images} a request"
            )
            raise RequestError(cause, "messages")
        texts = self._texts_around_images(messages, len(urls))
        if sum(map(len, texts)) > self._context * MAX_CHARACTERS_PER_TOKEN:
            raise self._overflow(f"{sum(map(len, texts))} characters")
        pictures = [Picture(url, param) for param, url in urls.items()]
        layouts = [self._layout(picture) for picture in pictures]
        token_ids, offsets = self._tokenise(texts, layouts)
        if len(token_ids) >= self._context:
            raise self._overflow(f"{len(token_ids)} tokens")

        salt = hashlib.sha256((cache_salt or "").encode(errors="surrogatepass")).digest()
        spans = tuple(self._spans(pictures, layouts, iter(offsets), salt))
        planar = spans if self._model.decoder.mrope_sections else ()
        positions = prompt_positions(len(token_ids), ((s.offset, *s.grid.merged) for s in planar))
        return Prompt(np.array(token_ids, np.int32), positions, spans, salt)

    def _texts_around_images(self, messages: list[Message], images: int) -> list[str]:
        texts = self._template.render(messages).split(self._placeholder)
        if len(texts) != images + 1:
            raise RequestError(
                f"the model's chat template shows {len(texts) - 1} of the {images} images; "
                "send images in user messages",
                "messages",
            )
        return texts

    def _layout(self, picture: Picture) -> Layout:
        try:
            return self._model.geometry.layout(*picture.size)
        except ValueError as error:
            raise RequestError(str(error), picture.param) from error

    def _tokenise(self, texts: list[str], layouts: list[Layout]) -> tuple[list[int], list[int]]:
        """The prompt's token ids, and the offset of each view among them."""
        markups = [self._tokenizer.trust(layout.markup) for layout in layouts]
        text = "".join(text + markup for text, markup in zip(texts, [*markups, ""], strict=True))
        grids = (grid for layout in layouts for grid in layout.grids)
        token_ids: list[int] = []
        offsets = []
        for token_id in self._tokenizer.encode(text):
            if token_id == self._placeholder_id:
                offsets.append(len(token_ids))
                token_ids += [token_id] * next(grids).tokens
            else:
                token_ids.append(token_id)
        return token_ids, offsets

    def _spans(
        self, pictures: list[Picture], layouts: list[Layout], offsets: Iterator[int], salt: bytes
    ) -> Iterator[Span]:
        for picture, layout in zip(pictures, layouts, strict=True):
            views = self._model.geometry.views(picture.pixels(), layout)
            for view, grid in zip(views, layout.grids, strict=True):
                pixels = np.ascontiguousarray(
                    patches.cut(view, grid, self._model.vision.patch_size)
                )
                digest = hashlib.sha256(salt + repr(grid).encode())
                digest.update(pixels.data)
                yield Span(next(offsets), grid, digest.digest(), pixels)

    def _overflow(self, size: str) -> RequestError:
        # Client frameworks match this opening and this code.
        return RequestError(
            f"This model's maximum context length is {self._context} tokens, with at least one "
            f"for the answer. The messages hold {size}.",
            "messages",
            "context_length_exceeded",
        )


def _lift_images(messages: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """The messages as templates expect them, and each image's URL by its place in the request."""
    lifted, urls = [], {}
    for number, message in enumerate(messages):
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = list(content)
            for index, part in enumerate(content):
                if part["type"] == "image_url":
                    urls[f"messages[{number}].content[{index}]"] = part["image_url"]["url"]
                    content[index] = {"type": "image"}
        role = "system" if message["role"] == "developer" else message["role"]
        lifted.append(message | {"role": role, "content": content})
    return lifted, urls
