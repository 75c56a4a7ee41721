"""Separates the values of --api-key from the model, and keeps keys out of error messages."""

import os
import re
from itertools import islice, takewhile

from vlm_server.types.errors import StartError

FLAG = re.compile(r"--[a-z_-]+(=.*)?|-[a-z]{1,2}", re.DOTALL)
KEY_FLAG = re.compile(r"--api[-_]key(=.*)?", re.DOTALL)
KEY_FLAG_WITH_VALUE = re.compile(r"\s*--api[-_]key[^\w=-]")
HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
HIDDEN = "<a word after --api-key>"


def refuse_joined_key(words: list[str]) -> None:
    """Refuses "--api-key KEY" as one argument, which argparse would take for the model."""
    if any(map(KEY_FLAG_WITH_VALUE.match, words)):
        raise StartError("--api-key and its value must be two arguments, or be joined by =")


def split_off_model(
    words: list[str], named: str | None, has_fallback: bool
) -> tuple[list[str], str | None]:
    """Splits the words after --api-key into the keys and the model.

    `named` is the model given elsewhere on the command line. `has_fallback` says whether a config
    file or an environment variable names one.
    """
    *keys, last = words
    if not keys and not named and is_model(last):  # as from `--api-key $UNSET MODEL`
        raise StartError("--api-key is followed by a model and no key; name the model before it")
    if not keys or named not in (None, last):
        return words, named
    if named or is_model(last):
        return keys, last
    if has_fallback and not last.startswith(("/", "./", "../", "~")):
        return words, None
    raise StartError(
        "the last word after --api-key is neither a folder nor a Hugging Face model name; "
        "if it is one more key, name the model before --api-key"
    )


def is_model(word: str) -> bool:
    # os.path is used because Path.is_dir raises on a word that is too long for a file name.
    return bool(HUB_NAME.fullmatch(word)) or os.path.isdir(os.path.expanduser(word))  # noqa: PTH111, PTH112


def hide_keys(message: str, words: list[str]) -> str:
    """Removes from an error message any word that may be an API key.

    A second key can be mistaken for a model, a file or a flag, which the message then quotes.
    """
    for index, word in enumerate(words):
        if not KEY_FLAG.fullmatch(word):
            continue
        following = takewhile(lambda later: not FLAG.fullmatch(later), words[index + 1 :])
        # The first key cannot be mistaken for anything else. After "=", it is in the flag's word.
        for suspect in islice(following, 0 if "=" in word else 1, None):
            if not os.path.exists(suspect):  # noqa: PTH110  (Path.exists raises on a long word)
                # A message may quote only the start of a word, so that start is hidden too.
                start = suspect.partition("=")[0][:80] or suspect
                pattern = rf"(?<![\w-])(?:{re.escape(suspect)}|{re.escape(start)})(?![\w-])"
                message = re.sub(pattern, HIDDEN, message)
    return message
