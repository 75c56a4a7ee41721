"""`Client`, for programs without an event loop."""

import time
from collections.abc import Generator, Iterator
from typing import Self, Unpack

import openai

from vlm_server.api.client.connection import DEFAULT_URL, DEFAULT_WAIT, POLL, Connection, Patience
from vlm_server.api.client.exchange import Answer, Exchange, Options, Shape, held_to, parsed
from vlm_server.api.client.media import Json, Medium


class Client:
    """Asks a running server about pictures, PDFs and clips."""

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
        """The whole answer. A medium is a path, a URL, bytes, a binary file or a Pillow image."""
        return self.conversation().ask(question, *media, **options)

    def stream(self, question: str, *media: Medium, **options: Unpack[Options]) -> "Stream":
        """The answer's text, piece by piece."""
        return self.conversation().stream(question, *media, **options)

    def parse(
        self, shape: type[Shape], question: str, *media: Medium, **options: Unpack[Options]
    ) -> Shape:
        """The answer as an instance of a pydantic model."""
        return self.conversation().parse(shape, question, *media, **options)

    def count_tokens(self, question: str, *media: Medium, **options: Unpack[Options]) -> int:
        """The prompt's tokens, with those of its media. The model does not run."""
        return self.conversation().count_tokens(question, *media, **options)

    def conversation(self, **options: Unpack[Options]) -> "Conversation":
        """Remembers its turns. These options hold for each of them."""
        return Conversation(self, options)

    def model_name(self) -> str:
        """The given name, or else the server's first. Returns once the server has started."""
        patience = Patience(self._connection.root, self._wait)
        while not self._connection.model:
            try:
                listing = self.openai.with_options(**POLL).get("/models", cast_to=str)
                self._connection.read_models(listing)
            except (openai.APIConnectionError, openai.APIStatusError) as error:
                time.sleep(patience.pause_after(error))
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
        reply = self.openai.post(f"{self._connection.root}/tokenize", body=body, cast_to=Json)
        return int(reply["count"])


class Conversation:
    """The client's four ways to ask, each after the turns in `messages`."""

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
        return parsed(shape, self.ask(question, *media, **held_to(shape, self._options | options)))

    def count_tokens(self, question: str, *media: Medium, **options: Unpack[Options]) -> int:
        exchange = Exchange(question, media, self._options | options, self.messages)
        exchange.read_media()
        return self._client._count(exchange)


class Stream(Iterator[str]):
    """The request is sent when the first piece is asked for. Closing the stream cancels it."""

    def __init__(self, exchange: Exchange, pieces: Generator[str]) -> None:
        self._exchange, self._pieces = exchange, pieces

    @property
    def answer(self) -> Answer:
        """As far as it has come."""
        return self._exchange.answer

    def close(self) -> None:
        self._pieces.close()

    def __next__(self) -> str:
        return next(self._pieces)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
