"""Runs transformers in bfloat16, quantized as the settings say, to measure that precision's error.

It shares no quantization code with the kernels, so a fault in the kernels cannot hide in it too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_server.kernels.hadamard import HADAMARD_SIZE
from vlm_server.kernels.quantization import GROUP_SIZE
from vlm_server.kernels.specs import ModelSpec, WeightFormat, format_for
from vlm_server.planning.deployment import Deployment
from vlm_server.tools.verify import transformers_model
from vlm_server.tools.verify.trace import ProbeResult, Trace, reference_of
from vlm_server.tools.verify.transformers_model import ForcedInputs

MAX_COLUMN_RATIO = 8  # columns are rescaled if the largest is more than this times the smallest
AttentionQuantizer = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def precision(deployment: Deployment) -> str | None:
    """Names the baseline's precision. Returns None if the settings are float32 throughout."""
    towers = deployment.towers if deployment.architecture.vision else [deployment.text]
    is_bf16 = any("bfloat16" in (tower.dtype, tower.reduce_dtype) for tower in towers)
    quantized = [deployment.quantization] if deployment.quantization else []
    quantized += ["fp8"] * _has_fp8_cache(deployment)
    return "+".join(["bfloat16", *quantized]) if is_bf16 or quantized else None


def run(deployment: Deployment, probed: ProbeResult, cases: list[ForcedInputs]) -> list[Trace]:
    model, mode = (
        transformers_model.load(deployment.checkpoint, torch.bfloat16),
        Float32Accumulation(),
    )
    reference = reference_of(deployment.architecture, deployment.checkpoint)
    kept = _unquantized_weights(model, reference.unquantized_modules)
    if deployment.quantization:
        # A checkpoint's quantised layers are not rounded again.
        layers = model.get_decoder().layers
        stored = {
            weight
            for layer, spec in zip(layers, deployment.text_spec(1).layers, strict=True)
            if all(matrix.stored for matrix in spec.matrices if matrix.weight_format != "bf16")
            for weight in layer.parameters()
        }
        _quantize_decoder(model, kept | stored, deployment.text_weight_format)
    if _integer_bits(deployment, deployment.text_spec(1)) & {*probed.bits_with_int8_inputs}:
        mode.quantize_inputs(model.get_decoder(), kept)
    if _integer_bits(deployment, deployment.vision_spec(1)) & {*probed.bits_with_int8_inputs}:
        mode.quantize_inputs(model.get_encoder("image"), set())
    if probed.quantizes_vision and deployment.architecture.vision:
        for module in model.get_encoder("image").modules():
            if isinstance(module, GradientCheckpointingLayer):  # the base class of all blocks
                _quantize_block(module, mode)
    if _has_fp8_cache(deployment):
        mode.quantize_attention(model.get_decoder(), _quantize_attention_fp8)
    with mode:
        return [transformers_model.run(model, reference, case) for case in cases]


class Float32Accumulation(TorchFunctionMode):
    """Computes bfloat16 linear layers in float32, and can quantize theirs and attention's inputs.

    Hardware also accumulates in float32. torch's bfloat16 product is 4 times slower on many CPUs.
    """

    _quantizer: AttentionQuantizer | None = None
    _kept: set[Tensor] | None = None  # if set, only these weights get inputs that are not rounded

    def quantize_inputs(self, within: nn.Module, kept: set[Tensor]) -> None:
        within.register_forward_pre_hook(lambda *_: setattr(self, "_kept", kept))
        within.register_forward_hook(lambda *_: setattr(self, "_kept", None))

    def quantize_attention(self, within: nn.Module, quantizer: AttentionQuantizer) -> None:
        within.register_forward_pre_hook(lambda *_: setattr(self, "_quantizer", quantizer))
        within.register_forward_hook(lambda *_: setattr(self, "_quantizer", None))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and self._kept is not None and args[1] not in self._kept:
            args = _int8_round_trip(args[0], GROUP_SIZE), *args[1:]
        if func is F.linear and not kwargs:
            return func(*(x if x is None else x.float() for x in args)).to(args[0].dtype)
        if func is F.scaled_dot_product_attention and self._quantizer:
            args = *self._quantizer(*args[:3]), *args[3:]
        return func(*args, **kwargs or {})


def _integer_bits(deployment: Deployment, spec: ModelSpec) -> set[int]:
    """Returns the widths of a tower's weights that are integers with zero points."""
    stored = deployment.architecture.quantization
    integers = (
        {each.bits for each in stored.config.schemes if not each.is_float} if stored else set()
    )
    formats = {matrix.weight_format for matrix in spec.matrices if not matrix.stored}
    rounded = {bits for bits, name in [(4, "w4a8"), (8, "w8a8_grouped")] if name in formats}
    return rounded | (integers & {matrix.stored.bits for matrix in spec.matrices if matrix.stored})


def _unquantized_weights(model: Any, unquantized_modules: tuple[str, ...]) -> set[Tensor]:
    """Returns the decoder's weights that serving never quantizes, such as the routers'."""
    kept = transformers_model.router_weights(model)
    for name, module in model.get_decoder().named_modules():
        if name.rpartition(".")[2] in unquantized_modules:
            kept.update(module.parameters())
    return kept


def _quantize_decoder(model: Any, kept: set[Tensor], weight_format: WeightFormat) -> None:
    """Rounds the matrices of the decoder and the head to int8 or int4."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    tables = (module for module in decoder.modules() if isinstance(module, nn.Embedding))
    formats = {table.weight: format_for("embedding", weight_format) for table in tables}
    formats[head.weight] = format_for("head", weight_format)
    for weight in nn.ModuleList([decoder, head]).parameters():
        if weight.dim() > 1 and weight not in kept:
            scales = _column_scales(weight.data)
            is_int4 = formats.get(weight, weight_format) == "w4a8"
            round_trip = _int4_round_trip if is_int4 else _int8_round_trip
            rounded = round_trip(weight.data / scales, GROUP_SIZE) * scales
            weight.data = rounded.to(weight.dtype)


def _quantize_block(block: nn.Module, mode: Float32Accumulation) -> None:
    mode.quantize_attention(block, _quantize_attention_int8)
    for layer in block.modules():
        if isinstance(layer, nn.Linear):
            scales = _column_scales(layer.weight.data)
            layer.weight.data = _hadamard_int8_round_trip(layer.weight.data, 1 / scales)
            quantize = partial(_hadamard_int8_round_trip, factors=scales)
            layer.register_forward_pre_hook(lambda _, given, quantize=quantize: quantize(given[0]))


def _has_fp8_cache(deployment: Deployment) -> bool:
    return deployment.kv_dtype.startswith("float8")


def _column_scales(weight: Tensor) -> Tensor:
    """Returns power-of-two scales that equalize the columns, weighting all rows equally."""
    squares = torch.zeros(weight.shape[-1])
    for rows in weight.flatten(0, -2).split(1024):
        logs = rows.float().abs().log().nan_to_num(torch.nan, neginf=torch.nan)
        squares += (2 * (logs - logs.nanmean(1, keepdim=True))).exp().nansum(0)
    sizes = (squares / squares[squares > 0].median()).sqrt().clamp(2.0**-60, 2.0**60)
    is_uneven = sizes.max() > MAX_COLUMN_RATIO * sizes.min()
    return sizes.log2().round().exp2() if is_uneven else torch.ones_like(sizes)


def _quantize_attention_int8(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes queries and keys, after giving each channel the same magnitude in both."""
    q_sizes, k_sizes = (x.float().square().sum(-2, keepdim=True) + 1e-30 for x in (q, k))
    factors = k_sizes**0.25 / q_sizes**0.25
    return _hadamard_int8_round_trip(q, factors), _hadamard_int8_round_trip(k, 1 / factors), v


def _quantize_attention_fp8(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q, _fp8_round_trip(k), _fp8_round_trip(v)


def _fp8_round_trip(x: Tensor) -> Tensor:
    limit = torch.finfo(torch.float8_e4m3fn).max
    return x.clamp(-limit, limit).to(torch.float8_e4m3fn).to(x.dtype)


def _int8_round_trip(x: Tensor, group: int) -> Tensor:
    groups = _in_groups(x, group)
    step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / step).round() * step).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def _int4_round_trip(x: Tensor, group: int) -> Tensor:
    """Rounds each group to 16 evenly spaced values, from its lowest to its highest."""
    groups = _in_groups(x, group)
    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    step = (highest - lowest).clamp(min=1e-30) / 15
    rounded = ((groups - lowest) / step).round() * step + lowest
    return rounded.flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def _hadamard_int8_round_trip(x: Tensor, factors: Tensor) -> Tensor:
    """Rounds each row times `factors` after a Hadamard transform, and then undoes both."""
    signs = [
        [(-1.0) ** (a & b).bit_count() for a in range(HADAMARD_SIZE)] for b in range(HADAMARD_SIZE)
    ]
    hadamard = torch.tensor(signs) / HADAMARD_SIZE**0.5
    rotated = (_in_groups(x * factors, HADAMARD_SIZE) @ hadamard).flatten(-2)
    rounded = _int8_round_trip(rotated, rotated.shape[-1])
    restored = _in_groups(rounded, HADAMARD_SIZE) @ hadamard
    return (torch.flatten(restored, -2)[..., : x.shape[-1]] / factors).to(x.dtype)


def _in_groups(x: Tensor, group: int) -> Tensor:
    return torch.unflatten(F.pad(x.float(), (0, -x.shape[-1] % group)), -1, (-1, group))
