"""transformers in bfloat16, rounded where the settings round: what that precision alone costs.

It shares no rounding code with the kernels, so that a fault in theirs does not excuse itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vlm_server.kernels.quantization import GROUP_SIZE, HADAMARD_SIZE
from vlm_server.planning.deployment import Deployment
from vlm_server.tools.verify import reference
from vlm_server.tools.verify.inputs import Inputs
from vlm_server.tools.verify.trace import Trace

EVEN_RATIO = 8  # a matrix's columns are equalized where their sizes differ by more
AttentionRounding = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def precision(deployment: Deployment) -> str | None:
    """None if the settings round nothing."""
    towers = deployment.towers if deployment.architecture.vision else [deployment.text]
    narrow = any("bfloat16" in (tower.dtype, tower.reduce_dtype) for tower in towers)
    further = ["int8"] * bool(deployment.quantization) + ["fp8"] * _has_fp8_cache(deployment)
    return "+".join(["bfloat16", *further]) if narrow or further else None


def run(
    deployment: Deployment, rounds_vision: bool, forced_answers: list[tuple[Inputs, list[int]]]
) -> list[Trace]:
    model, architecture = reference.load_model(deployment, torch.bfloat16), deployment.architecture
    decoder = model.get_submodule(architecture.decoder.prefix)
    if deployment.quantization:
        # A tied head is the embedding table, and comes once. A router is too small to round.
        for name, weight in nn.ModuleList([decoder, model.lm_head]).named_parameters():
            if weight.dim() > 1 and not name.endswith(".gate.weight"):
                scales = _column_scales(weight.data)
                weight.data = (_through_int8(weight.data / scales, GROUP_SIZE) * scales).to(
                    weight.dtype
                )
    arithmetic = Arithmetic()
    if rounds_vision and architecture.vision:
        for block in reference.blocks_of(model, architecture.vision):
            _round_block(block, arithmetic)
    if _has_fp8_cache(deployment):
        arithmetic.round_attention(decoder, _attention_through_fp8)
    with arithmetic:
        return [reference.run(model, deployment, *script) for script in forced_answers]


class Arithmetic(TorchFunctionMode):
    """Multiplies bfloat16 as hardware does, summing in float32. Many CPUs take 4 times as long
    when they are left to it."""

    _rounding: AttentionRounding | None = None

    def round_attention(self, within: nn.Module, rounding: AttentionRounding) -> None:
        within.register_forward_pre_hook(lambda *_: setattr(self, "_rounding", rounding))
        within.register_forward_hook(lambda *_: setattr(self, "_rounding", None))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs:
            return func(*(x if x is None else x.float() for x in args)).to(args[0].dtype)
        if func is F.scaled_dot_product_attention and self._rounding:
            args = *self._rounding(*args[:3]), *args[3:]
        return func(*args, **kwargs or {})


def _round_block(block: nn.Module, arithmetic: Arithmetic) -> None:
    arithmetic.round_attention(block, _attention_through_int8)
    for layer in block.modules():
        if isinstance(layer, nn.Linear):
            scales = _column_scales(layer.weight.data)
            layer.weight.data = _spread_through_int8(layer.weight.data, 1 / scales)
            through = partial(_spread_through_int8, factors=scales)
            layer.register_forward_pre_hook(lambda _, given, through=through: through(given[0]))


def _has_fp8_cache(deployment: Deployment) -> bool:
    return deployment.kv_dtype.startswith("float8")


def _column_scales(weight: Tensor) -> Tensor:
    """Powers of two that give the columns one size, with each row counting alike."""
    squares = torch.zeros(weight.shape[-1])
    for rows in weight.flatten(0, -2).split(1024):
        logs = rows.float().abs().log().nan_to_num(torch.nan, neginf=torch.nan)
        squares += (2 * (logs - logs.nanmean(1, keepdim=True))).exp().nansum(0)
    sizes = (squares / squares[squares > 0].median()).sqrt().clamp(2.0**-60, 2.0**60)
    is_uneven = sizes.max() > EVEN_RATIO * sizes.min()
    return sizes.log2().round().exp2() if is_uneven else torch.ones_like(sizes)


def _attention_through_int8(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel is first made as large in the queries as in the keys."""
    q_sizes, k_sizes = (x.float().square().sum(-2, keepdim=True) + 1e-30 for x in (q, k))
    factors = k_sizes**0.25 / q_sizes**0.25
    return _spread_through_int8(q, factors), _spread_through_int8(k, 1 / factors), v


def _attention_through_fp8(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q, _through_fp8(k), _through_fp8(v)


def _through_fp8(x: Tensor) -> Tensor:
    most = torch.finfo(torch.float8_e4m3fn).max
    return x.clamp(-most, most).to(torch.float8_e4m3fn).to(x.dtype)


def _through_int8(x: Tensor, group: int) -> Tensor:
    groups = _in_groups(x, group)
    step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / step).round() * step).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def _spread_through_int8(x: Tensor, factors: Tensor) -> Tensor:
    """Rounds each row times `factors` after a Hadamard transform, and then undoes both."""
    signs = [
        [(-1.0) ** (a & b).bit_count() for a in range(HADAMARD_SIZE)] for b in range(HADAMARD_SIZE)
    ]
    hadamard = torch.tensor(signs) / HADAMARD_SIZE**0.5
    spread = (_in_groups(x * factors, HADAMARD_SIZE) @ hadamard).flatten(-2)
    rounded = _through_int8(spread, spread.shape[-1])
    restored = _in_groups(rounded, HADAMARD_SIZE) @ hadamard
    return (torch.flatten(restored, -2)[..., : x.shape[-1]] / factors).to(x.dtype)


def _in_groups(x: Tensor, group: int) -> Tensor:
    return torch.unflatten(F.pad(x.float(), (0, -x.shape[-1] % group)), -1, (-1, group))
