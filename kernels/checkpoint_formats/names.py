"""Corrects tensor names that were saved wrongly, without torch."""

import re

# transformers 5.4 and 5.5 save Qwen3.5 with `language_model.` once more before the tower's names,
# and at first twice more before the decoder's.
EXTRA_PREFIXES = re.compile(r"^model\.(?:language_model\.)+(?=language_model\.|visual\.)")


def usual_name(stored: str) -> str:
    return EXTRA_PREFIXES.sub("model.", stored)
