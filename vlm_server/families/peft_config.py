"""Reads the adapter_config.json that PEFT saves, and refuses the options that we do not apply."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

from vlm_server.types.errors import StartError

# These describe the adapter, or matter only in training, or show in the tensors that were saved.
IGNORED_OPTIONS = {
    *("auto_mapping", "inference_mode", "peft_version", "runtime_config", "task_type"),
    *("lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "velora_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("r", "rank_pattern", "bias", "modules_to_save", "use_dora", "ensure_weight_tying"),
    "fan_in_fan_out",
}
READ_OPTIONS = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("lora_alpha", "alpha_pattern", "use_rslora"),
}
# Every other initialisation changes the base model's weights, and PEFT does not save that change.
PLAIN_INITIALISATIONS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
DEFAULT_ALPHA = 8
MERGE_HINT = "Merge it with PEFT's merge_and_unload, and serve the result"


@dataclass(frozen=True)
class PeftConfig:
    base_model: str | None
    revision: str | None
    alpha: float
    alpha_patterns: list[tuple[re.Pattern[str], float]]  # the first that matches applies
    is_rank_stabilised: bool

    @classmethod
    def read(cls, saved: dict[str, Any], name: str) -> Self:
        if (kind := saved.get("peft_type", "LORA")) != "LORA":
            raise StartError(f"the adapter {name} is of type {kind}, not LORA. {MERGE_HINT}")
        known = IGNORED_OPTIONS | READ_OPTIONS
        others = [key for key, value in saved.items() if value and key not in known]
        if (init := saved.get("init_lora_weights", True)) not in PLAIN_INITIALISATIONS:
            others.append(f"init_lora_weights={init}")
        if others:
            raise StartError(
                f"the adapter {name} uses {', '.join(others)}, which we do not apply. {MERGE_HINT}"
            )
        try:
            patterns = [
                (re.compile(rf"(?:^|\.)(?:{pattern})$"), _finite(alpha))
                for pattern, alpha in dict(saved.get("alpha_pattern") or {}).items()
            ]
            alpha = _finite(saved.get("lora_alpha", DEFAULT_ALPHA))
        except (re.error, TypeError, ValueError) as error:
            problem = f"the adapter {name} has a bad lora_alpha or alpha_pattern: {error}"
            raise StartError(problem) from None
        base, revision = saved.get("base_model_name_or_path"), saved.get("revision")
        return cls(base or None, revision, alpha, patterns, bool(saved.get("use_rslora")))

    def scale(self, module: str, rank: int) -> float:
        """Returns the factor of a module's update. The name is the one that the adapter uses."""
        matches = (alpha for pattern, alpha in self.alpha_patterns if pattern.search(module))
        return next(matches, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{number} is not finite")
    return number
