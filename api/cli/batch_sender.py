"""Sends a batch's requests concurrently, and separates request errors from server failures."""

import asyncio
import random
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import openai

from vlm_server.api.client.asynchronous import AsyncClient
from vlm_server.api.client.embeddings import embedding_request
from vlm_server.api.client.exchange import Exchange
from vlm_server.tools.batch.inputs import EMBEDDINGS, Item, ItemError, Json
from vlm_server.tools.batch.models import Model
from vlm_server.tools.batch.page_worker import PageWorker
from vlm_server.types.errors import StartError

MAX_BYTES_IN_FLIGHT = 256 << 20  # a larger item is sent alone
# Statuses that are recorded as the item's error. 500 is included, because an item that causes one
# would otherwise stop every run.
ITEM_ERROR_STATUSES = (400, 404, 413, 422, 500)
MAX_ATTEMPTS = 3  # refusals by a busy server do not count


class Outcome(NamedTuple):
    item: Item
    response: Json | None
    error: ItemError | None


class Sender:
    def __init__(self, client: AsyncClient, concurrency: int) -> None:
        self._client, self._concurrency = client, concurrency
        self._openai = client.openai.with_options(max_retries=0)
        self._model: Model | None = None
        # One thread reads the files in the items' order, so each document is opened once.
        self._reading, self._pages = ThreadPoolExecutor(1, "files"), PageWorker()

    async def model(self) -> Model:
        """Returns the server's model. Raises if it has changed since the first call."""
        name = await self._client.model_name()
        try:
            listing = await self._openai.get("/models", cast_to=Json)
        except openai.APIStatusError as error:
            # Raise StartError, so that the failure of /models is not recorded as an item's error.
            if error.status_code in ITEM_ERROR_STATUSES:
                raise StartError(f"{error.request.url} answered with {error.status_code}") from None
            raise
        model = Model.served(name, listing["data"])
        self._model = self._model or model
        if model != self._model:
            raise StartError(f"the server no longer serves {self._model.source!r} as {name!r}")
        return model

    async def outcomes(self, items: Iterator[Item]) -> AsyncGenerator[Outcome]:
        """Yields outcomes in order of completion.

        After a server failure it starts no more requests, lets those in flight finish, and raises.
        """
        sizes: dict[asyncio.Task[Outcome], int] = {}
        item, failure = next(items, None), None
        try:
            while sizes or (item and not failure):
                while item and not failure and self._can_start(list(sizes.values()), item):
                    sizes[asyncio.create_task(self._outcome(item))] = item.size
                    item = next(items, None)
                for task in (await asyncio.wait(sizes, return_when=asyncio.FIRST_COMPLETED))[0]:
                    del sizes[task]
                    if error := task.exception():
                        failure = failure or error
                    else:
                        yield task.result()
        finally:  # no task may outlive the client, which the caller closes next
            for task in sizes:
                task.cancel()
            await asyncio.gather(*sizes, return_exceptions=True)
            await asyncio.wrap_future(self._reading.submit(self._pages.close))
        if failure:
            raise failure

    def _can_start(self, sizes: list[int], item: Item) -> bool:
        fits = not sizes or sum(sizes) + item.size <= MAX_BYTES_IN_FLIGHT
        return fits and len(sizes) < self._concurrency

    async def _outcome(self, item: Item) -> Outcome:
        if item.error:
            return Outcome(item, None, item.error)
        try:
            body = await asyncio.wrap_future(self._reading.submit(_body, item, self._pages))
        except (OSError, ValueError) as error:
            return Outcome(item, None, ItemError.of_file(error))
        body = body | {"model": body.get("model") or await self._client.model_name()}
        try:
            reply = await self._post(item.route.removeprefix("/v1"), body)
        except openai.APIStatusError as error:
            if error.status_code not in ITEM_ERROR_STATUSES:
                raise
            details = error.body if isinstance(error.body, dict) else {"message": error.message}
            item_error = ItemError(
                str(error.code or error.type or "error"), details.get("message") or "?"
            )
            return Outcome(item, _response(error.status_code, "", {"error": details}), item_error)
        return Outcome(item, _response(200, reply.get("id", ""), reply), None)

    async def _post(self, route: str, body: Json) -> Json:
        failures = 0
        while True:
            try:
                if failures:  # the server may have been restarted with another model
                    await self.model()
                return await self._openai.post(route, body=body, cast_to=Json)
            except (openai.APIConnectionError, openai.APIStatusError) as error:
                status = getattr(error, "status_code", None)
                # Only an overloaded server is retried without limit. A dead engine's 503 also has
                # Retry-After, but waiting would not help.
                if status != 429 and error.code != "overloaded":
                    failures += 1
                if status in ITEM_ERROR_STATUSES or failures == MAX_ATTEMPTS:
                    raise
                await asyncio.sleep(_retry_delay(error))


def _retry_delay(error: openai.APIError) -> float:
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else None
    seconds = headers.get("retry-after", "") if headers else ""
    return (int(seconds) if seconds.isdecimal() else 1) * random.uniform(1, 2)  # with jitter


def _body(item: Item, pages: PageWorker) -> Json:
    # Compute and cache the digest here, off the event loop, so that it matches the file as sent.
    _ = item.digest
    if item.file is None:
        return item.body
    numbers = [item.page] if item.page else item.body.get("pages", ())
    media = [pages.page(item.file.path, number) for number in numbers] or [item.file.path]
    if item.route == EMBEDDINGS:
        return embedding_request(item.body["prompt"], media, item.body["options"])
    exchange = Exchange(item.body["prompt"], media, item.body["options"], [])
    exchange.read_media()
    return exchange.body


def _response(status: int, request_id: str, body: Json) -> Json:
    return {"status_code": status, "request_id": request_id, "body": body}
