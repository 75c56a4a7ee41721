"""An answer in OpenAI's shape, whole or as chunks."""

import time
import uuid
from typing import Any

from vlm_server.output.answer import Logprob, Piece, Usage

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ChatReply:
    def __init__(self, model: str) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, pieces: list[Piece]) -> Json:
        message = {"role": "assistant", "content": "".join(piece.text for piece in pieces)}
        choices = [_choice(pieces) | {"message": message}]
        usage = usage_json(pieces[-1].usage)
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage}

    def opening(self) -> Json:
        return self._chunk([_choice([]) | {"delta": {"role": "assistant", "content": ""}}])

    def delta(self, piece: Piece) -> Json:
        return self._chunk([_choice([piece]) | {"delta": {"content": piece.text}}])

    def closing(self, usage: Usage) -> Json:
        return self._chunk([]) | {"usage": usage_json(usage)}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
            "text_tokens": usage.prompt_tokens - usage.image_tokens,
        },
    }


def _choice(pieces: list[Piece]) -> Json:
    rows = [
        _logprob(piece.logprobs[0])
        | {"top_logprobs": [_logprob(top) for top in piece.logprobs[1:]]}
        for piece in pieces
        if piece.logprobs
    ]
    return {
        "index": 0,
        "logprobs": {"content": rows} if rows else None,
        "finish_reason": pieces[-1].finish_reason if pieces else None,
    }


def _logprob(logprob: Logprob) -> Json:
    return {
        "token": logprob.token.decode(errors="replace"),
        "logprob": max(LOWEST_LOGPROB, logprob.value),
        "bytes": list(logprob.token),
    }
