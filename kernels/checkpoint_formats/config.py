"""Reads how a checkpoint is quantized from its configs, without torch.

The readers go by each module's tensors. They need the config only for what no tensor tells.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]
GROUP_UNIT = 32  # the kernels take groups that are multiples of this
ALTERNATIVES = (
    "use the unquantized checkpoint, on a CPU with --quantization int4 or int8, or one in FP8, "
    "AWQ, GPTQ or compressed-tensors (W4A16, W8A16, W8A8 or FP8)"
)
EVERY_MODULE = ".*"
DEFAULT_FP8_BLOCK = 128, 128  # transformers', where vLLM's checkpoints have no blocks
# Keys that change what a layer computes, under any method.
REFUSED_KEYS = {
    **dict.fromkeys(
        ("transform_config", "rotation", "rotation_config", "spinquant_config"),
        "rotates its weights and activations",
    ),
    "adapter": "needs a low-rank correction",
    "moe_sparsity_config": "has pruned experts",
}
# The layout of the tensors for each of AutoRound's `packing_format`s.
AUTO_ROUND_LAYOUTS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "gemm"),
}


class Scheme(NamedTuple):
    """The way in which some modules are stored."""

    bits: int
    is_float: bool
    group_size: int  # the inputs that share a scale; 0 for all of them
    block_rows: int = 1  # the outputs that share a scale, if the scales are per block
    targets: str = EVERY_MODULE  # a regular expression for the start of the modules' names
    required: frozenset[str] = frozenset()  # otherwise optional tensors that each module needs


class QuantizationConfig(NamedTuple):
    method: str  # "fp8", "compressed-tensors", "awq" or "gptq"
    schemes: tuple[Scheme, ...]  # a module has the first that targets it
    ignored: str  # a regular expression for the start of the names of unquantized modules
    zeros_minus_one: bool = False  # GPTQ's first format stores each zero point minus one
    is_symmetric: bool = False  # GPTQ's `sym`: each zero point is in the middle of the range
    scales_divide: bool = False  # GPTQModel's FP8 divides by `weight_scale_inv`

    @property
    def block_sizes(self) -> list[tuple[int, int]]:
        sizes = [(scheme.block_rows, scheme.group_size) for scheme in self.schemes]
        return [*sizes, DEFAULT_FP8_BLOCK] if self.method == "fp8" else sizes

    def required_for(self, bits: int, is_float: bool) -> list[str]:
        """Lists the otherwise optional tensors that every scheme of this number type needs."""
        alike = [each for each in self.schemes if (each.bits, each.is_float) == (bits, is_float)]
        kinds = {kind for each in alike for kind in each.required}
        return sorted(kind for kind in kinds if all(kind in each.required for each in alike))

    def scheme_of(self, module: str) -> Scheme | None:
        """Returns the scheme that targets a module, even if the module is also ignored."""
        return next((each for each in self.schemes if re.match(each.targets, module)), None)


def unsupported(what: str) -> ValueError:
    return ValueError(f"the checkpoint {what}, which is not supported: {ALTERNATIVES}")


def read_quantization(folder: Path) -> QuantizationConfig | None:
    """Returns None for an unquantized checkpoint. Raises ValueError for one that we cannot read."""
    if not (section := _find_section(folder)):
        return None
    parsers = {
        "fp8": _fp8,
        "compressed-tensors": _compressed_tensors,
        "awq": _awq,
        "gptq": _gptq,
        "auto-round": _auto_round,
    }
    try:
        if (method := _format_name(section)) not in parsers:
            raise unsupported(f"is quantized with {method}")
        _check_common_keys(section)
        config = parsers[method](section)
        for pattern in config.ignored, *(scheme.targets for scheme in config.schemes):
            re.compile(pattern)
    except KeyError as error:
        raise ValueError(f"quantization_config lacks the key {error}") from error
    except (TypeError, AttributeError, re.error) as error:
        raise ValueError(f"a value in quantization_config is wrong: {error}") from error
    for scheme in config.schemes:
        if scheme.bits not in ((8,) if scheme.is_float else (4, 8)):
            kind = "floats" if scheme.is_float else "integers"
            raise unsupported(f"stores weights as {scheme.bits}-bit {kind}")
        if scheme.group_size % GROUP_UNIT:
            raise unsupported(f"has groups of {scheme.group_size}, no multiple of {GROUP_UNIT}")
    return config if config.schemes else None


def _find_section(folder: Path) -> Json | None:
    def read(name: str) -> Json:
        file = folder / name
        return dict(json.loads(file.read_text("utf-8-sig"))) if file.is_file() else {}

    config = read("config.json")
    if isinstance(mlx := config.get("quantization"), dict) and "group_size" in mlx:
        return {"quant_method": "MLX"}
    separate = {"quant_method": "gptq"} | keys if (keys := read("quantize_config.json")) else {}
    for section in config, config.get("text_config"):
        for key in "quantization_config", "compression_config":
            if isinstance(section, dict) and section.get(key):
                # GPTQModel goes by its own file, whose keys config.json may have lost.
                is_same = dict(section[key]).get("quant_method") == separate.get("quant_method")
                return (separate if is_same else {}) | dict(section[key])
    if separate:
        return separate
    modelopt = read("hf_quant_config.json")
    return {"quant_method": "modelopt"} | modelopt if modelopt else None


def _format_name(section: Json) -> str:
    """Returns `quant_method`, or the name under which users know a format that we do not read."""
    formats = re.findall(r'"(?:format|quant_algo|quant_method)": "([^"]*)"', json.dumps(section))
    if found := re.search("NVFP4|MXFP[468]", " ".join(formats).upper()):
        return found[0]
    if section.get("load_in_4bit") or section.get("load_in_8bit"):
        return "bitsandbytes"
    return str(section.get("quant_method") or "a method that it does not name")


def _check_common_keys(section: Json) -> None:
    for key, what in REFUSED_KEYS.items():
        if section.get(key):
            raise unsupported(f"{what} ({key})")
    if (words := section.get("pack_dtype") or "int32") not in ("int32", "torch.int32"):
        raise unsupported(f"packs its weights into {words} (pack_dtype)")


def _fp8(section: Json) -> QuantizationConfig:
    for key in "fmt", "format", "expert_dtype":
        if (kind := section.get(key) or "fp8") not in ("fp8", "e4m3", "float8_e4m3fn"):
            raise unsupported(f"stores weights as {kind} ({key})")
    rows, columns = section.get("weight_block_size") or (1, 0)
    ignored = section.get("modules_to_not_convert") or section.get("ignored_layers") or ()
    scheme = Scheme(8, True, columns, rows)
    divide = section.get("weight_scale_semantics") == "inverse"
    return QuantizationConfig("fp8", (scheme,), _containing(ignored), scales_divide=divide)


def _compressed_tensors(section: Json) -> QuantizationConfig:
    sparsity = (section.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise unsupported(f"is compressed as {sparsity}")
    status = section.get("quantization_status") or "initialized"
    schemes = []
    for group in (section.get("config_groups") or {}).values():
        layout = group.get("format") or section.get("format") or "dense"
        if not (weights := group.get("weights")) or status == "decompressed":
            continue
        if layout == "dense":
            if status != "compressed":  # the library then rounds the floats in every forward pass
                raise unsupported(f"has weights that are not yet rounded (dense and {status})")
            continue
        if not re.fullmatch("(pack|int|float|naive)-quantized|mixed-precision", layout):
            raise unsupported(f"is compressed as {layout}")
        if (kind := weights.get("type", "int").lower()) not in ("int", "float"):
            raise unsupported(f"has weights of the type {kind}")
        if weights.get("strategy") == "tensor_group":
            raise unsupported("has two levels of scales (tensor_group)")
        rows, columns = weights.get("block_structure") or (1, weights.get("group_size") or 0)
        targets = _targeted(group["targets"])
        needs = [] if weights.get("symmetric", True) else ["weight_zero_point"]
        needs += ["weight_g_idx"] if weights.get("actorder") in (True, "group", "dynamic") else []
        number_type = weights["num_bits"], kind == "float"
        schemes.append(Scheme(*number_type, max(columns, 0), rows, targets, frozenset(needs)))
    schemes.sort(key=lambda scheme: scheme.targets == EVERY_MODULE)
    ignored = _targeted(section.get("ignore") or ())
    return QuantizationConfig("compressed-tensors", tuple(schemes), ignored)


def _awq(section: Json) -> QuantizationConfig:
    layout = section.get("version") or section.get("format") or section.get("checkpoint_format")
    layout = "llm-awq" if section.get("backend") == "llm-awq" else str(layout or "gemm").lower()
    if layout != "gemm":
        raise unsupported(f"has AWQ's {layout} layout")
    if (bits := section.get("bits", 4)) != 4:
        raise unsupported(f"has AWQ with {bits} bits")
    scheme = Scheme(4, False, max(section.get("group_size", 128), 0))
    ignored = _containing(section.get("modules_to_not_convert") or ())
    schemes = _requiring("qzeros", [scheme]) if section.get("zero_point", True) else (scheme,)
    return QuantizationConfig("awq", schemes, ignored)


def _gptq(section: Json) -> QuantizationConfig:
    layout = section.get("checkpoint_format") or section.get("format") or "gptq"
    if section.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
        raise unsupported(f"has GPTQ's {'marlin' if layout == 'gptq' else layout} layout")
    # `dynamic` overrides keys for some modules, or with "-:" leaves those modules unquantized.
    dynamic = section.get("dynamic") or {}
    ignored = [key[2:] for key in dynamic if key.startswith("-:")]
    ignored += [] if section.get("lm_head") else ["lm_head"]
    rules = [(k.removeprefix("+:"), section | dynamic[k]) for k in dynamic if k[:2] != "-:"]
    schemes = tuple(
        Scheme(keys["bits"], False, max(keys.get("group_size", 128), 0), targets=pattern)
        for pattern, keys in (*rules, (EVERY_MODULE, section))
    )
    has_groups = all(scheme.group_size for scheme in schemes)
    is_reordered = has_groups and section.get("desc_act") and not section.get("static_groups")
    return QuantizationConfig(
        "gptq",
        _requiring("g_idx", schemes) if is_reordered else schemes,
        _any_of(ignored),
        zeros_minus_one=layout == "gptq",
        is_symmetric=bool(section.get("sym", True)),
    )


def _auto_round(section: Json) -> QuantizationConfig:
    """AutoRound stores GPTQ's or AWQ's tensors, so this returns a config of one of those."""
    overrides = section.get("extra_config") or {}  # for a module's name or a pattern
    targets: dict[tuple[int, int], list[str]] = {}  # by bits and group size
    ignored = [] if "lm_head" in overrides else ["lm_head"]
    for pattern, own in (*overrides.items(), (EVERY_MODULE, {})):
        keys = section | {key: value for key, value in own.items() if value is not None}
        if keys["bits"] >= 16 and own:
            ignored.append(f"(?:{pattern})$")
            continue
        _check_common_keys(keys)
        if not re.fullmatch("(opt_)?(rtn_)?int(_a?sym)?", kind := keys.get("data_type", "int")):
            raise unsupported(f"has AutoRound's data type {kind}")
        if keys.get("act_bits", 16) < 16:
            raise unsupported("has AutoRound's quantized activations (act_bits)")
        if own:
            sizes = keys["bits"], max(keys["group_size"], 0)
            targets.setdefault(sizes, []).append(f"(?:{pattern})$")
    if not (layout := AUTO_ROUND_LAYOUTS.get(section["packing_format"])):
        raise unsupported(f"is packed as {section['packing_format']}")
    schemes = (
        *(Scheme(bits, False, size, targets=_any_of(x)) for (bits, size), x in targets.items()),
        Scheme(section["bits"], False, max(section["group_size"], 0)),
    )
    if layout != "gemm":
        return QuantizationConfig("gptq", schemes, _any_of(ignored), layout == "gptq")
    if (bits := max(scheme.bits for scheme in schemes)) != 4:
        raise unsupported(f"has AWQ with {bits} bits")
    return QuantizationConfig("awq", _requiring("qzeros", schemes), _any_of(ignored))


def _requiring(kind: str, schemes: Iterable[Scheme]) -> tuple[Scheme, ...]:
    return tuple(scheme._replace(required=frozenset([kind])) for scheme in schemes)


def _containing(paths: Iterable[str]) -> str:
    """Matches the head, and the modules in whose names one of these dotted paths occurs."""
    patterns = (re.escape(path).replace(r"\*", ".*") for path in (*paths, "lm_head"))
    return rf"(?:.*\.)?(?:{_any_of(patterns)})(?:\.|$)"


def _targeted(targets: Iterable[str]) -> str:
    """Matches compressed-tensors' targets: a class, "re:" and a pattern, or a whole name."""
    if "Linear" in (targets := list(targets)):
        return EVERY_MODULE
    return _any_of(x[3:] if x.startswith("re:") else f"{re.escape(x)}$" for x in targets)


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)"
