"""`AsyncClient`, the asyncio version of `Client`. It reads files on threads."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Self, Unpack

import openai

from vlm_server.api.client.connection import (
    CHAT,
    DEFAULT_URL,
    DEFAULT_WAIT,
    POLL,
    Connection,
    StartupWait,
)
from vlm_server.api.client.embeddings import EMBEDDINGS, EmbeddingOptions, embedding_request
from vlm_server.api.client.exchange import (
    Answer,
    Exchange,
    Options,
    Shape,
    parsed,
    with_json_schema,
)
from vlm_server.api.client.labels import MAX_CONCURRENCY, Classification, tokenize_request
from vlm_server.api.client.media import Json, Medium


class AsyncClient:
    """Asks a running server about pictures, PDFs and videos. Calls made together are batched."""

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

    async def classify(
        self, labels: Iterable[str], question: str, *media: Medium, **options: Unpack[Options]
    ) -> dict[str, float]:
        """Returns each label's probability as the start of the answer. They add up to 1."""
        classification, exchange = Classification(labels), Exchange(question, media, options, [])
        await asyncio.to_thread(exchange.read_media)
        model = await self.model_name()
        texts = [tokenize_request(model, text) for text in classification.texts]
        ids = [reply["tokens"] for reply in await self._post_all("/tokenize", texts)]
        first, *rest = classification.requests({"model": model} | exchange.body, ids)
        # The first request goes alone, so that the others find its prompt in the caches.
        replies = [await self._post(CHAT, first), *await self._post_all(CHAT, rest)]
        return classification.probabilities(replies)

    async def count_tokens(self, question: str, *media: Medium, **options: Unpack[Options]) -> int:
        """Counts the prompt's tokens, including those of its media, without running the model."""
        return await self.conversation().count_tokens(question, *media, **options)

    async def embed(
        self, text: Medium, *media: Medium, **options: Unpack[EmbeddingOptions]
    ) -> list[float]:
        """Returns the one embedding of a text and its media. A first string is always the text."""
        body = await asyncio.to_thread(embedding_request, text, media, options)
        reply = await self._post(EMBEDDINGS, {"model": await self.model_name()} | body)
        return list(reply["data"][0]["embedding"])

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
        return int((await self._post("/tokenize", body))["count"])

    async def _post(self, route: str, body: Json) -> Json:
        return await self.openai.post(self._connection.root + route, body=body, cast_to=Json)

    async def _post_all(self, route: str, bodies: list[Json]) -> list[Json]:
        """Sends a few requests at a time. The first failure cancels the others."""
        slots = asyncio.Semaphore(MAX_CONCURRENCY)

        async def post(body: Json) -> Json:
            async with slots:
                return await self._post(route, body)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(post(body)) for body in bodies]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]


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
