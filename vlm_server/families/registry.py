"""Finds a checkpoint's family by its `model_type`."""

from vlm_server.families import qwen3_vl, qwen3_vl_moe, smolvlm, text
from vlm_server.families.architecture import Architecture
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.types.errors import StartError

FAMILIES = {
    "qwen3_vl": qwen3_vl.describe,
    "qwen3_vl_moe": qwen3_vl_moe.describe,
    "idefics3": smolvlm.describe,
    "smolvlm": smolvlm.describe,
    "qwen3": text.describe,
    "llama": text.describe,
}


def describe(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.json("config.json")
    if config.get("quantization_config"):
        raise StartError(f"{checkpoint.folder} is quantised, which is not supported")
    if not isinstance(model_type := config.get("model_type"), str) or model_type not in FAMILIES:
        raise StartError(f"model type {model_type!r} is not one of: {', '.join(FAMILIES)}")
    try:
        return FAMILIES[model_type](checkpoint)
    except KeyError as error:
        raise StartError(f"the configs in {checkpoint.folder} lack the key {error}") from error
    except ValueError as error:
        raise StartError(str(error)) from error
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartError(f"a value in {checkpoint.folder}'s configs is wrong: {error}") from error
