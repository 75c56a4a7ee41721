"""Builds a chat completion in OpenAI's format, whole or as stream chunks."""

from collections.abc import Iterable

from vlm_server.api.http.chat_request import ChatRequest
from vlm_server.api.http.choices_response import ChoicesResponse
from vlm_server.api.http.prompt_logprobs import prompt_logprobs_json
from vlm_server.api.http.protocol import Json
from vlm_server.api.http.request_log import new_id
from vlm_server.chat_formats.deltas import Delta, joined
from vlm_server.output.processor import Logprob, TokenOutput


class ChatResponse(ChoicesResponse):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: ChatRequest) -> None:
        super().__init__(model, body)
        self._hidden_kind = None if body.include_reasoning else "reasoning"
        self._num_prompt_logprobs, self._prompt_logprobs = body.prompt_logprobs, Json()

    def _whole_choice(self, outputs: list[TokenOutput]) -> Json:
        if (count := self._num_prompt_logprobs) is not None and outputs[0].choice == 0:
            # They are formatted here, because this runs on a thread if there are many.
            rows = outputs[0].prompt_logprobs
            self._prompt_logprobs["prompt_logprobs"] = prompt_logprobs_json(rows, count)
        message: Json = {}
        for delta in joined(self._deltas(outputs)):
            if delta.kind == "name":
                message.setdefault("tool_calls", []).append(_call(delta))
            elif delta.kind == "arguments":
                message["tool_calls"][delta.call]["function"]["arguments"] += delta.text
            else:
                message |= _delta(delta._replace(text=message.get(delta.kind, "") + delta.text))
        message = {"role": "assistant", "content": None if message else ""} | message
        return self._choice(outputs[0], outputs, outputs[-1].finish_reason) | {"message": message}

    def _streamed_choices(self, output: TokenOutput) -> list[Json]:
        # The role is sent with the first token, because benchmarks take the first chunk for the
        # time to first token.
        deltas = [{"role": "assistant", "content": ""}] * output.is_first
        deltas += map(_delta, self._deltas([output])) if output.deltas else []
        needs_chunk = output.logprobs or output.finish_reason or self._returns_ids
        if needs_chunk and len(deltas) == output.is_first:
            deltas.append({"content": ""})
        choices = [self._choice(output, [], None) | {"delta": delta} for delta in deltas]
        if choices:
            choices[-1] |= self._choice(output, [output], output.finish_reason)
        return choices

    def _prompt_fields(self) -> Json:
        ids = {"prompt_token_ids": self.prompt_ids[0]} if self._returns_ids else {}
        return ids | self._prompt_logprobs

    def _choice(
        self, first: TokenOutput, scored: list[TokenOutput], finish_reason: str | None
    ) -> Json:
        rows = [
            self._logprob(sampled) | {"top_logprobs": list(map(self._logprob, likeliest))}
            for sampled, *likeliest in (output.logprobs for output in scored if output.logprobs)
        ]
        logprobs = {"content": rows} if rows else None
        choice = {"index": first.choice, "logprobs": logprobs, "finish_reason": finish_reason}
        return choice | self._token_ids(scored)

    def _logprob(self, logprob: Logprob) -> Json:
        token, value = self._logprob_for_json(logprob)
        return {"token": token, "logprob": value, "bytes": list(logprob.token)}

    def _deltas(self, outputs: list[TokenOutput]) -> Iterable[Delta]:
        return (d for output in outputs for d in output.deltas if d.kind != self._hidden_kind)


def _delta(delta: Delta) -> Json:
    if delta.kind == "content":
        return {"content": delta.text}
    if delta.kind == "reasoning":  # clients differ in which of the two fields they read
        return {"reasoning": delta.text, "reasoning_content": delta.text}
    call = _call(delta) if delta.kind == "name" else {"function": {"arguments": delta.text}}
    return {"tool_calls": [{"index": delta.call} | call]}


def _call(name: Delta) -> Json:
    function = {"name": name.text, "arguments": ""}
    return {"id": new_id("call_"), "type": "function", "function": function}
