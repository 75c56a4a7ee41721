"""Reads LLM's prompts in the forms that vLLM takes: a string, token ids or a dict."""

import operator
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from vlm_server.llm.media import read_media
from vlm_server.prompt.budget import RequestBudget
from vlm_server.prompt.builder import PromptBuilder
from vlm_server.prompt.tokenized import TokenizedPrompt
from vlm_server.settings.keys import unknown_key_message
from vlm_server.types.errors import RequestError

PromptInput = str | list[int] | Mapping[str, Any]
KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")


def listed(given: PromptInput | Iterable[PromptInput]) -> list[Any]:
    """Returns a list of prompts. A flat list of token ids is one prompt."""
    many = [given] if isinstance(given, str | Mapping) else list(given)
    return [many] if many and isinstance(many[0], Integral) else many


def text_of(given: PromptInput) -> str | None:
    text = given.get("prompt") if isinstance(given, Mapping) else given
    return text if isinstance(text, str) else None


async def tokenize_prompt(
    given: PromptInput, builder: PromptBuilder, budget: RequestBudget
) -> TokenizedPrompt:
    key = "prompt" if isinstance(given, str) else "prompt_token_ids"
    fields: Mapping[str, Any] = given if isinstance(given, Mapping) else {key: given}
    if unknown_keys := fields.keys() - KEYS:
        raise RequestError(unknown_key_message(min(unknown_keys), KEYS), "prompt")
    data, salt = fields.get("multi_modal_data") or {}, fields.get("cache_salt")
    media, options = read_media(data, fields.get("mm_processor_kwargs"))
    if "prompt_token_ids" in fields and not media:
        return builder.from_ids(_token_ids(fields["prompt_token_ids"]), salt)
    if not isinstance(text := fields.get("prompt"), str):
        raise RequestError("needs the key 'prompt', or 'prompt_token_ids' and no media", "prompt")
    return await builder.from_text(text, budget, media, options, salt)


def _token_ids(given: Any) -> list[int]:
    """Converts a list, an array or a tensor to a list of ints."""
    try:
        return list(map(operator.index, given))
    except TypeError:
        raise RequestError("must be a string, a dict or a list of token ids", "prompt") from None
