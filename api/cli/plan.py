"""The `vlm-server plan` command, which prints what serving a model would take."""

import argparse
import itertools
import json
import textwrap
from collections.abc import Iterable
from functools import partial
from typing import Any

from vlm_server.api.cli.flags import flag
from vlm_server.api.cli.values import image_size
from vlm_server.settings.hardware import GpuInfo
from vlm_server.settings.settings import Settings
from vlm_server.tools.gpu_cards import DEFAULT_CARD, GIB_BY_CARD, card
from vlm_server.tools.tables import format_table
from vlm_server.types.errors import StartError

MAX_SIDE = 999_999  # the longest side for --image; it can be large, as no pixels are allocated


def add_flags(parser: argparse.ArgumentParser) -> None:
    about = "Image sizes in pixels. The plan shows the patches, tokens and buckets of each."
    options: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "WxH"}
    size = partial(image_size, max_side=MAX_SIDE)
    parser.add_argument("--image", type=size, help=about, **options)
    about = (
        f"Plan for CUDA on this GPU: one of {', '.join(GIB_BY_CARD)}, or a size such as 47.5GiB. "
        f"Default: this machine's, or else an {DEFAULT_CARD}."
    )
    parser.add_argument("--gpu", type=_gpu, metavar="CARD", help=about)
    parser.add_argument("--json", action="store_true", help="Print the plan as JSON.")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from vlm_server.families.registry import UnknownFamily
    from vlm_server.tools.plan import make_plan  # imports torch

    try:
        plan = make_plan(settings, arguments.image, arguments.gpu)
    except UnknownFamily as unknown:
        from vlm_server.tools.nearest_family import compare  # imports transformers

        found = compare(unknown.checkpoint)
        print(json.dumps(found, indent=2) if arguments.json else "\n".join(_differences(found)))
        raise
    print(json.dumps(plan, indent=2) if arguments.json else "\n".join(_lines(plan)), flush=True)
    if plan["refusal"]:
        raise StartError(f"serve would refuse this set-up: {plan['refusal']}")


def _gpu(text: str) -> GpuInfo:
    try:
        return card(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _lines(plan: dict[str, Any]) -> Iterable[str]:
    yield f"{plan['model']}: world size {plan['world_size']}, on {plan['back_end']}"
    if gpu := plan["gpu"]:
        source = "assumed" if gpu["is_assumed"] else "this machine's"
        yield f"  {gpu['name']} with {gpu['bytes'] / 2**30:.1f} GiB ({source}; --gpu names another)"
    for tower, facts in plan["towers"].items():
        size, valid = facts["degree"], _listed(facts["valid_degrees"])
        yield f"  {tower}: {facts['dtype']}, tensor-parallel size {size} (valid: {valid})"
    if method := plan["checkpoint_format"]:
        yield f"  The checkpoint's {method} layers are served as they are stored."
    if plan["quantization"]:
        yield f"  Float weights are quantized with {plan['quantization']} while loading."

    yield "\nMemory for each rank, in MiB, with a full KV cache and the largest buckets in use"
    header = "ranks", "decoder", "vision encoder", "weights", "KV", "activations", "total"
    rows = []
    for _, same in itertools.groupby(plan["ranks"], lambda rank: rank["bytes"]):
        ranks = list(same)
        shards, encoders = (_range(ranks, key) for key in ("vision_shard", "encoder"))
        rows.append(
            [
                _range(ranks, "rank"),
                _range(ranks, "text_shard", "shard "),
                f"copy {encoders}, shard {shards}" if encoders != "-" else "-",
                *(f"{size / 2**20:,.0f}" for size in ranks[0]["bytes"].values()),
            ]
        )
    yield format_table(header, rows, left=3, indent=2)
    if table := plan["host_table"]:
        yield "A table of {rows:,} x {width:,} embeddings stays on disk.".format(**table)

    yield from _cache_lines(plan["caches"], plan["capacity"])
    yield ""
    yield from (f"{kind}: {_listed(shapes)}" for kind, shapes in plan["graphs"].items() if shapes)
    yield f"With each stage of the vision graphs, {plan['graph_count']} graphs."
    if plan["kernels"]:
        yield "\nKernels"
        yield from (f"  {choice}" for choice in _choices(plan["kernels"]))
    if plan["images"]:
        yield ""
        head = "image", "resized", "views", "patches", "tokens", "vision buckets", "prefill buckets"
        yield format_table(head, map(_image_row, plan["images"]), left=2, indent=2)
    if plan["would_fit_with"]:
        yield "\nThe model does not fit in memory. It would with any one of these lines:"
        yield from (f"  {_as_flags(changes)}" for changes in plan["would_fit_with"])
    elif plan["refusal"]:
        yield "\nThe model does not fit in memory, and no option that plan tries makes it fit."


def _as_flags(changes: dict[str, Any]) -> str:
    return " ".join(
        f"(no {flag(name)})" if value is None else f"{flag(name)} {value}"
        for name, value in changes.items()
    )


def _cache_lines(caches: list[dict[str, Any]], capacity: dict[str, int]) -> Iterable[str]:
    if len(caches) > 1:
        yield "\nThe pools of each rank's KV cache"
        header = (
            "kind",
            "layers",
            "pages or slots",
            "a full-length request holds",
            "KiB each",
            "MiB",
        )
        rows = (
            [
                cache["kind"],
                *(f"{cache[key]:,}" for key in ("layers", "pages", "pages_per_request")),
                f"{cache['page_bytes'] / 2**10:,.0f}",
                f"{cache['bytes'] / 2**20:,.0f}",
            ]
            for cache in caches
        )
        yield format_table(header, rows, left=1, indent=2)
    yield (
        "\nThe KV cache holds {kv_tokens:,} tokens. Requests that fit at the full length of "
        "{max_model_len:,}: {full_length_requests}. At most {max_num_seqs} run at once."
    ).format(**capacity)
    if capacity["state_slots"]:
        yield "Snapshots of the state that fit beside them: {snapshots:,}.".format(**capacity)


def _choices(kernels: list[dict[str, Any]]) -> Iterable[object]:
    from vlm_server.planning.nki import KernelChoice

    return (KernelChoice(**kernel) for kernel in kernels)


def _differences(found: dict[str, Any]) -> Iterable[str]:
    family, config, weights = found["nearest_family"], found["config"], found["weights"]
    yield f"No family serves model type {found['model_type']!r}. The nearest is {family}."
    refusal = found["refusal"]
    yield f"It refuses these configs: {refusal}" if refusal else "It can read these configs."
    yield f"\nConfig, beside {family}'s (+ only here, - only there, ~ another value)"
    lines = [f"  + {key} = {_brief(value)}" for key, value in config["added"].items()]
    lines += (f"  - {key}" for key in config["missing"])
    for key, values in config["changed"].items():
        lines.append(f"  ~ {key} = {_brief(values['here'])}, not {_brief(values['family'])}")
    yield from lines or ["  The same keys."]
    if weights is None:
        yield "\nTo compare weight names too, give a folder that holds the safetensors."
        return
    yield f"\nWeight names, from {weights['source']} (> the same part under another name)"
    lines = [f"  > {here}, for {there}" for there, here in weights["moved"].items()]
    lines += (f"  + {name}" for name in weights["added"])
    lines += (f"  - {name}" for name in weights["missing"])
    yield from lines or ["  The same names."]


def _brief(value: Any) -> str:
    return textwrap.shorten(json.dumps(value), 60, placeholder=" ...")


def _image_row(image: dict[str, Any]) -> list[str]:
    return [
        *("{}x{}".format(*image[key]) for key in ("size", "resized")),
        *(f"{image[key]:,}" for key in ("views", "patches", "tokens")),
        *(
            f"{_listed(image[f'{kind}_buckets'])} ({image[f'{kind}_padding']:.0%} padding)"
            for kind in ("vision", "prefill")
        ),
    ]


def _range(ranks: list[dict[str, Any]], key: str, label: str = "") -> str:
    if ranks[0][key] is None:
        return "-"
    low, high = (end(rank[key] for rank in ranks) for end in (min, max))
    return f"{label}{low}" if low == high else f"{label}{low}-{high}"


def _listed(values: list[Any]) -> str:
    return " ".join(map(str, values))
