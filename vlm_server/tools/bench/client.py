"""Sends a streamed chat request, and records when its tokens arrive."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from vlm_server.tools.sse import DONE, complete_events, event_data
from vlm_server.types.errors import StartError

Json = dict[str, Any]

# vLLM's extensions to OpenAI's API: full-length answers, and token counts in every chunk.
EXTENSIONS = {
    "ignore_eos": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}
OUTPUT_FIELDS = "content", "reasoning", "reasoning_content", "tool_calls"
MALFORMED = ValueError, LookupError, TypeError, AttributeError


@dataclass
class RequestResult:
    """The timings and token counts of one request."""

    turn: int = 0
    has_image: bool = False
    failure: str | None = None
    status: int | None = None
    sent: float = 0
    arrivals: list[float] = field(default_factory=list)  # when each chunk with tokens arrived
    first_chunk_tokens: int | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    finished: bool = False
    text: str = ""

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def seconds_per_token(self) -> float | None:
        """The mean time per token after the first chunk.

        If the server did not count the first chunk's tokens, all chunks are assumed to be equal.
        """
        first = self.first_chunk_tokens or self.output_tokens / len(self.arrivals)
        later, seconds = self.output_tokens - first, self.arrivals[-1] - self.arrivals[0]
        return seconds / later if later > 0 and seconds > 0 else None

    def add_chunk(self, chunk: Json, now: float) -> None:
        """Records a chunk of the stream that arrived at the time `now`."""
        if chunk.get("error"):
            self.failure = f"in the stream: {_message(json.dumps(chunk))}"
        before = self.output_tokens
        if usage := chunk.get("usage"):
            self.prompt_tokens = int(usage["prompt_tokens"])
            self.output_tokens = int(usage["completion_tokens"])
            details = usage.get("prompt_tokens_details") or {}
            self.cached_tokens = details.get("cached_tokens") or 0
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            self.text += delta.get("content") or ""
            self.finished |= bool(choice.get("finish_reason"))
            # Record an arrival if the token count grew, since a token may have no text or span
            # several chunks. Without a count, any chunk with output is an arrival.
            if self.output_tokens > before if usage else any(map(delta.get, OUTPUT_FIELDS)):
                if usage and not self.arrivals:
                    self.first_chunk_tokens = self.output_tokens
                self.arrivals.append(now)

    def why_incomplete(self) -> str | None:
        """Returns why the finished stream counts as failed, or None."""
        if not self.finished:
            return "the stream ended before the answer did"
        if not self.prompt_tokens:
            return "the server sent no usage counts"
        return None if self.arrivals and self.output_tokens else "the answer was empty"


@dataclass
class Client:
    session: aiohttp.ClientSession
    url: str  # ends with /v1
    model: str = ""
    sends_extensions: bool = True

    async def first_model(self) -> str:
        try:
            async with self.session.get(f"{self.url}/models", allow_redirects=False) as response:
                if response.status == 200:
                    return str(json.loads(await response.read())["data"][0]["id"])
                cause = await _refusal(response)
        except aiohttp.ClientError as error:
            cause = _one_line(error)
        except MALFORMED:
            cause = "it lists no model; name one with --model"
        raise StartError(f"{self.url}/models: {cause}")

    def body_prefix(self, max_tokens: int) -> bytes:
        """Returns a request's JSON body up to its first message, to be encoded only once."""
        fields = {"model": self.model, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        fields |= (
            EXTENSIONS if self.sends_extensions else {"stream_options": {"include_usage": True}}
        )
        return json.dumps(fields | {"messages": []}).encode().removesuffix(b"]}")

    async def ask(
        self, body_prefix: bytes, messages: list[bytes], reply: RequestResult
    ) -> RequestResult:
        body = aiohttp.BytesPayload(
            b"%b%b]}" % (body_prefix, b",".join(messages)), content_type="application/json"
        )
        url = f"{self.url}/chat/completions"
        reply.sent = time.perf_counter()
        try:
            async with self.session.post(url, data=body, allow_redirects=False) as response:
                reply.status = response.status
                if response.status != 200:
                    reply.failure = await _refusal(response)
                    return reply
                async for events in complete_events(response.content.iter_any()):
                    for data in event_data(events):
                        if data.strip() != DONE:
                            reply.add_chunk(json.loads(data), time.perf_counter())
        except aiohttp.ClientPayloadError:
            reply.failure = reply.failure or "the connection broke in the middle of the answer"
        except aiohttp.ClientError as error:
            reply.failure = _one_line(error)
        except MALFORMED as error:
            reply.failure = f"a chunk is not in OpenAI's shape: {_one_line(error)}"
        reply.failure = reply.failure or reply.why_incomplete()
        return reply


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Close idle connections after 2 s. Many servers close them after 5 s, and a request sent at
        # that moment is lost.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=1800),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


async def _refusal(response: aiohttp.ClientResponse) -> str:
    body = await response.text(errors="replace")
    return f"HTTP {response.status}: {_message(body) or response.reason}"


def _message(body: str) -> str:
    try:
        return _one_line(json.loads(body)["error"]["message"])
    except MALFORMED:
        return _one_line(body)


def _one_line(cause: object) -> str:
    if isinstance(cause, aiohttp.InvalidURL):  # this exception's message is only the URL
        return "the host or the port is not valid"
    return " ".join(str(cause).split())[:200]
