"""Declares every setting. Each is also a flag, an `LLM` keyword and a VLM_SERVER_* variable.

A field's docstring is its `--help` text, and its row in docs/settings.md. The settings of the
model, the HTTP server and prompts are in base classes; those of the engine are here.
"""

import logging
import os
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from vlm_server.settings import vllm_flags
from vlm_server.settings.keys import first_validation_error, unknown_keys_message
from vlm_server.settings.model_settings import ModelSettings
from vlm_server.settings.neuron_keys import AdditionalConfig, Dtype, DtypeOrAuto, Sizes
from vlm_server.settings.prompt_settings import PromptSettings
from vlm_server.settings.server_settings import ServerSettings
from vlm_server.settings.speculation import SpeculativeConfig
from vlm_server.settings.values import WithUnit, context_length
from vlm_server.types.errors import StartError

Quantization = Literal[
    "int8",
    "int4",
    "fp8",
    "compressed-tensors",
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "auto-round",
    "moe_wna16",
]

log = logging.getLogger(__name__)


# pydantic lists the fields of the last base class first.
class Settings(BaseSettings, PromptSettings, ServerSettings, ModelSettings):
    model_config = SettingsConfigDict(env_prefix="VLM_SERVER_")

    device: Literal["auto", "cpu", "cuda", "neuron"] = "auto"
    """Device to run the model on. auto picks Trainium if present, then a GPU, then the CPU."""
    dtype: DtypeOrAuto = "auto"
    """Data type of the weights and the KV cache. auto means bfloat16, which also stands in for half
    and float16. On a CPU, float32 runs the slower PyTorch reference ops."""
    vision_dtype: DtypeOrAuto = "auto"
    """Data type of the vision encoder's weights. auto follows --dtype."""
    reduce_dtype: Dtype | None = None
    """Data type of the decoder's tensor-parallel all-reduce. By default the activations' type."""
    vision_reduce_dtype: Dtype | None = None
    """Data type of the vision encoder's tensor-parallel all-reduce. By default the activations'
    type."""
    quantization: Quantization | None = None
    """Quantize weights while loading, on a CPU or GPU. int8 gives the decoder eight-bit weights.
    int4 gives its layers four-bit ones, and its embeddings and head eight-bit ones. Both run the
    vision blocks as W8A8 on ARM, and on x86 with VNNI and without AMX. A quantized checkpoint needs
    no flag, and its quantized layers stay as they are. The other values only name such a
    checkpoint's format, as in vLLM."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    """Data type of the KV cache. auto follows --dtype; fp8 is short for fp8_e4m3."""
    cpu_kernels: Literal[
        "auto",
        "amx",
        "avx512_bf16",
        "avx512_vnni",
        "avx512",
        "avx2",
        "neon_bf16",
        "neon",
        "reference",
    ] = "auto"
    """Instruction set of the CPU kernels. auto picks the best that the processor supports, and
    reference runs plain PyTorch ops."""
    weight_cache_bytes: Annotated[NonNegativeInt, WithUnit] = 20 << 30
    """Maximum size, in bytes, of the disk cache of weights that are packed for the CPU kernels. It
    is vlm-server/weights in the user's cache folder. 0 turns it off."""

    tensor_parallel_size: PositiveInt = 1
    """Number of ranks that the text decoder is split across."""
    vision_tensor_parallel_size: PositiveInt = 1
    """Number of ranks that each copy of the vision encoder is split across."""
    mm_encoder_tp_mode: Literal["data", "weights"] | None = None
    """How the decoder's ranks share the vision encoder. data gives each a whole copy. weights
    splits it across as many ranks as its heads allow. By default --vision-tensor-parallel-size
    decides."""
    world_size: PositiveInt | None = None
    """Total number of ranks, with one process each. By default the larger of the decoder's and the
    vision encoder's tensor-parallel sizes."""
    data_parallel_size: PositiveInt = 1
    """Number of model replicas behind one address. More than 1 needs the ray extra."""
    ray_address: str | None = None
    """Ray cluster to run the replicas on, as HOST:PORT or auto. By default a local cluster is
    started."""

    max_model_len: Annotated[int | Literal["auto"] | None, BeforeValidator(context_length)] = None
    """Maximum number of tokens in a request's prompt and output together. By default the model's
    limit, up to 32,768, and on a GPU no more than fits. auto or -1 picks the longest that the model
    allows and the memory holds."""
    max_num_seqs: PositiveInt = 32
    """Maximum number of sequences that run at once. Further requests wait in a queue."""
    max_num_batched_tokens: Annotated[PositiveInt, WithUnit] | None = None
    """Maximum number of tokens computed in one step. By default the largest prefill bucket: 512 on
    a CPU and 2,048 on an accelerator. If a model computes each image in one step, the default holds
    the largest image, and decoding requests add their tokens to such a step."""
    max_image_patches: PositiveInt | None = None
    """Maximum number of vision patches in one image or tile; larger images are scaled down. By
    default the largest of --vision-buckets, or else 16,384, or more if max_pixels asks for more."""
    block_size: int = Field(16, gt=0, multiple_of=16)
    """Number of tokens in one page (block) of the KV cache. It must be a multiple of 16."""
    kv_cache_memory_bytes: Annotated[PositiveInt, WithUnit] | None = None
    """Size of each rank's KV cache, in bytes, with any recurrent states. On a CPU the default is up
    to 4 GiB over all ranks, and at least one full context. On an accelerator it follows
    --gpu-memory-utilization."""
    enable_prefix_caching: bool = True
    """Reuse cached KV pages when a prompt starts with the same tokens as an earlier one."""
    enable_chunked_prefill: bool = True
    """Split long prompts across several steps, so that other requests keep decoding meanwhile."""
    speculative_config: SpeculativeConfig | None = None
    """Speculative decoding as JSON. The method is ngram, mtp for Qwen3.5's own draft head, or
    eagle3 with the head as model. Example: {"method": "mtp", "num_speculative_tokens": 3}."""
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
    """Fraction of each accelerator's memory to use. By default 0.7 on Trainium and 0.9 on a GPU, or
    0.95 if a full context needs it."""
    optimization_level: NonNegativeInt | None = None
    """Optimization level of the Neuron compiler on Trainium, from 1 to 3."""
    async_scheduling: bool | None = None
    """On a GPU or Trainium, launch each decode step before the previous step's tokens are read. On
    by default, but never with --speculative-config or with per-layer embeddings."""

    @property
    def checkpoint_method(self) -> str | None:
        """The value of `quantization`, if it only says that the checkpoint is quantized."""
        return None if self.quantization in ("int8", "int4") else self.quantization

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        """Reads the settings. A given value wins over its environment variable."""
        if unknown := [key for key in given if key not in {*cls.model_fields, *vllm_flags.FLAGS}]:
            raise StartError(unknown_keys_message(unknown, cls.model_fields))
        try:
            return cls(**vllm_flags.remove(given))
        except SettingsError as error:
            raise StartError(f"a VLM_SERVER_ variable is not valid JSON: {error}") from None
        except ValidationError as error:
            raise StartError(": ".join(filter(None, first_validation_error(error)))) from None

    @field_validator("dtype", mode="before")
    @classmethod
    def _vllms_dtype_names(cls, value: Any) -> Any:
        name = str(value).removeprefix("torch.")
        if name in ("half", "float16"):
            log.warning("dtype %s is served as bfloat16, which takes the same memory", name)
        return {"half": "bfloat16", "float16": "bfloat16", "float": "float32"}.get(name, value)

    @field_validator("quantization", mode="before")
    @classmethod
    def _known_method(cls, value: Any) -> Any:
        if value not in (None, *get_args(Quantization)):
            raise ValueError(
                "that method is not supported. A checkpoint in FP8, AWQ, GPTQ or "
                "compressed-tensors needs no flag, and int8 or int4 quantizes any other"
            )
        return value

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
        if self.mm_encoder_tp_mode == "data" and self.vision_tensor_parallel_size > 1:
            raise ValueError("mm_encoder_tp_mode data needs a vision_tensor_parallel_size of 1")
        return self
