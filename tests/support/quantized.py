"""Writes quantized checkpoints, each beside a dequantized copy in floats.

Each format's own library says what its tensors stand for. GPTQ's library has a make target of its
own, `test-gptq`, so here its copy follows from the values before they are packed.
"""

import json
import re
import shutil
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

# The matrices that published checkpoints quantize.
DECODER = r"(?!.*vis).*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?"


class Format(NamedTuple):
    config: dict
    quantize: Any  # from a matrix to its tensors by their last names, and the floats they stand for


def fp8(block):
    config = FineGrainedFP8Config(weight_block_size=block)
    library = SimpleNamespace(quantization_config=config)

    def quantize(weight):
        rows, columns = weight.shape[-2:]
        height, width = block or (rows, columns)
        whole = F.pad(weight, (0, -columns % width, 0, -rows % height))  # as the library needs
        values, scales = Fp8Quantize(library).convert({"x.weight": whole}).values()
        given = {"weight": values, "weight_scale_inv": scales}
        floats = Fp8Dequantize(library).convert(given)["weight"][..., :rows, :columns]
        scales = scales if block else scales[..., 0, 0]
        return {"weight": values[..., :rows, :columns], "weight_scale_inv": scales}, floats

    return Format({"quant_method": "fp8", "weight_block_size": block}, quantize)


def compressed(layout, bits, strategy, **keys):
    weights = {"num_bits": bits, "strategy": strategy} | keys
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def quantize(weight):
        if weight.dim() == 3:  # fused experts
            each, floats = zip(*map(quantize, weight), strict=True)
            stacked = {kind: torch.stack([one[kind] for one in each]) for kind in each[0]}
            return stacked, torch.stack(floats)
        rows, columns = weight.shape
        height, width = keys.get("block_structure") or (1, keys.get("group_size", columns))
        height = rows if strategy == "tensor" else height
        blocks = F.pad(weight, (0, -columns % width, 0, -rows % height))
        blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        if strategy == "tensor":
            scales, zeros = scales.flatten(), zeros.flatten()
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return Format(config | {"ignore": ["lm_head", "re:.*vis"]}, quantize)


def awq(group_size=32):
    def quantize(weight):
        """Draws random words, so that only the library decides what they mean."""
        rows, columns = weight.shape
        words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32)
        tensors = {
            "qweight": words((columns, rows // 8)),
            "qzeros": words((columns // group_size, rows // 8)),
            "scales": (torch.rand(columns // group_size, rows) * weight.std() / 4).half(),
        }
        converter = AutoAWQConverter(group_size=group_size)
        converted = converter.process({f"x.{name}": x for name, x in tensors.items()})
        state = {name.removeprefix("x."): x for name, x in converted.items()}
        state["weight_scale"] = state["weight_scale"].float()
        weights = {"num_bits": 4, "group_size": group_size, "symmetric": False}
        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        compressor = BaseCompressor.get_value_from_registry("pack-quantized")
        return tensors, compressor.decompress(state, scheme)["weight"]

    return Format({"quant_method": "awq", "bits": 4, "group_size": group_size}, quantize)


def gptq(bits, group_size=64, layout="gptq", act_order=False):
    def packed(values, dim):
        return pack_to_int32((values - (1 << bits - 1)).to(torch.int8), bits, dim)

    def quantize(weight):
        rows, columns = weight.shape
        # Layers with the same inputs have the same order, as after calibration.
        shuffled = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
        groups = (shuffled if act_order else torch.arange(columns)) // group_size
        shape = rows, int(groups.max()) + 1
        values, zeros = torch.randint(1 << bits, weight.shape), torch.randint(1 << bits, shape)
        scales = (torch.rand(shape) * weight.std() * 4 / (1 << bits)).half()
        ones = packed(torch.ones_like(zeros), 0) if layout == "gptq" else 0
        tensors = {"qweight": packed(values, 1).T, "qzeros": (packed(zeros, 0) - ones).T}
        tensors |= {"scales": scales.T, "g_idx": groups.int()}
        return tensors, (values - zeros[:, groups]) * scales[:, groups].float()

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size}
    return Format(config | {"checkpoint_format": layout, "desc_act": act_order}, quantize)


def auto_round(stored, packing):
    """AutoRound stores another format's tensors, without GPTQ's g_idx."""

    def quantize(weight):
        tensors, floats = stored.quantize(weight)
        return {kind: x for kind, x in tensors.items() if kind != "g_idx"}, floats

    config = {key: stored.config[key] for key in ("bits", "group_size")}
    return Format(config | {"quant_method": "auto-round", "packing_format": packing}, quantize)


FORMATS = {
    "fp8 blocks": fp8((32, 64)),
    "fp8 tensors": fp8(None),
    "w4a16": compressed("pack-quantized", 4, "group", group_size=32),
    "w4a16 asymmetric": compressed("pack-quantized", 4, "group", group_size=64, symmetric=False),
    "w8a16": compressed("pack-quantized", 8, "channel"),
    "w8a8": compressed("int-quantized", 8, "channel"),
    "w8a8 asymmetric": compressed("int-quantized", 8, "channel", symmetric=False),
    "compressed fp8 channels": compressed("float-quantized", 8, "channel", type="float"),
    "compressed fp8 tensors": compressed("float-quantized", 8, "tensor", type="float"),
    "compressed fp8 blocks": compressed(
        "float-quantized", 8, "block", type="float", block_structure=[32, 64]
    ),
    "awq": awq(),
    "gptq": gptq(4),
    "gptq 8": gptq(8),
    "gptq v2": gptq(4, layout="gptq_v2"),
    "gptq act-order": gptq(4, act_order=True),
    "auto-round": auto_round(gptq(4), "auto_round:auto_gptq"),
    "auto-round v2": auto_round(gptq(8, layout="gptq_v2"), "auto_round"),
    "auto-round awq": auto_round(awq(), "auto_round:auto_awq"),
}


def write_quantized(source, folder, name, pattern=DECODER):
    """Quantizes the matching matrices. Returns the checkpoint and its dequantized copy."""
    torch.manual_seed(0)
    plain = {k: x for file in source.glob("*.safetensors") for k, x in load_file(file).items()}
    stored, floats = dict(plain), dict(plain)
    for tensor in filter(re.compile(pattern).fullmatch, sorted(plain)):
        tensors, floats[tensor] = FORMATS[name].quantize(stored.pop(tensor).float())
        module = tensor.removesuffix("weight")
        for kind, x in tensors.items():  # fused experts are no module: they have no ".weight"
            stored[module + (kind.removeprefix("weight") if module == tensor else kind)] = x
    for kind, tensors in ("given", stored), ("dequantized", floats):
        shutil.copytree(source, folder / kind, ignore=shutil.ignore_patterns("model*"))
        contiguous = {k: x.clone(memory_format=torch.contiguous_format) for k, x in tensors.items()}
        save_file(contiguous, folder / kind / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = FORMATS[name].config
    (folder / "given/config.json").write_text(json.dumps(config))
    return folder / "given", folder / "dequantized"
