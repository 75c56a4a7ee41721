"""Matches the tensors of a PEFT LoRA adapter to a checkpoint's, and refuses what matches none."""

import re
from dataclasses import replace
from pathlib import Path

from vlm_server.families.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint
from vlm_server.families.peft_config import MERGE_HINT, PeftConfig
from vlm_server.families.stored import VALUE_TENSORS, read_header, tensor_names
from vlm_server.kernels.adapter_spec import AdapterSpec, ModuleUpdate
from vlm_server.text_decoder.config import LM_HEAD, DecoderConfig
from vlm_server.types.errors import StartError

PEFT_PREFIX = "base_model.model."
# Versions of transformers nest the same modules in different wrappers, and an adapter may have
# been trained on the text model alone. So names are compared without these parts.
WRAPPERS = {"model", "language_model", "text_model", "base_layer"}
LORA_TENSOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
MAX_NAMES_SHOWN = 3


def read_config(folder: Path, name: str) -> PeftConfig:
    return PeftConfig.read(Checkpoint(folder).json(ADAPTER_CONFIG), name)


def to_merge(name: str, folder: Path, base: Checkpoint, decoder: DecoderConfig) -> AdapterSpec:
    """Describes an adapter that changes the base's weights as they are loaded."""
    if base.quantization():
        raise StartError(
            f"the base of the adapter {name} is quantized, so they cannot be merged. Serve the "
            f"base with --enable-lora --lora-modules NAME={name}"
        )
    spec = _describe(name, folder, base, decoder)
    changed = {*spec.replaced, *(f"{module}.weight" for module in spec.updates)}
    if (table := decoder.spec().host_table) and table.tensor in changed:
        raise StartError(f"the adapter {name} changes {table.tensor}. {MERGE_HINT}")
    tied = [f"{LM_HEAD}.weight", f"{decoder.embeddings}.weight"]
    if not (decoder.tie_word_embeddings and changed.intersection(tied)):
        return spec
    # PEFT changes each of the two on its own, so both start from the one that is stored.
    stored = max(tied, key=tensor_names(base).__contains__)
    return replace(spec, untied=dict.fromkeys(tied, stored))


def to_run_beside(name: str, folder: Path, base: Checkpoint, decoder: DecoderConfig) -> AdapterSpec:
    """Describes an adapter that shares the base's weights with others."""
    spec = _describe(name, folder, base, decoder)
    tables = {LM_HEAD, *(module for module, each in spec.updates.items() if each.is_transposed)}
    problems = {
        "has whole trained tensors (modules_to_save or bias)": [*spec.replaced],
        "uses DoRA": [module for module, each in spec.updates.items() if each.magnitude],
        "changes the embeddings or the head": [*tables.intersection(spec.updates)],
    }
    for problem, names in problems.items():
        if names:
            raise StartError(
                f"the adapter {name} {problem}, such as {min(names)}, so it cannot share its "
                f"base. Serve it alone, which merges it: vlm-server serve {folder}"
            )
    return spec


def _describe(name: str, folder: Path, base: Checkpoint, decoder: DecoderConfig) -> AdapterSpec:
    """The result is empty if `plan` has left the weights of the adapter or the base on the hub."""
    config, spec = read_config(folder, name), AdapterSpec(name, folder / ADAPTER_WEIGHTS)
    if not (spec.file.is_file() and (stored := tensor_names(base))):
        return spec
    if decoder.tie_word_embeddings:
        stored |= {f"{LM_HEAD}.weight", f"{decoder.embeddings}.weight"}
    tensors = {_comparable(tensor): tensor for tensor in stored}
    split = (tensor.rpartition(".") for tensor in stored)
    modules = {_comparable(module): module for module, _, kind in split if kind in VALUE_TENSORS}

    shapes, unmatched = _shapes(spec), []
    by_module: dict[str, dict[str, str]] = {}  # the tensors of each kind, by the adapter's names
    for tensor in shapes:
        own_name = tensor.removeprefix(PEFT_PREFIX)
        if (match := LORA_TENSOR.fullmatch(own_name)) and _comparable(match[1]) in modules:
            by_module.setdefault(match[1], {})[match[2]] = tensor
        elif target := tensors.get(_comparable(own_name)):
            spec.replaced[target] = tensor
        else:
            unmatched.append(tensor)
    if unmatched:
        raise StartError(
            f"{len(unmatched)} of the {len(shapes)} tensors of the adapter {name} match nothing in "
            f"{base.folder}, such as {', '.join(sorted(unmatched)[:MAX_NAMES_SHOWN])}. It was "
            f"trained on {config.base_model or 'a model that it does not name'}"
        )
    for module, kinds in by_module.items():
        magnitude, prefix = kinds.pop("magnitude_vector", None), "embedding_" * ("A" not in kinds)
        a, b = kinds.get(f"{prefix}A", ""), kinds.get(f"{prefix}B", "")
        ranks = shapes.get(a, [])[:1] + shapes.get(b, [])[1:2]
        if len(kinds) != 2 or len(ranks) != 2 or not 0 < ranks[0] == ranks[1] or len(shapes[a]) < 2:
            raise StartError(f"the adapter {name} lacks an A and a B of one rank for {module}")
        if magnitude and prefix:
            raise StartError(f"the adapter {name} uses DoRA on the table {module}. {MERGE_HINT}")
        update = ModuleUpdate(a, b, config.scale(module, ranks[0]), magnitude, bool(prefix))
        spec.updates[modules[_comparable(module)]] = update
    return spec


def _shapes(adapter: AdapterSpec) -> dict[str, list[int]]:
    try:
        shapes = {tensor.name: tensor.shape for tensor in read_header(adapter.file)}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartError(f"{adapter.file} is damaged or cut short: {error}") from error
    if not shapes:
        raise StartError(f"{adapter.file} holds no tensors")
    return shapes


def _comparable(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)
