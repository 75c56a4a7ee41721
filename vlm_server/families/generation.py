"""What a checkpoint says about generating with it."""

from typing import Any

from vlm_server.families.checkpoint import Checkpoint

SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.json("generation_config.json", optional=True)
    defaults = {key: config[key] for key in SAMPLING_KEYS if config.get(key) is not None}
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})


def end_token_ids(checkpoint: Checkpoint, tokenizers_own: int | None) -> frozenset[int]:
    model = checkpoint.json("config.json")
    configs = (
        checkpoint.json("generation_config.json", optional=True),
        model,
        model.get("text_config", {}),
    )
    given: Any = next((c["eos_token_id"] for c in configs if c.get("eos_token_id") is not None), [])
    ids = [*(given if isinstance(given, list) else [given]), tokenizers_own]
    return frozenset(token_id for token_id in ids if token_id is not None)
