"""What a checkpoint says about generating with it."""

from typing import Any

from vlm_server.families.checkpoint import Checkpoint

SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.json("generation_config.json", optional=True)
    defaults = {key: config[key] for key in SAMPLING_KEYS if config.get(key) is not None}
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})


def end_token_ids(checkpoint: Checkpoint) -> frozenset[int]:
    model = checkpoint.json("config.json")
    generation = checkpoint.json("generation_config.json", optional=True)
    for config in (generation, model, model.get("text_config", {})):
        if (ids := config.get("eos_token_id")) is not None:
            return frozenset(ids if isinstance(ids, list) else [ids])
    return frozenset()
