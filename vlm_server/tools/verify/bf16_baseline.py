"""Runs transformers in bfloat16, quantized as the settings say, to measure that precision's error.

It shares no quantization code with the kernels, so a fault in the kernels cannot hide in it too.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_server.kernels.hadamard import HADAMARD_SIZE
from vlm_server.kernels.quantization import GROUP_SIZE
from vlm_server.kernels.specs import WeightFormat, format_for
from vlm_server.planning.deployment import Deployment
from vlm_server.tools.verify import transformers_model
from vlm_server.tools.verify.stored_weights import stored_schemes
from vlm_server.tools.verify.trace import ProbeResult, Trace, reference_of
from vlm_server.tools.verify.transformers_model import ForcedInputs

MAX_COLUMN_RATIO = 8  # columns are rescaled if the largest is more than this times the smallest
GROUPED_BITS = {"w4a8": 4, "w8a8_grouped": 8}  # the formats whose inputs a back end may round
AttentionQuantizer = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def precision(deployment: Deployment) -> str | None:
    """Names the baseline's precision. Returns None if the settings are float32 throughout."""
    towers = deployment.towers if deployment.architecture.vision else [deployment.text]
    is_bf16 = any("bfloat16" in (tower.dtype, tower.reduce_dtype) for tower in towers)
    quantized = [deployment.quantization] if deployment.quantization else []
    quantized += ["fp8"] * _has_fp8_cache(deployment)
    return "+".join(["bfloat16", *quantized]) if is_bf16 or quantized else None


def run(deployment: Deployment, probed: ProbeResult, cases: list[ForcedInputs]) -> list[Trace]:
    model = transformers_model.load(deployment.checkpoint, torch.bfloat16)
    reference = reference_of(deployment.architecture, deployment.checkpoint)
    with quantize(model, deployment, probed):
        return [transformers_model.run(model, reference, case) for case in cases]


def quantize(model: Any, deployment: Deployment, probed: ProbeResult) -> "Float32Accumulation":
    """Rounds the weights that the server rounds. Returns the mode that rounds the activations."""
    mode, stored = Float32Accumulation(), stored_schemes(model, deployment.architecture)
    # The widths of the weights that the server holds as integers with zero points.
    bits = {weight: scheme.bits for weight, scheme in stored.items() if not scheme.is_float}
    if deployment.quantization:
        for weight, weight_format in _decoder_formats(model, deployment).items():
            if weight not in stored:
                _quantize_matrix(weight, weight_format)
                if weight_format in GROUPED_BITS:
                    bits[weight] = GROUPED_BITS[weight_format]
    if probed.quantizes_vision and deployment.architecture.vision:
        for module in model.get_encoder("image").modules():
            if isinstance(module, GradientCheckpointingLayer):  # the base class of all blocks
                _quantize_block(module, stored, mode)
    if _has_fp8_cache(deployment):
        mode.quantize_attention(model.get_decoder(), _quantize_attention_fp8)
    mode.quantize_inputs(weight for weight in bits if bits[weight] in probed.bits_with_int8_inputs)
    return mode


class Float32Accumulation(TorchFunctionMode):
    """Computes bfloat16 linear layers in float32, and can round their and attention's inputs.

    Hardware also accumulates in float32. torch's bfloat16 product is 4 times slower on many CPUs.
    """

    _quantizer: AttentionQuantizer | None = None
    _with_int8_inputs: frozenset[int] = frozenset()  # the addresses of those matrices

    def quantize_inputs(self, weights: Iterable[Tensor]) -> None:
        """Rounds the inputs of these weights to int8. One of three dimensions stacks experts."""
        stacks = (weight if weight.dim() == 3 else weight[None] for weight in weights)
        self._with_int8_inputs = frozenset(matrix.data_ptr() for each in stacks for matrix in each)

    def quantize_attention(self, within: nn.Module, quantizer: AttentionQuantizer) -> None:
        within.register_forward_pre_hook(lambda *_: setattr(self, "_quantizer", quantizer))
        within.register_forward_hook(lambda *_: setattr(self, "_quantizer", None))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and args[1].data_ptr() in self._with_int8_inputs:
            args = _int8_round_trip(args[0], GROUP_SIZE), *args[1:]
        if func is F.linear and not kwargs:
            return func(*(x if x is None else x.float() for x in args)).to(args[0].dtype)
        if func is F.scaled_dot_product_attention and self._quantizer:
            args = *self._quantizer(*args[:3]), *args[3:]
        return func(*args, **kwargs or {})


def _decoder_formats(model: Any, deployment: Deployment) -> dict[Tensor, WeightFormat]:
    """Returns the format that `--quantization` gives each matrix of the decoder and the head.

    Those that it never quantizes, such as the routers', are left out.
    """
    decoder, usual = model.get_decoder(), deployment.text_weight_format
    reference = reference_of(deployment.architecture, deployment.checkpoint)
    formats = {weight: usual for weight in decoder.parameters() if weight.dim() > 1}
    unquantized = transformers_model.router_weights(model)
    for name, module in decoder.named_modules():
        if isinstance(module, nn.Embedding):
            formats[module.weight] = format_for("embedding", usual)
        if name.rpartition(".")[2] in reference.unquantized_modules:
            unquantized.update(module.parameters())
    formats[model.get_output_embeddings().weight] = format_for("head", usual)
    return {weight: formats[weight] for weight in formats if weight not in unquantized}


def _quantize_matrix(weight: Tensor, weight_format: WeightFormat) -> None:
    scales = _column_scales(weight.data)
    round_trip = _int4_round_trip if weight_format == "w4a8" else _int8_round_trip
    weight.data = (round_trip(weight.data / scales, GROUP_SIZE) * scales).to(weight.dtype)


def _quantize_block(block: nn.Module, stored: Container[Tensor], mode: Float32Accumulation) -> None:
    """Gives a vision block W8A8, except for the weights that the checkpoint stores quantized."""
    mode.quantize_attention(block, _quantize_attention_int8)
    for layer in block.modules():
        if isinstance(layer, nn.Linear) and layer.weight not in stored:
            scales = _column_scales(layer.weight.data)
            layer.weight.data = _hadamard_int8_round_trip(layer.weight.data, 1 / scales)
            layer.register_forward_pre_hook(
                lambda _, inputs, scales=scales: _hadamard_int8_round_trip(inputs[0], scales)
            )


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
