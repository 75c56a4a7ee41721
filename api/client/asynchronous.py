"""`AsyncClient`, the asyncio version of `Client`. It reads files on threads."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Self, Unpack

import openai

from vlm_server.api.client.connection import (
    DEFAULT_URL,
    DEFAULT_WAIT,
    POLL,
    Connection,
    StartupWait,
)
from vlm_server.api.client.exchange import (
    Answer,
    Exchange,
    Options,
    Shape,
    parsed,
    with_json_schema,
)
from vlm_server.api.client.media import Json, Medium


class AsyncClient:
    """Asks a running server about pictures, PDFs and clips. Calls made together are batched."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        model: str | None = None,
        wait: float = DEFAULT_WAIT,
        timeout: float | None = None,
    ) -> None:
        """The first call waits up to `wait` seconds for the server to start."""
        connection = Connection(url, api_key, model, timeout)
        http = openai.DefaultAsyncHttpxClient(mounts=connection.direct_routes)
        self.openai = openai.AsyncOpenAI(**connection.openai_options, http_client=http)
        self._connection, self._wait = connection, wait

    async def ask(self, question: str, *media: Medium, **options: Unpack[Options]) -> Answer:
        """Returns the whole answer. Media are paths, URLs, bytes, binary files or Pillow images."""
        return await self.conversation().ask(question, *media, **options)

    def stream(self, question: str, *media: Medium, **options: Unpack[Options]) -> "AsyncStream":
        """Returns an iterator over the answer's text as it is generated."""
        return self.conversation().stream(question, *media, **options)

    async def parse(
        self, shape: type[Shape], question: str, *media: Medium, **options: Unpack[Options]
    ) -> Shape:
        """Returns the answer as an instance of the pydantic model `shape`."""
        return await self.conversation().parse(shape, question, *media, **options)

    async def count_tokens(self, question: str, *media: Medium, **options: Unpack[Options]) -> int:
        """Counts the prompt's tokens, including those of its media, without running the model."""
        return await self.conversation().count_tokens(question, *media, **options)

    def conversation(self, **options: Unpack[Options]) -> "AsyncConversation":
        """Starts a conversation that keeps its history. The options apply to every turn."""
        return AsyncConversation(self, options)

    async def model_name(self) -> str:
        """Waits for the server, and returns the given model name or else the server's first."""
        startup = StartupWait(self._connection.root, self._wait)
        while not self._connection.model:
            try:
                listing = await self.openai.with_options(**POLL).get("/models", cast_to=str)
                self._connection.read_models(listing)
            except (openai.APIConnectionError, openai.APIStatusError) as error:
                await asyncio.sleep(startup.delay_after(error))
        return self._connection.model

    async def close(self) -> None:
        await self.openai.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _pieces(self, exchange: Exchange) -> AsyncGenerator[str]:
        await asyncio.to_thread(exchange.read_media)
        fields = exchange.streamed(await self.model_name())
        async with await self.openai.chat.completions.create(stream=True, **fields) as chunks:
            async for chunk in chunks:
                if text := exchange.add(chunk):
                    yield text
        exchange.finish()

    async def _count(self, exchange: Exchange) -> int:
        await asyncio.to_thread(exchange.read_media)
        body = {"model": await self.model_name()} | exchange.body
        reply = await self.openai.post(f"{self._connection.root}/tokenize", body=body, cast_to=Json)
        return int(reply["count"])


class AsyncConversation:
    """A multi-turn chat. Each request is sent with the earlier turns in `messages`."""

    def __init__(self, client: AsyncClient, options: Options) -> None:
        self.messages: list[Json] = []
        self._client, self._options = client, options

    async def ask(self, question: str, *media: Medium, **options: Unpack[Options]) -> Answer:
        stream = self.stream(question, *media, **options)
        async for _ in stream:
            pass
        return stream.answer

    def stream(self, question: str, *media: Medium, **options: Unpack[Options]) -> "AsyncStream":
        exchange = Exchange(question, media, self._options | options, self.messages)
        return AsyncStream(exchange, self._client._pieces(exchange))

    async def parse(
        self, shape: type[Shape], question: str, *media: Medium, **options: Unpack[Options]
    ) -> Shape:
        constrained = with_json_schema(shape, self._options | options)
        return parsed(shape, await self.ask(question, *media, **constrained))

    async def count_tokens(self, question: str, *media: Medium, **options: Unpack[Options]) -> int:
        exchange = Exchange(question, media, self._options | options, self.messages)
        return await self._client._count(exchange)


class AsyncStream(AsyncIterator[str]):
    """A streamed answer. The first iteration sends the request, and closing cancels it."""

    def __init__(self, exchange: Exchange, pieces: AsyncGenerator[str]) -> None:
        self._exchange, self._pieces = exchange, pieces

    @property
    def answer(self) -> Answer:
        """The answer received so far."""
        return self._exchange.answer

    async def close(self) -> None:
        await self._pieces.aclose()

    async def __anext__(self) -> str:
        return await anext(self._pieces)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
