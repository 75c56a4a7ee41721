"""The keys of `speculative_config`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from vlm_server.settings.keys import StrictModel

DEFAULT_NGRAM_LENGTH = 5
NGRAM_MODELS = "ngram", "[ngram]"  # vLLM's older way to name that method
MTP_METHODS = "mtp", "qwen3_5_mtp", "qwen3_next_mtp", "deepseek_mtp"  # vLLM treats them alike
ADVICE = "Use the method ngram, or leave the setting out: it changes only the speed"
# vLLM's keys for how its draft model runs. Here a draft head has the model's own settings.
UNUSED_KEYS = (
    *("draft_tensor_parallel_size", "enforce_eager", "moe_backend", "attention_backend"),
    *("max_model_len", "disable_padded_drafter_batch"),
)


class SpeculativeConfig(StrictModel):
    method: Literal["ngram", "mtp", "eagle3"] = "ngram"
    model: str | None = None  # an EAGLE3 head's folder, or its name on the hub
    revision: str | None = None
    num_speculative_tokens: int = Field(gt=0, le=64)
    prompt_lookup_min: int | None = Field(None, gt=0, le=64)
    prompt_lookup_max: int | None = Field(None, gt=0, le=64)
    draft_tensor_parallel_size: Any = None
    enforce_eager: Any = None
    moe_backend: Any = None
    attention_backend: Any = None
    max_model_len: Any = None
    disable_padded_drafter_batch: Any = None

    @property
    def unused_keys(self) -> list[str]:
        return [key for key in UNUSED_KEYS if getattr(self, key) is not None]

    @property
    def ngram_range(self) -> tuple[int, int]:
        """The shortest and longest n-gram. As in vLLM, one given length is used for both."""
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or DEFAULT_NGRAM_LENGTH
        return shortest, self.prompt_lookup_max or shortest

    @model_validator(mode="before")
    @classmethod
    def _with_method(cls, given: Any) -> Any:
        """Translates vLLM's names of the method. A `model` alone is taken for an EAGLE3 head."""
        if not isinstance(given, dict):
            return given
        method, model = given.get("method"), given.get("model")
        if model in NGRAM_MODELS or model in MTP_METHODS:
            method, model = method or model, None
        if str(model).rstrip("/").endswith("-assistant"):
            raise ValueError(f"Gemma's assistant heads are not run. {ADVICE}")
        if method in MTP_METHODS:
            given, method = {"num_speculative_tokens": 1} | given, "mtp"
        method = "ngram" if method == "[ngram]" else method or ("eagle3" if model else "ngram")
        if method not in ("ngram", "mtp", "eagle3"):
            raise ValueError(
                f"the method {str(method)[:80]} is not run; of the draft models and heads, only "
                f"eagle3 and Qwen3.5's mtp are. {ADVICE}"
            )
        if method == "eagle3" and not model:
            raise ValueError("the method eagle3 needs a model: the head's folder or its hub name")
        if method != "eagle3" and model:
            raise ValueError(f"the method {method} takes no model; only eagle3 does")
        return given | {"method": method, "model": model}

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        shortest, longest = self.ngram_range
        if shortest > longest:
            raise ValueError(f"prompt_lookup_min {shortest} is above prompt_lookup_max {longest}")
        return self
