"""How an unknown architecture's config and weight names differ from the nearest family's."""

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
# They tell nothing of the arithmetic of inference.
IDLE_KEYS = re.compile(
    r"_.*|.*_token_id|.*dropout|transformers.*|model_type|torch_dtype|use_cache|initializer_range"
)


class Outline(NamedTuple):
    config: Json  # flat, with dotted keys
    weights: set[str]  # with N for each index

    @property
    def traits(self) -> set[str]:
        """Without where they lie, which says little of a model's kind."""
        keys = {key.rpartition(".")[2] for key in self.config}
        return keys | {name.rpartition(".N.")[2] for name in self.weights if ".N." in name}


def compare(checkpoint: Checkpoint) -> Json:
    """A family is known here by transformers' default model of its type."""
    hf.logging.set_verbosity_error()
    own, source = _outline(checkpoint)
    known = (name for name in registry.model_types() if name in hf.CONFIG_MAPPING)
    configs = {name: hf.AutoConfig.for_model(name) for name in known}
    families = {name: Outline(_flat(c.to_dict()), _built(c)) for name, c in configs.items()}
    nearest = max(families, key=lambda name: _likeness(own.traits, families[name].traits))
    family = families[nearest]
    weights = {"source": source} | _weight_differences(own.weights, family.weights)
    return {
        "model_type": checkpoint.json("config.json").get("model_type"),
        "nearest_family": nearest,
        "refusal": _refusal(nearest, checkpoint),
        "config": _config_differences(own.config, family.config),
        "weights": weights if own.weights else None,
    }


def _outline(checkpoint: Checkpoint) -> tuple[Outline, str]:
    """Where transformers knows the type, it fills in defaults and respells older keys."""
    config, names, source = checkpoint.json("config.json"), _saved(checkpoint), "the checkpoint"
    with contextlib.suppress(Exception):  # it raises many kinds, and the file alone will do
        parsed = hf.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        config = parsed.to_dict()
        if not names:
            names, source = _built(parsed), "transformers' model"
    return Outline(_flat(config), names), source


def _saved(checkpoint: Checkpoint) -> set[str]:
    if index := checkpoint.json("model.safetensors.index.json", optional=True):
        return _patterns(index.get("weight_map", ()))
    if checkpoint.has("model.safetensors"):
        with contextlib.suppress(SafetensorError):  # such as a Git LFS pointer
            return _patterns(safe_open(checkpoint.folder / "model.safetensors", "numpy").keys())
    return set()


def _built(config: Any) -> set[str]:
    sees = hasattr(config, "vision_config")
    kind: Any = hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM
    with torch.device("meta"):
        return _patterns(kind.from_config(config, trust_remote_code=False).state_dict())


def _patterns(names: Iterable[str]) -> set[str]:
    """Every family takes a head of its own or a tied one."""
    return {re.sub(r"\.\d+(?=\.)", ".N", name) for name in names} - {"lm_head.weight"}


def _flat(config: Json) -> Json:
    common = hf.PreTrainedConfig().to_dict().keys()

    def entries(section: Json, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in section.items():
            if key in common or IDLE_KEYS.fullmatch(str(key)):
                continue
            if isinstance(value, dict):
                yield from entries(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    return dict(entries(config, ""))


def _config_differences(own: Json, family: Json) -> Json:
    """Sizes are expected to differ. Words and switches are not."""
    shared = (key for key in own if key in family and own[key] != family[key])
    worded = (key for key in shared if isinstance(own[key], str | bool))
    return {
        "added": {key: own[key] for key in sorted(own.keys() - family.keys())},
        "missing": sorted(family.keys() - own.keys()),
        "changed": {key: {"here": own[key], "family": family[key]} for key in sorted(worded)},
    }


def _weight_differences(own: set[str], family: set[str]) -> Json:
    """A tower under another name is said to have moved, and is compared there."""
    stacks, theirs = _stacks(own), _stacks(family)
    free, moved = sorted(theirs.keys() - stacks.keys()), dict[str, str]()
    for stack in sorted(stacks.keys() - theirs.keys()):
        best = max(free, key=lambda other: _likeness(stacks[stack], theirs[other]), default=None)
        if best and stacks[stack] & theirs[best]:
            free.remove(best)
            moved.update([_without_shared_end(best, stack)])

    def renamed(name: str) -> str:
        old = max((old for old in moved if name.startswith(f"{old}.")), key=len, default=None)
        return name if old is None else moved[old] + name.removeprefix(old)

    family = set(map(renamed, family))
    return {"moved": moved, "added": sorted(own - family), "missing": sorted(family - own)}


def _without_shared_end(one: str, other: str) -> tuple[str, str]:
    (start, _, end), (other_start, _, other_end) = one.rpartition("."), other.rpartition(".")
    shares_end = start and other_start and end == other_end
    return _without_shared_end(start, other_start) if shares_end else (one, other)


def _stacks(names: set[str]) -> dict[str, set[str]]:
    stacks: dict[str, set[str]] = {}
    for stack, _, rest in (name.partition(".N.") for name in names if ".N." in name):
        stacks.setdefault(stack, set()).add(rest)
    return stacks


def _likeness(one: Set[str], other: Set[str]) -> float:
    return len(one & other) / len(one | other)


def _refusal(family: str, checkpoint: Checkpoint) -> str | None:
    """Why the family's own `describe` does not take these configs."""
    try:
        registry.describe_as(family, checkpoint)
    except StartError as error:
        return str(error)
    return None
