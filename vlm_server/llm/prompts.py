"""Reads prompts in the shapes that vLLM takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from pydantic import ValidationError

from vlm_server.prompt.builder import PromptBuilder
from vlm_server.prompt.draft import Draft
from vlm_server.prompt.messages import Attachment
from vlm_server.settings.keys import first_fault, unknown
from vlm_server.settings.settings import ProcessorOptions
from vlm_server.types.errors import RequestError

PromptInput = str | Mapping[str, Any]
KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")


async def draft_of(given: PromptInput, builder: PromptBuilder) -> Draft:
    fields: Any = {"prompt": given} if isinstance(given, str) else given
    if not isinstance(fields, Mapping):
        raise RequestError("must be a string or a dict", "prompt")
    if strangers := fields.keys() - KEYS:
        raise RequestError(unknown(min(strangers), KEYS), "prompt")
    images, salt = _images(fields.get("multi_modal_data") or {}), fields.get("cache_salt")
    if "prompt_token_ids" in fields and not images:
        return builder.from_ids(fields["prompt_token_ids"], salt)
    if not isinstance(text := fields.get("prompt"), str):
        raise RequestError("needs the key 'prompt', or 'prompt_token_ids' and no images", "prompt")
    return await builder.from_text(
        text, images, media_options(fields.get("mm_processor_kwargs")), salt
    )


def media_options(given: Any) -> ProcessorOptions:
    try:
        return ProcessorOptions.model_validate(given or {})
    except ValidationError as error:
        raise RequestError(
            ": ".join(filter(None, first_fault(error))), "mm_processor_kwargs"
        ) from None


def _images(data: Mapping[str, Any]) -> list[Attachment]:
    if data.keys() - {"image"}:
        raise RequestError("takes only 'image'; send a video through chat", "multi_modal_data")
    given = data.get("image")
    images = given if isinstance(given, list | tuple) else [] if given is None else [given]
    attachments = []
    for number, image in enumerate(images):
        param = f"multi_modal_data.image[{number}]"
        source = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        if not isinstance(source, Image.Image | bytes | str):
            raise RequestError("must be a Pillow image, an array, a file's bytes or a URL", param)
        if isinstance(source, Image.Image):
            source.load()  # several prompts may share it, and loading is not thread-safe
        attachments.append(Attachment(param, "image", source))
    return attachments
