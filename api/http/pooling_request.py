"""The bodies of /v1/embeddings, /v1/score and /v1/rerank."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, WithJsonSchema, model_validator

from vlm_server.api.http import foreign_fields
from vlm_server.api.http.chat_request import MAX_MESSAGES, PART_SCHEMAS, MediaIo, Message
from vlm_server.api.http.foreign_fields import Unsupported
from vlm_server.api.http.protocol import Body, Json, TruncatedLength
from vlm_server.llm.pooling import Named, PoolingParams
from vlm_server.prompt.messages import Chat, media_options
from vlm_server.prompt.pooling import PromptOptions
from vlm_server.types.errors import RequestError

MAX_INPUTS = 2048  # as in OpenAI's API
CONTENT_SCHEMA = {"type": "array", "items": {"anyOf": PART_SCHEMAS}}
INPUT_SCHEMAS = [{"type": "string"}, {"type": "object", "properties": {"content": CONTENT_SCHEMA}}]
Input = Annotated[Any, WithJsonSchema({"anyOf": INPUT_SCHEMAS})]
Inputs = Annotated[
    Any,
    WithJsonSchema(
        {"anyOf": [*INPUT_SCHEMAS, {"type": "array", "items": {"anyOf": INPUT_SCHEMAS}}]}
    ),
]


class PoolingRequest(Body):
    unsupported: ClassVar[Unsupported] = (
        Body.unsupported | foreign_fields.PROMPTS | foreign_fields.POOLING
    )

    instruction: str | None = Field(None, validation_alias=AliasChoices("instruction", "instruct"))
    truncate_prompt_tokens: TruncatedLength | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    chat_template_kwargs: Json = Field({})
    mm_processor_kwargs: Json = Field({})
    media_io_kwargs: MediaIo = MediaIo()

    @property
    def params(self) -> PoolingParams:
        return PoolingParams(use_activation=self.use_activation)

    def chat(self) -> Chat:
        """Returns the options that all the request's prompts share, as a chat without messages."""
        return Chat(
            [],
            template_variables=self.chat_template_kwargs,
            media_options=media_options(self.media_io_kwargs.options | self.mm_processor_kwargs),
            cache_salt=self.cache_salt,
            add_special_tokens=True,
        )

    def prompt_options(self, max_model_len: int) -> PromptOptions:
        limit = max_model_len if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        return PromptOptions(self.chat(), self.instruction, limit, self.truncation_side)


class EmbeddingRequest(PoolingRequest):
    input: Inputs = None
    messages: list[Message] | None = Field(None, max_length=MAX_MESSAGES)
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    @property
    def inputs(self) -> list[Named]:
        """Each input or conversation, with its field name."""
        if self.messages is not None:
            is_batch = bool(self.messages) and isinstance(self.messages[0], list)
            return named(self.messages, "messages") if is_batch else [(self.messages, "messages")]
        return [(self.input, "input")] if is_ids(self.input) else named(self.input, "input")

    @property
    def num_sequences(self) -> int:
        return len(self.inputs)

    @property
    def params(self) -> PoolingParams:
        return PoolingParams(dimensions=self.dimensions, use_activation=self.use_activation)

    def chat(self) -> Chat:
        """With `messages` the defaults are vLLM's, so that its users' vectors stay the same."""
        if self.continue_final_message and (self.add_generation_prompt or self.messages is None):
            cause = "needs messages, and no add_generation_prompt"
            raise RequestError(cause, "continue_final_message")
        default = not self.messages
        generation_prompt, special_tokens = self.add_generation_prompt, self.add_special_tokens
        return replace(
            super().chat(),
            add_generation_prompt=default if generation_prompt is None else generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=default if special_tokens is None else special_tokens,
        )


class PairsRequest(PoolingRequest):
    documents: Inputs

    @model_validator(mode="after")
    def _instruction_from_variables(self) -> Self:
        """Takes the instruction from chat_template_kwargs too, as vLLM's reranker templates do."""
        variables = dict(self.chat_template_kwargs)
        given = [self.instruction, *(variables.pop(x, None) for x in ("instruction", "instruct"))]
        if not all(isinstance(each, str | None) for each in given):
            raise ValueError("the instruction in chat_template_kwargs must be a string")
        self.instruction = next((each for each in given if each is not None), None)
        self.chat_template_kwargs = variables
        return self

    @property
    def num_sequences(self) -> int:
        return len(self.documents) if isinstance(self.documents, list) else 1


class ScoreRequest(PairsRequest):
    queries: Inputs = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Inputs = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )


class RerankRequest(PairsRequest):
    query: Input
    top_n: int = Field(0, ge=-1)  # 0 or -1: all
    return_documents: bool = True


def named(given: Any, param: str) -> list[Named]:
    """Lists one input or several, each with its field name."""
    if not isinstance(given, list):
        return [(given, param)]
    if not 1 <= len(given) <= MAX_INPUTS:
        raise RequestError(f"must have from 1 to {MAX_INPUTS} items", param)
    return [(each, f"{param}[{number}]") for number, each in enumerate(given)]


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)
