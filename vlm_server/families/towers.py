"""Reads the settings that vision towers and their processors share, as transformers does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL.Image import Resampling

from vlm_server.encoders.config import MlpActivation, Normalization

ACTIVATIONS: dict[str, MlpActivation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
HALVES = Normalization((0.5,) * 3, (0.5,) * 3)
OPENAI_CLIP = Normalization(
    (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
)
QWEN_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}


def qwen_tower_config(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Returns a Qwen tower's `vision_config`, with its defaults and with aliases resolved."""
    tower: dict[str, Any] = defaults | config["vision_config"]
    return tower | {key: tower[alias] for alias, key in QWEN_ALIASES.items() if alias in tower}


def check_qwen_processors(
    tower: dict[str, Any], images: dict[str, Any], videos: dict[str, Any]
) -> None:
    """Refuses processor settings that `DynamicResolution` does not follow."""
    for kind, processor in ("image", images), ("video", videos):
        require(
            processor,
            f"the {kind} processor's config",
            do_resize=True,
            resample=Resampling.BICUBIC.value,
            patch_size=tower["patch_size"],
            merge_size=tower["spatial_merge_size"],
            temporal_patch_size=tower["temporal_patch_size"],
        )


def activation(tower: dict[str, Any]) -> MlpActivation:
    if (name := tower.get("hidden_act", "gelu_pytorch_tanh")) not in ACTIVATIONS:
        raise ValueError(f"hidden_act {name!r} in vision_config is not supported")
    return ACTIVATIONS[name]


def require(config: dict[str, Any], where: str, **supported: object) -> None:
    """Refuses a key that is set to any value but the supported one."""
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise ValueError(f"{key} is {config[key]!r} in {where}; only {value!r} is supported")


def normalization(processor: dict[str, Any], default: Normalization) -> Normalization:
    """Combines a processor's rescaling and normalizing into one step, for pixels from 0 to 1."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    mean = processor.get("image_mean", default.mean)
    std = processor.get("image_std", default.std)
    if not processor.get("do_normalize", True):
        mean, std = 0, 1
    if not factor or not np.all(std):
        raise ValueError("the processor's rescale_factor and image_std must not be 0 or null")

    def per_channel(key: str, values: float | Sequence[float] | None) -> tuple[float, ...]:
        if values is None or np.shape(values) not in ((), (3,)):
            raise ValueError(f"the processor's {key} must be one number or three")
        return tuple((np.broadcast_to(values, 3) / (255 * factor)).tolist())

    return Normalization(per_channel("image_mean", mean), per_channel("image_std", std))
