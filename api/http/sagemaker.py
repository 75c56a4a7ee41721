"""POST /invocations, the one route on which SageMaker sends requests to a container."""

from fastapi import FastAPI, Request, Response

from vlm_server.api.http.protocol import Json
from vlm_server.api.http.transport import FieldsHandler, post_fields
from vlm_server.types.errors import RequestError

# A body goes to the first of these routes that the server has, and whose field the body holds.
FIELD_AND_ROUTE = [
    ("messages", "/v1/chat/completions"),
    ("prompt", "/v1/completions"),
    *((field, "/v1/embeddings") for field in ("input", "messages")),
    ("query", "/v1/rerank"),
    *((field, "/v1/score") for field in ("queries", "text_1", "data_1")),
]


def add_routes(app: FastAPI) -> None:
    """Adds the route. Call it after adding the routes that it forwards to."""
    handlers: dict[str, FieldsHandler] = app.state.handlers
    served = [(field, handlers[path]) for field, path in FIELD_AND_ROUTE if path in handlers]

    async def invocations(request: Request, fields: Json) -> Response:
        for field, handler in served:
            if fields.get(field) is not None:
                return await handler(request, fields)
        names = dict.fromkeys(field for field, _ in served)
        raise RequestError(f"the body needs {' or '.join(names)}")

    post_fields(app, "/invocations", "invocations", {"type": "object"}, invocations)
