"""vlm-server plan"""

import argparse
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from vlm_server.settings.settings import Settings


def add_flags(parser: argparse.ArgumentParser) -> None:
    about = "Also show what images of these sizes cost."
    options: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "WxH"}
    parser.add_argument("--image", type=_size, help=about, **options)
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from vlm_server.tools.plan import make_plan  # imports torch

    plan = make_plan(settings, arguments.image)
    print(json.dumps(plan, indent=2) if arguments.json else "\n".join(_lines(plan)))


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,5})[xX\u00d7]([1-9]\d{0,5})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1024x768")
    return int(match[1]), int(match[2])


def _lines(plan: dict[str, Any]) -> Iterable[str]:
    yield f"{plan['model']}: world size {plan['world_size']}, on {plan['back_end']}"
    for tower, facts in plan["towers"].items():
        valid = _listed(facts["valid_degrees"])
        yield f"  {tower}: degree {facts['degree']}, {facts['dtype']}. Valid degrees: {valid}"

    yield "\nMemory for each rank, in MiB, with a full KV cache and the largest buckets in use"
    rows = [["ranks", "decoder", "vision encoder", "weights", "KV", "activations", "total"]]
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
    yield from _table(rows)

    yield (
        "\nThe KV cache holds {kv_tokens:,} tokens. Requests that fit at the full length of "
        "{max_model_len:,}: {full_length_requests}. At most {max_num_seqs} run at once.\n"
    ).format(**plan["capacity"])
    yield from (f"{kind}: {_listed(shapes)}" for kind, shapes in plan["graphs"].items() if shapes)
    yield f"With each stage of the vision graphs, {plan['graph_count']} graphs."
    if plan["kernels"]:
        yield "\nKernels"
        yield from (f"  {choice}" for choice in _choices(plan["kernels"]))
    if plan["images"]:
        yield ""
        head = "image", "resized", "views", "patches", "tokens", "vision buckets", "prefill buckets"
        yield from _table([list(head), *map(_image_row, plan["images"])])


def _choices(kernels: list[dict[str, Any]]) -> Iterable[object]:
    from vlm_server.families.nki import Choice

    return (Choice(**kernel) for kernel in kernels)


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


def _table(rows: list[list[str]]) -> Iterable[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  " + "  ".join(map(str.rjust, row, widths)) for row in rows)
