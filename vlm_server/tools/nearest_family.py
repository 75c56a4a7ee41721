"""Finds the supported model family most similar to an unknown architecture.

Similarity is the overlap of config keys and weight names. The report lists the differences.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

import torch
import transformers as hf
from safetensors import SafetensorError, safe_open

from vlm_server.families import registry
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.types.errors import StartError

Json = dict[str, Any]
# These config keys do not affect inference.
IGNORED_KEYS = re.compile(
    r"_.*|.*_token_id|.*dropout|transformers.*|model_type|torch_dtype|use_cache|initializer_range"
)


class Outline(NamedTuple):
    config: Json  # flat, with dotted keys
    weights: set[str]  # weight names, with each layer or expert index replaced by N

    @property
    def traits(self) -> set[str]:
        """The config keys and per-layer weight names that similarity is measured on.

        Their prefixes are removed, because similar models often nest the same parts differently.
        """
        keys = {key.rpartition(".")[2] for key in self.config}
        return keys | {name.rpartition(".N.")[2] for name in self.weights if ".N." in name}


def compare(checkpoint: Checkpoint) -> Json:
    """Compares a checkpoint with each family's default model in transformers."""
    hf.logging.set_verbosity_error()
    given, source = _outline(checkpoint)
    known = (name for name in registry.model_types() if name in hf.CONFIG_MAPPING)
    configs = {name: hf.AutoConfig.for_model(name) for name in known}
    families = {
        name: Outline(_flat(c.to_dict()), _model_weight_names(c)) for name, c in configs.items()
    }
    nearest = max(families, key=lambda name: _jaccard(given.traits, families[name].traits))
    family = families[nearest]
    weights = {"source": source} | _weight_differences(given.weights, family.weights)
    return {
        "model_type": checkpoint.json("config.json").get("model_type"),
        "nearest_family": nearest,
        "refusal": _refusal(nearest, checkpoint),
        "config": _config_differences(given.config, family.config),
        "weights": weights if given.weights else None,
    }


def _outline(checkpoint: Checkpoint) -> tuple[Outline, str]:
    """Reads the config and weight names, with transformers' defaults if it knows the type."""
    config = checkpoint.json("config.json")
    names, source = _stored_weight_names(checkpoint), "the checkpoint"
    with contextlib.suppress(Exception):  # on any error, the raw config.json is used
        parsed = hf.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        config = parsed.to_dict()
        if not names:
            names, source = _model_weight_names(parsed), "transformers' model"
    return Outline(_flat(config), names), source


def _stored_weight_names(checkpoint: Checkpoint) -> set[str]:
    if index := checkpoint.json("model.safetensors.index.json", optional=True):
        return _name_patterns(index.get("weight_map", ()))
    if checkpoint.has("model.safetensors"):
        with contextlib.suppress(SafetensorError):  # such as a Git LFS pointer
            return _name_patterns(
                safe_open(checkpoint.folder / "model.safetensors", "numpy").keys()
            )
    return set()


def _model_weight_names(config: Any) -> set[str]:
    has_vision = hasattr(config, "vision_config")
    kind: Any = hf.AutoModelForImageTextToText if has_vision else hf.AutoModelForCausalLM
    with torch.device("meta"):
        return _name_patterns(kind.from_config(config, trust_remote_code=False).state_dict())


def _name_patterns(names: Iterable[str]) -> set[str]:
    """Replaces indices with N. The LM head is dropped, since any family may tie it."""
    return {re.sub(r"\.\d+(?=\.)", ".N", name) for name in names} - {"lm_head.weight"}


def _flat(config: Json) -> Json:
    common = hf.PreTrainedConfig().to_dict().keys()

    def entries(section: Json, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in section.items():
            if key in common or IGNORED_KEYS.fullmatch(str(key)):
                continue
            if isinstance(value, dict):
                yield from entries(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    return dict(entries(config, ""))


def _config_differences(given: Json, family: Json) -> Json:
    """Lists added and missing keys, and changed strings and booleans.

    Changed numbers are not listed, because one family serves models of many sizes.
    """
    shared = (key for key in given if key in family and given[key] != family[key])
    non_numeric = (key for key in shared if isinstance(given[key], str | bool))
    return {
        "added": {key: given[key] for key in sorted(given.keys() - family.keys())},
        "missing": sorted(family.keys() - given.keys()),
        "changed": {
            key: {"here": given[key], "family": family[key]} for key in sorted(non_numeric)
        },
    }


def _weight_differences(given: set[str], family: set[str]) -> Json:
    """Lists added and missing weights. A layer list with a new prefix is reported as moved."""
    stacks, theirs = _layer_lists(given), _layer_lists(family)
    free, moved = sorted(theirs.keys() - stacks.keys()), dict[str, str]()
    for stack in sorted(stacks.keys() - theirs.keys()):
        best = max(free, key=lambda other: _jaccard(stacks[stack], theirs[other]), default=None)
        if best and stacks[stack] & theirs[best]:
            free.remove(best)
            moved.update([_strip_common_suffix(best, stack)])

    def renamed(name: str) -> str:
        old = max((old for old in moved if name.startswith(f"{old}.")), key=len, default=None)
        return name if old is None else moved[old] + name.removeprefix(old)

    family = set(map(renamed, family))
    return {"moved": moved, "added": sorted(given - family), "missing": sorted(family - given)}


def _strip_common_suffix(one: str, other: str) -> tuple[str, str]:
    (start, _, end), (other_start, _, other_end) = one.rpartition("."), other.rpartition(".")
    has_common_suffix = start and other_start and end == other_end
    return _strip_common_suffix(start, other_start) if has_common_suffix else (one, other)


def _layer_lists(names: set[str]) -> dict[str, set[str]]:
    stacks: dict[str, set[str]] = {}
    for stack, _, rest in (name.partition(".N.") for name in names if ".N." in name):
        stacks.setdefault(stack, set()).add(rest)
    return stacks


def _jaccard(one: Set[str], other: Set[str]) -> float:
    return len(one & other) / len(one | other)


def _refusal(family: str, checkpoint: Checkpoint) -> str | None:
    """Returns the error with which the family's `describe` refuses these configs, if any."""
    try:
        registry.describe_as(family, checkpoint)
    except StartError as error:
        return str(error)
    return None
