"""Every setting, declared once. Each is also a flag and a VLM_SERVER_* variable."""

from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


class MediaLimits(BaseModel, extra="forbid"):
    image: NonNegativeInt = 100
    video: NonNegativeInt = 0  # vLLM's launch lines often set it


class ProcessorOptions(BaseModel, extra="forbid"):
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    do_image_splitting: bool | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels {self.min_pixels} is above max_pixels {self.max_pixels}")
        return self


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="VLM_SERVER_", frozen=True, use_attribute_docstrings=True
    )

    model: str = DEFAULT_MODEL
    """A name on the Hugging Face hub, or a folder of safetensors."""
    served_model_name: list[str] = []
    """The names that the API knows the model by. By default, the model as given."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""
    device: Literal["auto", "cpu"] = "auto"
    """Where the model runs."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The type of the weights and KV cache. auto is bfloat16; float32 uses the reference ops."""
    cpu_kernels: Literal["auto", "avx512_bf16", "avx512", "avx2", "reference"] = "auto"
    """The instruction set to use. auto is the best that the processor has."""
    max_model_len: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its answer. By default the model's limit, up to 32,768."""
    max_num_seqs: PositiveInt = 32
    """The most requests that run at once. Others wait."""
    max_num_batched_tokens: PositiveInt = 512
    """The most tokens computed in one step. Without chunked prefill, at least the context."""
    block_size: int = Field(16, gt=0, multiple_of=16)
    """Tokens in a KV page: a multiple of 16."""
    kv_cache_memory_bytes: PositiveInt | None = None
    """The KV cache's size. By default up to 4 GiB, or one full context if that is more."""
    enable_prefix_caching: bool = True
    """Reuse the KV pages of a prompt's beginning that was seen before."""
    enable_chunked_prefill: bool = True
    """Spread a long prompt over several steps, so that other answers keep flowing."""
    limit_mm_per_prompt: MediaLimits = MediaLimits()
    """The most images in a request, as JSON: {"image": 100}."""
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    """Image options as JSON: min_pixels and max_pixels (Qwen3-VL), do_image_splitting (SmolVLM)."""

    @model_validator(mode="after")
    def _kernels_suit_dtype(self) -> Self:
        if self.dtype == "float32" and self.cpu_kernels not in ("auto", "reference"):
            raise ValueError(f"the {self.cpu_kernels} kernels take bfloat16 weights, not float32")
        return self
