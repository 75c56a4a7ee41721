"""Every setting, declared once. Each is also a flag, an LLM keyword and a VLM_SERVER_* variable."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    DirectoryPath,
    Field,
    FilePath,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from vlm_server.settings import container
from vlm_server.settings.keys import StrictModel, first_validation_error
from vlm_server.settings.media import MediaLimits, ProcessorOptions
from vlm_server.settings.neuron_keys import AdditionalConfig, Dtype, DtypeOrAuto, Sizes
from vlm_server.types.errors import StartError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_LOOKUP = 5
MOST_QUEUED_BYTES = 2 << 30
HOST_AND_PORT = re.compile(r"\*|([\w.-]+|\[[\da-f:.]+\])(:\d+)?", re.ASCII)


class Speculation(StrictModel):
    method: Literal["ngram"] = "ngram"
    model: Literal["ngram", "[ngram]"] | None = None  # vLLM's older way to name the method
    num_speculative_tokens: int = Field(gt=0, le=64)
    prompt_lookup_min: int | None = Field(None, gt=0, le=64)
    prompt_lookup_max: int | None = Field(None, gt=0, le=64)

    @property
    def ngram_range(self) -> tuple[int, int]:
        """One stands for both, as in vLLM."""
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or DEFAULT_LOOKUP
        return shortest, self.prompt_lookup_max or shortest

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        shortest, longest = self.ngram_range
        if shortest > longest:
            raise ValueError(f"prompt_lookup_min {shortest} is above prompt_lookup_max {longest}")
        return self


class Settings(BaseSettings, StrictModel):
    model_config = SettingsConfigDict(
        env_prefix="VLM_SERVER_", frozen=True, use_attribute_docstrings=True
    )

    model: str = DEFAULT_MODEL
    """A name on the Hugging Face hub, or a folder of safetensors."""
    tokenizer: str | None = None
    """Where the tokenizer and the chat template are, if not with the model."""
    served_model_name: list[str] = []
    """The names that the API knows the model by. By default, the model as given."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""
    api_key: Annotated[str | list[str] | None, NoDecode] = Field(
        default_factory=lambda: os.environ.get("VLLM_API_KEY") or None,
        exclude=True,
        repr=False,
        validate_default=True,
    )
    """The bearer token that the API wants, or several. By default VLLM_API_KEY."""
    allowed_origins: list[str] = []
    """The origins whose pages may call the API, or *. By default only the server's own."""
    allowed_hosts: Annotated[list[str], NoDecode] = []
    """The names, as NAME or NAME:PORT, under which a proxy or DNS offers this server, or *."""
    ssl_certfile: FilePath | None = None
    """A certificate chain in PEM, which turns TLS on."""
    ssl_keyfile: FilePath | None = None
    """The certificate's private key, if it is not in the same file."""
    ssl_ca_certs: FilePath | None = None
    """The authorities that clients' certificates are checked against."""
    ssl_cert_reqs: int = Field(0, ge=0, le=2)
    """Whether a client needs a certificate: 0 no, 1 it may have one, 2 yes."""

    max_num_queued_reqs: PositiveInt = 1024
    """The most requests held at once, the running ones included. More get a 503."""
    max_queued_bytes: PositiveInt | None = None
    """The most that those requests hold together. By default an eighth of memory, up to 2 GiB."""
    client_timeout: float = Field(60.0, ge=1, le=86_400)
    """Seconds for which a client may stall while it sends or reads."""
    engine_timeout: float = Field(60.0, ge=2, le=86_400)
    """Seconds for which a rank may be silent, or a step overdue, before it counts as hung."""
    shutdown_timeout: float = Field(30.0, ge=0, le=86_400)
    """Seconds that open requests get to finish after SIGTERM."""

    device: Literal["auto", "cpu", "cuda", "neuron"] = "auto"
    """Where the model runs. auto is Trainium if there is one, then a GPU, then the CPU."""
    dtype: DtypeOrAuto = "auto"
    """The type of the weights and KV cache. auto is bfloat16; float32 uses the reference ops."""
    vision_dtype: DtypeOrAuto = "auto"
    """The vision encoder's type. auto is the decoder's."""
    reduce_dtype: Dtype | None = None
    """The type in which the decoder's ranks sum their parts. By default the activations' own."""
    vision_reduce_dtype: Dtype | None = None
    """The same for the vision encoder."""
    quantization: Literal["int8"] | None = None
    """On a CPU, rounds the decoder's weights, and the vision blocks with VNNI but no AMX."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    """The KV cache's type. auto is the decoder's; the other two are the same."""
    cpu_kernels: Literal[
        "auto", "amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "reference"
    ] = "auto"
    """The instruction set to use. auto is the best that the processor has."""

    tensor_parallel_size: PositiveInt = 1
    """The ranks that split the decoder."""
    vision_tensor_parallel_size: PositiveInt = 1
    """The ranks that split each copy of the vision encoder."""
    world_size: PositiveInt | None = None
    """All ranks. By default the larger of the two degrees."""
    data_parallel_size: PositiveInt = 1
    """The replicas that serve runs behind one address. Above 1 it needs the ray extra."""
    ray_address: str | None = None
    """The Ray cluster for the replicas, as HOST:PORT or auto. By default a local one starts."""

    max_model_len: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its answer. By default the model's limit, up to 32,768."""
    max_num_seqs: PositiveInt = 32
    """The most requests that run at once. Others wait."""
    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in a step. By default the largest prefill bucket: 512 on a CPU, or 2,048."""
    max_image_patches: PositiveInt | None = None
    """The most patches in one view. By default the largest vision bucket, or 16,384 or more."""
    block_size: int = Field(16, gt=0, multiple_of=16)
    """Tokens in a KV page: a multiple of 16."""
    kv_cache_memory_bytes: PositiveInt | None = None
    """Each rank's KV cache. On a CPU, by default up to 4 GiB in all, and at least one context."""
    enable_prefix_caching: bool = True
    """Reuse the KV pages of a prompt's beginning that was seen before."""
    enable_chunked_prefill: bool = True
    """Spread a long prompt over several steps, so that other answers keep flowing."""
    speculative_config: Speculation | None = None
    """As JSON: {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 2}."""
    profiler_config: dict[str, Any] | None = None
    """Adds /start_profile and /stop_profile. As JSON: {"torch_profiler_dir": "traces"}."""

    vision_buckets: Sizes | None = None
    """The vision graphs' sizes, in patches."""
    prefill_buckets: Sizes | None = None
    """The prefill graphs' sizes, in tokens."""
    decode_buckets: Sizes | None = None
    """The decode and head graphs' sizes, in sequences. The last is max_num_seqs by default."""
    context_buckets: Sizes | None = None
    """The context lengths that prefill and decode are compiled for."""

    limit_mm_per_prompt: MediaLimits = MediaLimits()
    """The most in a request, as JSON: {"image": 100, "video": 4}. A PDF's page is an image."""
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    """As JSON: the defaults and the budget for images and video, such as max_pixels and fps."""
    allowed_media_domains: list[str] = []
    """The only hosts that links may lead to, private ones too. By default any public host."""
    allowed_local_media_path: DirectoryPath | None = None
    """The folder that file: links may lead into. By default none."""

    additional_config: AdditionalConfig = AdditionalConfig()
    """AWS's Neuron keys as JSON, in either dialect."""
    compiled_artifacts: str | None = Field(
        default_factory=lambda: os.environ.get("NEURON_COMPILED_ARTIFACTS")
    )
    """The cache of Trainium's compiled graphs, by default NEURON_COMPILED_ARTIFACTS."""
    enforce_eager: bool = False
    """On a GPU, do without CUDA graphs."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """The share of an accelerator's memory to use. By default 0.9, and 0.7 on Trainium."""
    optimization_level: NonNegativeInt | None = None
    """The level of Neuron's compiler, from 1 to 3."""
    async_scheduling: bool | None = None
    """On a GPU, launch a step before the last is read. On by default."""
    trust_remote_code: bool = False
    """No effect: a model's own code is never run."""
    enable_auto_tool_choice: bool = False
    """No effect: tool calls are always read."""
    tool_call_parser: str | None = None
    """No effect: the chat template decides."""
    reasoning_parser: str | None = None
    """No effect: the chat template decides."""
    enable_prompt_tokens_details: bool = False
    """No effect: they are always sent."""

    @property
    def queued_bytes(self) -> int:
        return self.max_queued_bytes or min(MOST_QUEUED_BYTES, container.memory_bytes() // 8)

    @property
    def api_keys(self) -> list[str]:
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or []

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        """From the given values, then the variables, then the defaults."""
        try:
            return cls(**given)
        except SettingsError as error:
            raise StartError(f"a VLM_SERVER_ variable is not valid JSON: {error}") from None
        except ValidationError as error:
            raise StartError(": ".join(filter(None, first_validation_error(error)))) from None

    @field_validator("model", "tokenizer", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("api_key", mode="before")
    @classmethod
    def _fit_a_header(cls, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [_checked_key(key) for key in given or [""]]
        return None if given is None else _checked_key(given)

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _as_in_a_host_header(cls, given: Any) -> list[str]:
        """Takes a list, JSON, or names between commas. A name may be written as a URL."""
        text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
        names = json.loads(text) if re.match(r'\s*\[\s*["\]]', text) else text.split(",")
        hosts = [re.sub(r"^https?://|/$", "", str(name).strip().lower()) for name in names]
        if given != [] and not all(map(HOST_AND_PORT.fullmatch, hosts)):
            raise ValueError("each must be a name such as llm.example.com or llm.example.com:8443")
        return list(filter(None, hosts))

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _as_browsers_send_them(cls, given: Any) -> Any:
        """vLLM takes them as one word of JSON."""
        origins = [given] if isinstance(given, str) else given
        if not isinstance(origins, list) or not all(isinstance(one, str) for one in origins):
            return origins
        if len(origins) == 1 and origins[0].lstrip().startswith("["):
            origins = json.loads(origins[0])
        return [str(origin).strip().rstrip("/").lower() for origin in origins]

    @field_validator(
        "allowed_local_media_path", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", mode="before"
    )
    @classmethod
    def _at_home(cls, value: Any) -> Any:
        return (
            Path(value).expanduser() if isinstance(value, str | Path) and value else value or None
        )

    @field_validator("served_model_name", "allowed_media_domains", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _not_left_empty(self) -> Self:
        """An empty value, as from an unset variable, must not leave the server more open."""
        given, domains = self.model_fields_set, self.allowed_media_domains
        empty = {
            "host": not self.host.strip(),
            "allowed_media_domains": not (domains and all(map(str.strip, domains))),
            "ssl_certfile": not self.ssl_certfile,
        }
        for name in filter(empty.get, sorted(given)):
            raise ValueError(f"{name}: it is empty; give a value, or leave the setting out")
        return self

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.dtype == "float32" and self.cpu_kernels not in ("auto", "reference"):
            raise ValueError(f"the {self.cpu_kernels} kernels take bfloat16 weights, not float32")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ValueError("the other ssl settings need ssl_certfile")
        return self


def _checked_key(given: Any) -> str:
    if given is not None and type(given) not in (str, int):
        raise ValueError("a key must be text; in YAML, put it in quotes")
    if given is None or not (key := str(given).strip()):
        raise ValueError("it is empty")
    if re.fullmatch(r"\$\{\w+\}|\$\(\w+\)", key):
        raise ValueError("it is a variable's name, which nothing has replaced by its value")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("it has a character that cannot go in a header")
    return key
