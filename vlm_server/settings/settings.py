"""Declares every setting. Each is also a flag, an `LLM` keyword and a VLM_SERVER_* variable.

A field's docstring is its `--help` text, and its row in docs/settings.md.
"""

import os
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

from vlm_server.settings import access, container
from vlm_server.settings.keys import StrictModel, first_validation_error
from vlm_server.settings.media import MediaLimits, ProcessorOptions
from vlm_server.settings.neuron_keys import AdditionalConfig, Dtype, DtypeOrAuto, Sizes
from vlm_server.settings.speculation import SpeculativeConfig
from vlm_server.types.errors import StartError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_DEFAULT_QUEUED_BYTES = 2 << 30
Quantization = Literal[
    "int8",
    "int4",
    "fp8",
    "compressed-tensors",
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "moe_wna16",
]


class Settings(BaseSettings, StrictModel):
    model_config = SettingsConfigDict(
        env_prefix="VLM_SERVER_", frozen=True, use_attribute_docstrings=True
    )

    model: str = DEFAULT_MODEL
    """Model to load: a name on the Hugging Face hub, or a local folder with safetensors files."""
    tokenizer: str | None = None
    """Hub name or folder to load the tokenizer and chat template from. By default the model's."""
    served_model_name: list[str] = []
    """Model names that the API lists and accepts. By default the value of --model."""
    host: str = "127.0.0.1"
    """Address that the HTTP server listens on."""
    port: int = Field(8000, ge=0, le=65535)
    """Port that the HTTP server listens on. 0 picks a free port."""
    api_key: Annotated[str | list[str] | None, NoDecode] = Field(
        default_factory=lambda: os.environ.get("VLLM_API_KEY") or None,
        exclude=True,
        repr=False,
        validate_default=True,
    )
    """One or more API keys; requests must send one as a bearer token. By default VLLM_API_KEY."""
    allowed_origins: list[str] = []
    """Origins whose web pages may call the API (CORS), or * for all. By default only the server's
    own origin."""
    allowed_hosts: Annotated[list[str], NoDecode] = []
    """Host header values that clients may use to reach this server through a proxy or DNS, as NAME
    or NAME:PORT, or * for any."""
    ssl_certfile: FilePath | None = None
    """PEM file with the server's certificate chain. Setting it turns on TLS."""
    ssl_keyfile: FilePath | None = None
    """PEM file with the TLS private key, if the certificate file does not contain it."""
    ssl_ca_certs: FilePath | None = None
    """PEM file with the certificate authorities that client certificates are checked against."""
    ssl_cert_reqs: int = Field(0, ge=0, le=2)
    """Whether clients need a TLS certificate: 0 for no, 1 for optional, 2 for required."""

    max_num_queued_reqs: PositiveInt = 1024
    """Maximum number of requests, waiting or running. Further requests get HTTP 503."""
    max_queued_bytes: PositiveInt | None = None
    """Maximum memory, in bytes, that all waiting and running requests may hold. By default an
    eighth of the available memory, up to 2 GiB."""
    client_timeout: float = Field(60.0, ge=1, le=86_400)
    """Seconds that a client may stall while sending a request or reading a response."""
    engine_timeout: float = Field(60.0, ge=2, le=86_400)
    """Watchdog timeout: seconds that a rank may be silent, or a step overdue, before the server
    treats the engine as hung and stops."""
    shutdown_timeout: float = Field(30.0, ge=0, le=86_400)
    """Seconds that open requests get to finish after SIGTERM."""

    device: Literal["auto", "cpu", "cuda", "neuron"] = "auto"
    """Device to run the model on. auto picks Trainium if present, then a GPU, then the CPU."""
    dtype: DtypeOrAuto = "auto"
    """Data type of the weights and the KV cache. auto means bfloat16. On a CPU, float32 runs the
    slower PyTorch reference ops."""
    vision_dtype: DtypeOrAuto = "auto"
    """Data type of the vision encoder's weights. auto follows --dtype."""
    reduce_dtype: Dtype | None = None
    """Data type of the decoder's tensor-parallel all-reduce. By default the activations' type."""
    vision_reduce_dtype: Dtype | None = None
    """Data type of the vision encoder's tensor-parallel all-reduce. By default the activations'
    type."""
    quantization: Quantization | None = None
    """Quantize weights while loading, on a CPU only. int8 gives the decoder eight-bit weights. int4
    gives its layers four-bit ones, and its embeddings and head eight-bit ones. Both run the vision
    blocks as W8A8 on processors with VNNI and without AMX. A quantized checkpoint needs no
    flag, and its quantized layers stay as they are; the other values are accepted for one, as in
    vLLM."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    """Data type of the KV cache. auto follows --dtype; fp8 is short for fp8_e4m3."""
    cpu_kernels: Literal[
        "auto", "amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "reference"
    ] = "auto"
    """Instruction set of the CPU kernels. auto picks the best that the processor supports, and
    reference runs plain PyTorch ops."""
    weight_cache_bytes: NonNegativeInt = 20 << 30
    """Maximum size, in bytes, of the disk cache of weights that are packed for the CPU kernels. It
    is vlm-server/weights in the user's cache folder. 0 turns it off."""

    tensor_parallel_size: PositiveInt = 1
    """Number of ranks that the text decoder is split across."""
    vision_tensor_parallel_size: PositiveInt = 1
    """Number of ranks that each copy of the vision encoder is split across."""
    world_size: PositiveInt | None = None
    """Total number of ranks, with one process each. By default the larger of the decoder's and the
    vision encoder's tensor-parallel sizes."""
    data_parallel_size: PositiveInt = 1
    """Number of model replicas behind one address. More than 1 needs the ray extra."""
    ray_address: str | None = None
    """Ray cluster to run the replicas on, as HOST:PORT or auto. By default a local cluster is
    started."""

    max_model_len: int | None = Field(None, ge=2)
    """Maximum number of tokens in a request's prompt and output together. By default the model's
    limit, up to 32,768."""
    max_num_seqs: PositiveInt = 32
    """Maximum number of sequences that run at once. Further requests wait in a queue."""
    max_num_batched_tokens: PositiveInt | None = None
    """Maximum number of tokens computed in one step. By default the largest prefill bucket: 512 on
    a CPU and 2,048 on an accelerator. If a model computes each image in one step, the default holds
    the largest image, and decoding requests add their tokens to such a step."""
    max_image_patches: PositiveInt | None = None
    """Maximum number of vision patches in one image or tile; larger images are scaled down. By
    default the largest of --vision-buckets, or else 16,384, or more if max_pixels asks for more."""
    block_size: int = Field(16, gt=0, multiple_of=16)
    """Number of tokens in one page (block) of the KV cache. It must be a multiple of 16."""
    kv_cache_memory_bytes: PositiveInt | None = None
    """Size of each rank's KV cache, in bytes, with any recurrent states. On a CPU the default is up
    to 4 GiB over all ranks, and at least one full context. On an accelerator it follows
    --gpu-memory-utilization."""
    enable_prefix_caching: bool = True
    """Reuse cached KV pages when a prompt starts with the same tokens as an earlier one."""
    enable_chunked_prefill: bool = True
    """Split long prompts across several steps, so that other requests keep decoding meanwhile."""
    speculative_config: SpeculativeConfig | None = None
    """Speculative decoding by n-gram lookup, as JSON. Example: {"method": "ngram",
    "num_speculative_tokens": 5, "prompt_lookup_min": 2}."""
    profiler_config: dict[str, Any] | None = None
    """Profiler options, as JSON. Setting them adds the routes /start_profile and /stop_profile.
    Example: {"torch_profiler_dir": "traces"}."""

    vision_buckets: Sizes | None = None
    """Sizes, in patches, that the vision encoder's graphs are compiled for."""
    prefill_buckets: Sizes | None = None
    """Sizes, in tokens, that the prefill graphs are compiled for."""
    decode_buckets: Sizes | None = None
    """Batch sizes that the decode and sampling graphs are compiled for. The largest becomes the
    default of --max-num-seqs."""
    context_buckets: Sizes | None = None
    """Context lengths, in tokens, that the prefill and decode graphs are compiled for."""

    limit_mm_per_prompt: MediaLimits = MediaLimits()
    """Maximum number of images and videos in one request, as JSON. Each page of a PDF counts as an
    image. By default {"image": 100, "video": 4}."""
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    """Image and video preprocessing options, such as max_pixels and fps, as JSON. They set the
    defaults and the upper limits for requests."""
    allowed_media_domains: list[str] = []
    """Hosts that media URLs may point to, which may be private ones. By default any public host is
    allowed."""
    allowed_local_media_path: DirectoryPath | None = None
    """Folder that file: URLs may read media from. By default file: URLs are refused."""

    additional_config: AdditionalConfig = AdditionalConfig()
    """AWS Neuron options as JSON, in the form of NxD Inference (override_neuron_config) or of the
    vLLM Neuron plugin (neuron_config)."""
    compiled_artifacts: str | None = Field(
        default_factory=lambda: os.environ.get("NEURON_COMPILED_ARTIFACTS")
    )
    """Folder that caches Trainium's compiled graphs. By default NEURON_COMPILED_ARTIFACTS, or else
    vlm-server/neuron in the user's cache folder."""
    enforce_eager: bool = False
    """On a GPU, launch kernels one by one instead of replaying CUDA graphs."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """Fraction of each accelerator's memory to use. By default 0.9 on a GPU and 0.7 on Trainium."""
    optimization_level: NonNegativeInt | None = None
    """Optimization level of the Neuron compiler on Trainium, from 1 to 3."""
    async_scheduling: bool | None = None
    """On a GPU, launch each decode step before the previous step's tokens are read. On by default,
    but never with speculation or with per-layer embeddings."""
    trust_remote_code: bool = False
    """No effect; accepted for vLLM compatibility. A checkpoint's own code is never run."""
    enable_auto_tool_choice: bool = False
    """No effect; accepted for vLLM compatibility. Tool calls are always parsed."""
    tool_call_parser: str | None = None
    """No effect; accepted for vLLM compatibility. The tool-call format follows from the model."""
    reasoning_parser: str | None = None
    """No effect; accepted for vLLM compatibility. The reasoning format follows from the model."""
    enable_prompt_tokens_details: bool = False
    """No effect; accepted for vLLM compatibility. prompt_tokens_details is always in the usage."""

    @property
    def queued_bytes(self) -> int:
        return self.max_queued_bytes or min(MAX_DEFAULT_QUEUED_BYTES, container.memory_bytes() // 8)

    @property
    def checkpoint_method(self) -> str | None:
        """The value of `quantization`, if it only says that the checkpoint is quantised."""
        return None if self.quantization in ("int8", "int4") else self.quantization

    @property
    def api_keys(self) -> list[str]:
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or []

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        """Reads the settings. A given value wins over its environment variable."""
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

    _parse_api_key = field_validator("api_key", mode="before")(access.parse_api_keys)
    _parse_hosts = field_validator("allowed_hosts", mode="before")(access.parse_hosts)
    _parse_origins = field_validator("allowed_origins", mode="before")(access.parse_origins)

    @field_validator(
        "allowed_local_media_path", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", mode="before"
    )
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        return (
            Path(value).expanduser() if isinstance(value, str | Path) and value else value or None
        )

    @field_validator("served_model_name", "allowed_media_domains", mode="before")
    @classmethod
    def _name_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _refuse_empty_values(self) -> Self:
        """Refuses an empty `host`, `allowed_media_domains` or `ssl_certfile`.

        An unset shell variable gives such a value, which would silently switch a restriction off.
        """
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
    def _check_combinations(self) -> Self:
        if self.dtype == "float32" and self.cpu_kernels not in ("auto", "reference"):
            raise ValueError(f"the {self.cpu_kernels} kernels take bfloat16 weights, not float32")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ValueError("the other ssl settings need ssl_certfile")
        return self
