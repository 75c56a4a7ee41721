"""Argument types for argparse that several commands share."""

import argparse
import re

MAX_COUNT = 1_000_000


def count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_COUNT):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_COUNT}")
    return int(text)


def image_size(text: str, max_side: int = 8192) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)[xX\u00d7]([1-9]\d*)", text)
    if not match or max(map(int, match.groups())) > max_side:
        cause = f"is not a size such as 1024x768, with sides up to {max_side}"
        raise argparse.ArgumentTypeError(f"{text!r} {cause}")
    return int(match[1]), int(match[2])
