"""A pydantic model that refuses unknown keys, and the wording of validation errors."""

import difflib
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ValidationError, model_validator


class StrictModel(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _all_known(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown_key_message(str(key), cls.model_fields))
        return given


def unknown_key_message(key: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(key, list(known), n=1, cutoff=0.5)
    return f"{key[:80]!r} is unknown" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


def first_validation_error(error: ValidationError) -> tuple[str, str]:
    """Returns the first error's path, such as `messages[2].content`, and message, but no value."""
    fault = error.errors(include_input=False, include_url=False)[0]
    # Leaves out the steps that pydantic adds: the member of a union that it tried, and "[key]".
    steps = [step for step in fault["loc"] if step != "str" and "[" not in str(step)]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return path.lstrip(".")[:200], fault["msg"].removeprefix("Value error, ")
