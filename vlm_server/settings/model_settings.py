"""The settings that say which model is served, where its files come from, and how it samples."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from vlm_server.settings.adapters import LoraModule
from vlm_server.settings.keys import SettingsGroup
from vlm_server.settings.pooler import PoolerConfig
from vlm_server.settings.values import AsList, InHome, Names, Text

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


class ModelSettings(SettingsGroup):
    model: str = DEFAULT_MODEL
    """Model to load: a name on the Hugging Face hub, or a local folder with safetensors files."""
    tokenizer: str | None = None
    """Hub name or folder to load the tokenizer and chat template from. By default the model's."""
    revision: Text = None
    """Branch, tag or commit of the model on the hub. By default main."""
    tokenizer_revision: Text = None
    """Branch, tag or commit of the tokenizer on the hub. By default --revision if the tokenizer is
    the model's, and otherwise main."""
    download_dir: Annotated[Path | None, InHome] = None
    """Folder that caches files from the hub. By default the Hugging Face cache."""
    hf_token: Text = Field(None, exclude=True, repr=False)
    """Token for private and gated models on the hub. By default HF_TOKEN, or the token that 'hf
    auth login' saved."""
    hub_timeout: float = Field(20.0, gt=0, le=86_400)
    """Seconds that the hub gets to list a model's files. After that, the cached copy is used."""
    hf_overrides: dict[str, Any] = Field({})
    """Values that are merged into the model's config.json, as JSON. Example: {"rope_parameters":
    {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}}."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """What the model does: generate text, or with pooling give embeddings or scores. auto
    generates, unless --convert or the model's config asks for pooling."""
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    """Kind of pooling model: embed for an embedding model, classify for a reranker. With auto or
    none, the model's config decides, or else its name."""
    pooler_config: PoolerConfig = PoolerConfig()
    """Defaults of a pooling model's requests, as JSON. Example: {"dimensions": 1024,
    "use_activation": true}."""
    generation_config: str = "auto"
    """Source of the default sampling parameters: auto for the model's generation_config.json, vllm
    for none, or a folder that holds such a file. A folder's max_new_tokens caps every request."""
    override_generation_config: dict[str, Any] = Field({})
    """Default sampling parameters, as JSON, which win over --generation-config. max_new_tokens caps
    every request. Example: {"temperature": 0.5}."""
    seed: int | None = None
    """Seed for the requests that have none, so that the same requests in the same order get the
    same answers. By default they are random."""
    served_model_name: Names = Field([])
    """Model names that the API lists and accepts. By default the value of --model."""
    enable_lora: bool = False
    """Accepted as in vLLM. --lora-modules alone turns adapters on."""
    lora_modules: Annotated[list[LoraModule], AsList] = Field([])
    """LoRA adapters to serve beside the model, each as NAME=PATH, where PATH is a folder or a name
    on the hub. A request chooses one by giving its NAME as the model."""

    @model_validator(mode="after")
    def _adapters_have_their_own_names(self) -> Self:
        taken = {*(self.served_model_name or [self.model])}
        for module in self.lora_modules:
            if module.name in taken:
                raise ValueError(f"lora_modules: another model is named {module.name!r} too")
            taken.add(module.name)
        return self

    @field_validator("model", "tokenizer", "generation_config", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("hf_token", mode="before")
    @classmethod
    def _true_is_the_saved_token(cls, value: Any) -> Any:
        return None if value is True else value

    @field_validator("hf_overrides")
    @classmethod
    def _keeps_the_weight_format(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        """Refuses keys that the weight reader takes from the file, and so would not see."""
        for section in overrides, overrides.get("text_config"):
            for key in "quantization_config", "compression_config":
                if isinstance(section, dict) and key in section:
                    raise ValueError(f"{key} cannot be overridden; edit config.json")
        return overrides
