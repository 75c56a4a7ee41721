"""A chat's answer in OpenAI's shape, whole or as chunks."""

from collections.abc import Iterable

from vlm_server.api.http.chat_request import ChatRequest
from vlm_server.api.http.choices_response import ChoicesResponse, shown
from vlm_server.api.http.protocol import Json
from vlm_server.api.http.request_log import new_id
from vlm_server.output.processor import Logprob, TokenOutput
from vlm_server.output.tool_call import Delta, joined


class ChatResponse(ChoicesResponse):
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: ChatRequest) -> None:
        super().__init__(model, body)
        self._hidden_kind = None if body.include_reasoning else "reasoning"

    def _whole_choice(self, pieces: list[TokenOutput]) -> Json:
        message: Json = {}
        for delta in joined(self._deltas(pieces)):
            if delta.kind == "name":
                message.setdefault("tool_calls", []).append(_call(delta))
            elif delta.kind == "arguments":
                message["tool_calls"][delta.call]["function"]["arguments"] += delta.text
            else:
                message |= _delta(delta._replace(text=message.get(delta.kind, "") + delta.text))
        message = {"role": "assistant", "content": None if message else ""} | message
        return _choice(pieces[0], pieces, pieces[-1].finish_reason) | {"message": message}

    def _streamed_choices(self, piece: TokenOutput) -> list[Json]:
        # The role waits for the first token, since benchmarks time the first chunk.
        deltas = [{"role": "assistant", "content": ""}] * piece.is_first
        deltas += map(_delta, self._deltas([piece])) if piece.deltas else []
        if (piece.logprobs or piece.finish_reason) and len(deltas) == piece.is_first:
            deltas.append({"content": ""})
        choices = [_choice(piece, [], None) | {"delta": delta} for delta in deltas]
        if choices:
            choices[-1] |= _choice(piece, [piece], piece.finish_reason)
        return choices

    def _deltas(self, pieces: list[TokenOutput]) -> Iterable[Delta]:
        return (d for piece in pieces for d in piece.deltas if d.kind != self._hidden_kind)


def _delta(delta: Delta) -> Json:
    if delta.kind == "content":
        return {"content": delta.text}
    if delta.kind == "reasoning":  # clients read one name or the other
        return {"reasoning": delta.text, "reasoning_content": delta.text}
    call = _call(delta) if delta.kind == "name" else {"function": {"arguments": delta.text}}
    return {"tool_calls": [{"index": delta.call} | call]}


def _call(name: Delta) -> Json:
    function = {"name": name.text, "arguments": ""}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _choice(own: TokenOutput, scored: list[TokenOutput], finish_reason: str | None) -> Json:
    rows = [
        _logprob(drawn) | {"top_logprobs": list(map(_logprob, likeliest))}
        for drawn, *likeliest in (piece.logprobs for piece in scored if piece.logprobs)
    ]
    logprobs = {"content": rows} if rows else None
    return {"index": own.choice, "logprobs": logprobs, "finish_reason": finish_reason}


def _logprob(logprob: Logprob) -> Json:
    token, value = shown(logprob)
    return {"token": token, "logprob": value, "bytes": list(logprob.token)}
