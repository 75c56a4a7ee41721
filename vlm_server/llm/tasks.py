"""Checks that a model is served for a task: generating, embedding, scoring or classifying."""

from typing import Literal

from vlm_server.families.architecture import Pooling
from vlm_server.types.errors import RequestError

PoolingTask = Literal["embed", "score", "classify"]
Task = PoolingTask | Literal["generate"]


def refusal(pooling: Pooling | None, task: Task) -> str | None:
    """Says why a model that is served with `pooling` cannot do a task, or returns None."""
    if pooling is None:
        cause = "this model is served to generate text; embeddings and scores need --runner pooling"
        return None if task == "generate" else cause
    if task == "generate":
        offered = "scores" if pooling.is_reranker else "embeddings"
        return (
            f"this model is served with --runner pooling, so it gives {offered} and does not chat"
        )
    if pooling.is_reranker:
        cause = "this model is served as a reranker; for embeddings, start it with --convert embed"
        return cause if task == "embed" else None
    if task == "classify":
        return "this model is served for embeddings; a reranker needs --convert classify"
    if task == "score" and pooling.task is None:
        # The wrong guess would give plausible numbers that mean nothing.
        return (
            "this model's name does not say how it scores; start it with --convert classify if it "
            "is a reranker, or with --convert embed for the cosines of its embeddings"
        )
    return None


def require(pooling: Pooling | None, task: PoolingTask) -> Pooling:
    if cause := refusal(pooling, task):
        raise RequestError(cause)
    assert pooling
    return pooling


def require_generation(pooling: Pooling | None) -> None:
    if cause := refusal(pooling, "generate"):
        raise RequestError(cause)
