"""Builds a request for one embedding, for both clients and for batches."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from vlm_server.api.client.exchange import refuse_unknown_options
from vlm_server.api.client.media import Json, Medium, part

EMBEDDINGS = "/v1/embeddings"


class EmbeddingOptions(TypedDict, total=False):
    instruction: str | None
    dimensions: int | None
    detail: Literal["auto", "low", "high"] | None
    extra_body: Json | None


def embedding_request(text: Medium, media: Sequence[Medium], options: EmbeddingOptions) -> Json:
    """Builds the body. It may block on files. A `text` that is not a string is taken as media."""
    refuse_unknown_options(options, EmbeddingOptions.__optional_keys__)
    text, media = (text, media) if isinstance(text, str) else ("", [text, *media])
    parts = [*(part(each, options.get("detail")) for each in media), {"type": "text", "text": text}]
    given = {name: options.get(name) for name in ("instruction", "dimensions")}
    return (
        {"input": [{"content": parts}]}
        | {name: value for name, value in given.items() if value is not None}
        | (options.get("extra_body") or {})
    )
