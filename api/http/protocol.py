"""The pydantic models of the request fields that several routes share."""

import math
from dataclasses import fields
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator

from vlm_server.api.http import foreign_fields
from vlm_server.api.http.foreign_fields import Unsupported
from vlm_server.api.http.request_log import new_id
from vlm_server.llm.pipeline import Truncation
from vlm_server.types.errors import RequestError
from vlm_server.types.sampling import RANGES, SamplingParams

Json = dict[str, Any]
MAX_ALLOWED_IDS = 1 << 18  # the size of the largest vocabulary
SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "anyOf", "oneOf", "$ref", "parameters"}


def _check_truncation(length: int) -> int:
    if length < 1 and length != -1:
        raise ValueError("must be at least 1, or -1 for whatever fits")
    return length


TruncatedLength = Annotated[int, AfterValidator(_check_truncation)]


class JsonObject(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_omitted(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        return {name: value for name, value in data.items() if value is not None}


class Body(JsonObject, extra="allow"):
    unsupported: ClassVar[Unsupported] = foreign_fields.EVERYWHERE

    model: str | None = None

    @cached_property
    def request_id(self) -> str:
        """The request's id. The route overwrites this default with the id that is logged."""
        return new_id()

    @property
    def num_sequences(self) -> int:
        """The number of sequences to run: its choices, or a pooling model's inputs."""
        return 1

    @property
    def unknown_names(self) -> set[str]:
        known = {"request_id", *self.unsupported, *foreign_fields.IGNORED}
        return (self.model_extra or {}).keys() - known

    def refuse_unsupported(self) -> None:
        given = self.model_extra or {}
        for name, (harmless, advice) in self.unsupported.items():
            if name in given and given[name] not in harmless:
                cause = "; ".join(filter(None, ["is not supported by this server", advice]))
                raise RequestError(cause, name)


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(JsonObject):
    schema_: Json = Field({"type": "object"}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _has_the_schema_inside(cls, data: Any) -> Any:
        if isinstance(data, dict) and "schema" not in data and data.keys() & SCHEMA_KEYWORDS:
            raise ValueError("the schema must be under the key 'schema'")
        return data


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    # /v1/responses puts the schema here
    schema_: Json | None = Field(None, alias="schema")

    def structured_outputs(self, param: str) -> Json | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if schema is None and self.type == "json_schema":
            raise RequestError("needs a schema", param)
        return {"json_object": True} if schema is None else {"json": schema}


def _with_ranges(schema: Json) -> None:
    """Adds the valid ranges to the OpenAPI schema. SamplingParams is what enforces them."""
    for name in RANGES.keys() & schema["properties"].keys():
        bounds = zip(("minimum", "maximum"), RANGES[name], strict=True)
        schema["properties"][name] |= {key: bound for key, bound in bounds if bound != math.inf}


class GenerationRequest(Body, json_schema_extra=_with_ranges):
    unsupported: ClassVar[Unsupported] = Body.unsupported | foreign_fields.SAMPLING

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    response_format: ResponseFormat | None = None
    truncate_prompt_tokens: TruncatedLength | None = None
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = Field(None, max_length=1024)
    allowed_token_ids: list[int] | None = Field(None, max_length=MAX_ALLOWED_IDS, fail_fast=True)
    bad_words: list[str] | None = Field(None, fail_fast=True)
    prompt_logprobs: int | None = None
    seed: int | None = None
    stop: list[str] = Field([], fail_fast=True)
    stop_token_ids: list[int] | None = Field(None, max_length=1024)
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: Json | None = None

    @model_validator(mode="before")
    @classmethod
    def _rename_synonyms(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for synonym, name in foreign_fields.SYNONYMS.items():
            value = None if synonym in cls.model_fields else data.pop(synonym, None)
            # Skip empty values, and -1 for n_predict or num_predict, where it means no limit.
            if value in (None, []) or (value == -1 and synonym.endswith("_predict")):
                continue
            # A single stop string equals a list that holds only that string.
            if data.get(name) not in (None, [], value, [value]) and [data[name]] != value:
                raise ValueError(f"{synonym} and {name} mean the same, and their values differ")
            data[name] = value
        return data

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _stop_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def num_sequences(self) -> int:
        return self.n

    @property
    def truncation(self) -> Truncation | None:
        length = self.truncate_prompt_tokens
        return None if length is None else Truncation(length, self.truncation_side)

    def format_param(self, usual: str = "response_format") -> str:
        """The field to name in an error about the grammar."""
        return "structured_outputs" if self.structured_outputs else usual

    def sampling_with(self, defaults: Json, **overrides: Any) -> SamplingParams:
        """Builds SamplingParams. `overrides` holds the values that a route names differently."""
        names = {field.name for field in fields(SamplingParams)}
        names &= GenerationRequest.model_fields.keys()
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.stream and given.pop("prompt_logprobs", 0):  # as in vLLM, a stream ignores 0
            raise RequestError("cannot be streamed; leave out stream", "prompt_logprobs")
        response_format = self.response_format
        if response_format and (wanted := response_format.structured_outputs(self.format_param())):
            if self.structured_outputs:
                raise RequestError(
                    "cannot be combined with a response format", "structured_outputs"
                )
            given["structured_outputs"] = wanted
        return SamplingParams(**defaults | given | overrides)
