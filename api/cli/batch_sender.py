"""Keeps a server busy with a batch's items, and tells their own faults from the server's."""

import asyncio
import random
from collections.abc import AsyncGenerator, Iterator
from typing import NamedTuple

import openai

from vlm_server.api.client.asynchronous import AsyncClient
from vlm_server.api.client.exchange import Exchange
from vlm_server.tools.batch.inputs import Fault, Item, Json
from vlm_server.tools.batch.models import Model
from vlm_server.types.errors import StartError

MAX_BYTES_UNDER_WAY = 256 << 20  # or one item, whatever its size
# A 500 is among them, or an item that causes one would stop every run.
ITEMS_OWN = (400, 404, 413, 422, 500)
TRIES = 3  # unless the server is only busy


class Outcome(NamedTuple):
    item: Item
    response: Json | None
    fault: Fault | None


class Sender:
    def __init__(self, client: AsyncClient, concurrency: int) -> None:
        self._client, self._concurrency = client, concurrency
        self._openai = client.openai.with_options(max_retries=0)
        self._model: Model | None = None

    async def model(self) -> Model:
        """The server's model. Raises if it is not the one that an earlier call found."""
        name = await self._client.model_name()
        try:
            listing = await self._openai.get("/models", cast_to=Json)
        except openai.APIStatusError as error:
            if error.status_code in ITEMS_OWN:  # here it is no item's fault
                raise StartError(f"{error.request.url} answered with {error.status_code}") from None
            raise
        model = Model.served(name, listing["data"])
        self._model = self._model or model
        if model != self._model:
            raise StartError(f"the server no longer serves {self._model.source!r} as {name!r}")
        return model

    async def outcomes(self, items: Iterator[Item]) -> AsyncGenerator[Outcome]:
        """As they come. If the server fails, those under way may finish, and then it raises."""
        sizes: dict[asyncio.Task[Outcome], int] = {}
        item, failure = next(items, None), None
        try:
            while sizes or (item and not failure):
                while item and not failure and self._has_room(list(sizes.values()), item):
                    sizes[asyncio.create_task(self._outcome(item))] = item.size
                    item = next(items, None)
                for task in (await asyncio.wait(sizes, return_when=asyncio.FIRST_COMPLETED))[0]:
                    del sizes[task]
                    if error := task.exception():
                        failure = failure or error
                    else:
                        yield task.result()
        finally:  # the client is closed next
            for task in sizes:
                task.cancel()
            await asyncio.gather(*sizes, return_exceptions=True)
        if failure:
            raise failure

    def _has_room(self, sizes: list[int], item: Item) -> bool:
        fits = not sizes or sum(sizes) + item.size <= MAX_BYTES_UNDER_WAY
        return fits and len(sizes) < self._concurrency

    async def _outcome(self, item: Item) -> Outcome:
        if item.fault:
            return Outcome(item, None, item.fault)
        try:
            body = await asyncio.to_thread(_body, item)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            return Outcome(item, None, Fault("invalid_file", cause))
        body = body | {"model": body.get("model") or await self._client.model_name()}
        try:
            reply = await self._post(item.route.removeprefix("/v1"), body)
        except openai.APIStatusError as error:
            if error.status_code not in ITEMS_OWN:
                raise
            details = error.body if isinstance(error.body, dict) else {"message": error.message}
            fault = Fault(str(error.code or error.type or "error"), details.get("message") or "?")
            return Outcome(item, _response(error.status_code, "", {"error": details}), fault)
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
                # A stopped engine's 503 says to retry too, but no wait would mend it.
                failures += not (status == 429 or error.code == "overloaded")
                if status in ITEMS_OWN or failures == TRIES:
                    raise
                await asyncio.sleep(_pause(error))


def _pause(error: openai.APIError) -> float:
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else None
    asked = headers.get("retry-after", "") if headers else ""
    return (int(asked) if asked.isdecimal() else 1) * random.uniform(1, 2)  # not all at once


def _body(item: Item) -> Json:
    _ = item.digest  # now, on this thread, and of the file as it is sent
    if item.file is None:
        return item.body
    exchange = Exchange(item.body["prompt"], [item.file], item.body["options"], [])
    exchange.read_media()
    return exchange.body


def _response(status: int, request_id: str, body: Json) -> Json:
    return {"status_code": status, "request_id": request_id, "body": body}
