"""Computes the probability of each label as the start of an answer, for both clients.

A model may write "cat" as " Cat", and give the label as it was typed almost no probability. So each
label is scored in several spellings. A grammar forces a spelling's tokens, and the response's
logprobs are the model's own, from before the grammar.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vlm_server.api.client.media import Json

Tokens = tuple[int, ...]

MAX_CONCURRENCY = 8
TOP_LOGPROBS = 20  # the API's limit
MIN_PROBABILITY = 1e-12  # rounding can make a difference of probabilities zero or negative


class Score(NamedTuple):
    logprobs: list[float]  # one for each token of a spelling
    continuations: dict[int, float]  # probabilities of the next tokens that extend its last word


class Classification:
    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = list(labels)
        if isinstance(labels, str) or not all(isinstance(each, str) for each in self._labels):
            raise TypeError("the labels come first, as a list of strings")
        if not self._labels or not all(map(str.strip, self._labels)):
            raise ValueError("there must be labels, and none may be blank")
        if len(set(self._labels)) < len(self._labels):
            raise ValueError("a label is given twice")
        self._spellings = {label: _spellings(label) for label in self._labels}
        # For each spelling's tokens, the labels that can be spelled so, and their distances.
        self._candidates: dict[Tokens, dict[str, int]] = {}

    @property
    def texts(self) -> list[str]:
        """The texts that must be tokenized."""
        spellings = (text for each in self._spellings.values() for text in each)
        return list(dict.fromkeys([" ", *spellings]))

    def requests(self, chat: Json, token_ids: Sequence[Sequence[int]]) -> list[Json]:
        """Returns a request for each spelling, given the token ids of `texts`."""
        tokens = dict(zip(self.texts, map(tuple, token_ids), strict=True))
        for label, spellings in self._spellings.items():
            for text, distance in reversed(spellings.items()):
                self._candidates.setdefault(tokens[text], {})[label] = distance
        fixed = {
            **dict.fromkeys(("max_tokens", "max_completion_tokens", "stop", "response_format")),
            "n": 1,
            "temperature": 0,
            "reasoning_effort": "none",
            "logprobs": True,
            "top_logprobs": TOP_LOGPROBS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            # The server allows a space before any grammar, and it would change the context.
            "logit_bias": dict.fromkeys(map(str, tokens[" "]), -100),
        }
        grammars = ("start: " + " ".join(f"<[{n}]>" for n in each) for each in self._candidates)
        return [chat | fixed | {"structured_outputs": {"grammar": each}} for each in grammars]

    def probabilities(self, replies: Sequence[Json]) -> dict[str, float]:
        """Returns the labels' probabilities, which add up to 1, from the replies to `requests`."""
        scores = dict(zip(self._candidates, map(_score, self._candidates, replies), strict=True))
        logprobs: dict[Tokens, float] = {}
        for tokens in sorted(scores, key=len, reverse=True):
            score = scores[tokens]
            # An answer that goes on to "category", or to the label "cat food", is not "cat".
            continued = sum(score.continuations.values()) + sum(
                math.exp(logprob - sum(scores[longer].logprobs[: len(tokens)]))
                for longer, logprob in logprobs.items()
                if longer[: len(tokens)] == tokens
                and longer[len(tokens)] not in score.continuations
            )
            logprobs[tokens] = sum(score.logprobs) + math.log(max(1 - continued, MIN_PROBABILITY))
        weights, highest = dict.fromkeys(self._labels, 0.0), max(logprobs.values())
        # A spelling counts for the labels that are nearest to it.
        for tokens, distances in self._candidates.items():
            nearest = [each for each in distances if distances[each] == min(distances.values())]
            for label in nearest:
                weights[label] += math.exp(logprobs[tokens] - highest) / len(nearest)
        total = sum(weights.values())
        return {label: weight / total for label, weight in weights.items()}


def tokenize_request(model: str, text: str) -> Json:
    return {"model": model, "prompt": text, "add_special_tokens": False}


def _spellings(label: str) -> dict[str, int]:
    """Maps a label's spellings to their distances from it, the nearest first.

    A change of the leading space adds 1 to the distance, and a change of case adds 2.
    """
    bare = label.strip()
    recased = bare.lower(), bare.capitalize(), bare[0].upper() + bare[1:], bare.title()
    spaces = (" ", "") if label[0].isspace() else ("", " ")
    distances: dict[str, int] = {}
    for case_distance, texts in (0, [bare]), (2, recased):
        for space_distance, space in enumerate(spaces):
            for text in texts:
                distances.setdefault(space + text, case_distance + space_distance)
    return distances


def _score(tokens: Tokens, reply: Json) -> Score:
    """Reads a reply that ends in the forced tokens and a stop token."""
    choice = reply["choices"][0]
    if choice["finish_reason"] == "length":
        raise ValueError("the context has no room for the label after the prompt")
    if tuple(choice["token_ids"][-len(tokens) - 1 : -1]) != tokens:
        raise ValueError("a label holds a special token that ends the answer")
    *rows, after = choice["logprobs"]["content"][-len(tokens) - 1 :]
    ends_in_word = _is_word_character(_text(b for row in rows for b in row["bytes"])[-1:])
    continuations = {
        int(each["token"].removeprefix("token_id:")): math.exp(each["logprob"])
        for each in after["top_logprobs"]
        if ends_in_word and _is_word_character(_text(each["bytes"])[:1])
    }
    return Score([row["logprob"] for row in rows], continuations)


def _text(data: Iterable[int]) -> str:
    return bytes(data).decode(errors="replace")


def _is_word_character(character: str) -> bool:
    """Letters without case do not count, since many such scripts put no spaces between words."""
    return character.isdigit() or character.lower() != character.upper()
