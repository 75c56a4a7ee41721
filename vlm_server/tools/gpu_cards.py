"""The GPUs that `plan` can assume on a machine that does not have them."""

import re

from vlm_server.settings.hardware import FIRST_WITH_BFLOAT16, GpuInfo

# About the GiB that CUDA reports, which is less than the size that a card is sold with.
GIB_BY_CARD = {
    "L4": 22.0,
    "A10G": 22.0,
    "RTX3090": 23.5,
    "RTX4090": 23.5,
    "RTX5090": 31.3,
    "A100-40GB": 39.4,
    "L40S": 44.3,
    "A100-80GB": 79.1,
    "H100": 79.1,
    "H200": 139.7,
}
DEFAULT_CARD = "H100"


def card(text: str) -> GpuInfo:
    """Returns the card of this name, or one with this much memory, such as 47.5GiB."""
    name = text.upper().replace(" ", "")
    if name in GIB_BY_CARD:
        return GpuInfo(int(GIB_BY_CARD[name] * 2**30), FIRST_WITH_BFLOAT16, name)
    if size := re.fullmatch(r"([1-9]\d{0,3}(\.\d+)?)GIB", name):
        return GpuInfo(int(float(size[1]) * 2**30), FIRST_WITH_BFLOAT16)
    raise ValueError(f"{text!r} is not a size such as 47.5GiB, nor one of {', '.join(GIB_BY_CARD)}")
