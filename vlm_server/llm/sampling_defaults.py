"""The sampling parameters that the model and the settings give to requests."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_server.families import generation
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.settings.keys import unknown_keys_message
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import RequestError, StartError
from vlm_server.types.sampling import SamplingParams


class SamplingDefaults:
    def __init__(self, settings: Settings, model: Checkpoint) -> None:
        source, overrides = settings.generation_config, settings.override_generation_config
        if unknown := [key for key in overrides if key not in generation.KNOWN_KEYS]:
            message = unknown_keys_message(unknown, generation.KNOWN_KEYS)
            raise StartError(f"override_generation_config: {message}")
        is_folder = source not in ("auto", "vllm")
        files = Checkpoint(Path(source).expanduser()) if is_folder else model
        saved = files.json(generation.FILE, optional=not is_folder)
        self.config = saved | overrides  # its end tokens count even if the source is vllm
        config = {} if source == "vllm" else dict(saved)
        if "temperature" in overrides:
            config.pop("do_sample", None)
        self.values: dict[str, Any] = generation.sampling_defaults(config | overrides)
        try:
            SamplingParams(**self.values)
        except (RequestError, TypeError) as error:
            raise StartError(
                f"a default sampling parameter is wrong ({error}); correct it in "
                f"{generation.FILE} or --override-generation-config"
            ) from None
        # As in vLLM, the model's own max_new_tokens is a default, and the operator's is a limit.
        self._is_limit = is_folder or "max_new_tokens" in overrides
        self._seeds = None if settings.seed is None else random.Random(settings.seed)

    def served(self, sampling: SamplingParams) -> SamplingParams:
        """Applies max_new_tokens and the server's seed to an HTTP request's parameters."""
        if default := self.values.get("max_tokens"):
            asked = sampling.max_tokens or default
            sampling = replace(
                sampling, max_tokens=min(asked, default) if self._is_limit else asked
            )
        return self.seeded(sampling)

    def seeded(self, sampling: SamplingParams) -> SamplingParams:
        if self._seeds is None or sampling.seed is not None:
            return sampling
        return replace(sampling, seed=self._seeds.getrandbits(64))
