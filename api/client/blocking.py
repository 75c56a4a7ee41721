"""`Client`, for programs without an event loop."""

import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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


class Client:
    """Asks a running server about pictures, PDFs and videos."""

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
        http = openai.DefaultHttpxClient(mounts=connection.direct_routes)
        self.openai = openai.OpenAI(**connection.openai_options, http_client=http)
        self._connection, self._wait = connection, wait

    def ask(self, question: str, *media: Medium, **options: Unpack[Options]) -> Answer:
        """Returns the whole answer. Media are paths, URLs, bytes, binary files or Pillow images."""
        return self.conversation().ask(question, *media, **options)

    def stream(self, question: str, *media: Medium, **options: Unpack[Options]) -> "Stream":
        """Returns an iterator over the answer's text as it is generated."""
        return self.conversation().stream(question, *media, **options)

    def parse(
        self, shape: type[Shape], question: str, *media: Medium, **options: Unpack[Options]
    ) -> Shape:
        """Returns the answer as an instance of the pydantic model `shape`."""
        return self.conversation().parse(shape, question, *media, **options)

    def classify(
        self, labels: Iterable[str], question: str, *media: Medium, **options: Unpack[Options]
    ) -> dict[str, float]:
        """Returns each label's probability as the start of the answer. They add up to 1."""
        classification, exchange = Classification(labels), Exchange(question, media, options, [])
        exchange.read_media()
        model = self.model_name()
        tokenize, chat = partial(self._post, "/tokenize"), partial(self._post, CHAT)
        with ThreadPoolExecutor(MAX_CONCURRENCY) as pool:
            texts = (tokenize_request(model, text) for text in classification.texts)
            ids = [reply["tokens"] for reply in pool.map(tokenize, texts)]
            first, *rest = classification.requests({"model": model} | exchange.body, ids)
            # The first request goes alone, so that the others find its prompt in the caches.
            return classification.probabilities([chat(first), *pool.map(chat, rest)])

    def count_tokens(self, question: str, *media: Medium, **options: Unpack[Options]) -> int:
        """Counts the prompt's tokens, including those of its media, without running the model."""
        return self.conversation().count_tokens(question, *media, **options)

    def embed(
        self, text: Medium, *media: Medium, **options: Unpack[EmbeddingOptions]
    ) -> list[float]:
        """Returns the one embedding of a text and its media. A first string is always the text."""
        body = embedding_request(text, media, options)
        reply = self._post(EMBEDDINGS, {"model": self.model_name()} | body)
        return list(reply["data"][0]["embedding"])

    def conversation(self, **options: Unpack[Options]) -> "Conversation":
        """Starts a conversation that keeps its history. The options apply to every turn."""
        return Conversation(self, options)

    def model_name(self) -> str:
        """Waits for the server, and returns the given model name or else the server's first."""
        startup = StartupWait(self._connection.root, self._wait)
        while not self._connection.model:
            try:
                listing = self.openai.with_options(**POLL).get("/models", cast_to=str)
                self._connection.read_models(listing)
            except (openai.APIConnectionError, openai.APIStatusError) as error:
                time.sleep(startup.delay_after(error))
        return self._connection.model

    def close(self) -> None:
        self.openai.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pieces(self, exchange: Exchange) -> Generator[str]:
        fields = exchange.streamed(self.model_name())
        with self.openai.chat.completions.create(stream=True, **fields) as chunks:
            yield from filter(None, map(exchange.add, chunks))
        exchange.finish()

    def _count(self, exchange: Exchange) -> int:
        body = {"model": self.model_name()} | exchange.body
        return int(self._post("/tokenize", body)["count"])

    def _post(self, route: str, body: Json) -> Json:
        return self.openai.post(self._connection.root + route, body=body, cast_to=Json)


class Conversation:
    """A multi-turn chat. Each request is sent with the earlier turns in `messages`."""

    def __init__(self, client: Client, options: Options) -> None:
        self.messages: list[Json] = []
        self._client, self._options = client, options

    def ask(self, question: str, *media: Medium, **options: Unpack[Options]) -> Answer:
        stream = self.stream(question, *media, **options)
        for _ in stream:
            pass
        return stream.answer

    def stream(self, question: str, *media: Medium, **options: Unpack[Options]) -> "Stream":
        exchange = Exchange(question, media, self._options | options, self.messages)
        exchange.read_media()
        return Stream(exchange, self._client._pieces(exchange))

    def parse(
        self, shape: type[Shape], question: str, *media: Medium, **options: Unpack[Options]
    ) -> Shape:
        return parsed(
            shape, self.ask(question, *media, **with_json_schema(shape, self._options | options))
        )

    def count_tokens(self, question: str, *media: Medium, **options: Unpack[Options]) -> int:
        exchange = Exchange(question, media, self._options | options, self.messages)
        exchange.read_media()
        return self._client._count(exchange)


class Stream(Iterator[str]):
    """A streamed answer. The first iteration sends the request, and closing cancels it."""

    def __init__(self, exchange: Exchange, pieces: Generator[str]) -> None:
        self._exchange, self._pieces = exchange, pieces

    @property
    def answer(self) -> Answer:
        """The answer received so far."""
        return self._exchange.answer

    def close(self) -> None:
        self._pieces.close()

    def __next__(self) -> str:
        return next(self._pieces)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
