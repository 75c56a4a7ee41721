"""Chooses one of the loaded LoRA adapters for an offline request."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vlm_server.settings.adapters import LoraModule
from vlm_server.types.errors import RequestError


class LoRARequest(NamedTuple):
    """Names an adapter as in vLLM. It is looked up by its path if it has one, else by its name."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | Path = ""


LoraChoice = LoRARequest | str | None
Adapters = LoraChoice | list[LoraChoice]


def adapter_number(choice: LoraChoice, loaded: Sequence[LoraModule]) -> int:
    """Returns the adapter's position in `loaded`, counted from 1, or 0 for the base model."""
    if choice is None:
        return 0
    name, _, path = LoRARequest(choice) if isinstance(choice, str) else choice
    for number, module in enumerate(loaded, 1):
        if _resolved(module.path) == _resolved(path) if path else module.name == name:
            return number
    raise RequestError(
        f"adapters are loaded at the start: give LLM lora_modules=['{name}={path or 'PATH'}']",
        "lora_request",
    )


def adapter_numbers(given: Adapters, num_prompts: int, loaded: Sequence[LoraModule]) -> list[int]:
    """Returns each prompt's adapter, from one choice for all or a list of them."""
    choices = given if isinstance(given, list) else [given] * num_prompts
    if len(choices) != num_prompts:
        raise RequestError(f"has {len(choices)} items for {num_prompts} prompts", "lora_request")
    return [adapter_number(choice, loaded) for choice in choices]


def _resolved(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()
