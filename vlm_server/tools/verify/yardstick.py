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

from vlm_server.kernels.quantization import GROUP, SPREAD
from vlm_server.planning.deployment import Deployment
from vlm_server.tools.verify import reference
from vlm_server.tools.verify.inputs import Inputs
from vlm_server.tools.verify.trace import Trace

KEYS_PER_SCALE = 256


def precision(deployment: Deployment) -> str | None:
    """None if the settings round nothing."""
    towers = deployment.towers if deployment.architecture.vision else [deployment.text]
    narrow = any("bfloat16" in (tower.dtype, tower.reduce_dtype) for tower in towers)
    further = ["int8"] * bool(deployment.quantization) + ["fp8"] * _has_fp8_cache(deployment)
    return "+".join(["bfloat16", *further]) if narrow or further else None


def run(
    deployment: Deployment, rounds_vision: bool, scripts: list[tuple[Inputs, list[int]]]
) -> list[Trace]:
    model, architecture = reference.load_model(deployment, torch.bfloat16), deployment.architecture
    decoder = model.get_submodule(architecture.decoder.prefix)
    if deployment.quantization:
        # A tied head is the embedding table, and comes once. A router is too small to round.
        for name, weight in nn.ModuleList([decoder, model.lm_head]).named_parameters():
            if weight.dim() > 1 and not name.endswith(".gate.weight"):
                weight.data = _through_int8(weight.data, GROUP)
    arithmetic = Arithmetic()
    if rounds_vision and architecture.vision:
        for block in reference.blocks_of(model, architecture.vision):
            _round_block(block, arithmetic)
    if _has_fp8_cache(deployment):
        arithmetic.round_attention(decoder, _unchanged, _through_fp8, _through_fp8)
    with arithmetic:
        return [reference.run(model, deployment, *script) for script in scripts]


class Arithmetic(TorchFunctionMode):
    """Multiplies bfloat16 as hardware does, summing in float32. Many CPUs take 4 times as long
    when they are left to it."""

    _roundings: tuple[Callable[[Tensor], Tensor], ...] = ()

    def round_attention(self, within: nn.Module, *roundings: Callable[[Tensor], Tensor]) -> None:
        """The roundings are for queries, keys and values."""
        within.register_forward_pre_hook(lambda *_: setattr(self, "_roundings", roundings))
        within.register_forward_hook(lambda *_: setattr(self, "_roundings", ()))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs:
            return func(*(x if x is None else x.float() for x in args)).to(args[0].dtype)
        if func is F.scaled_dot_product_attention and self._roundings:
            rounded = (through(x) for through, x in zip(self._roundings, args[:3], strict=True))
            args = *rounded, *args[3:]
        return func(*args, **kwargs or {})


def _round_block(block: nn.Module, arithmetic: Arithmetic) -> None:
    for_keys = partial(_spread_through_int8, rows=KEYS_PER_SCALE)
    arithmetic.round_attention(block, _spread_through_int8, for_keys, _unchanged)
    for layer in block.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = _spread_through_int8(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, given: _spread_through_int8(given[0]))


def _has_fp8_cache(deployment: Deployment) -> bool:
    return deployment.kv_dtype.startswith("float8")


def _unchanged(x: Tensor) -> Tensor:
    return x


def _through_fp8(x: Tensor) -> Tensor:
    most = torch.finfo(torch.float8_e4m3fn).max
    return x.clamp(-most, most).to(torch.float8_e4m3fn).to(x.dtype)


def _through_int8(x: Tensor, group: int) -> Tensor:
    groups = _in_groups(x, group)
    step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / step).round() * step).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def _spread_through_int8(x: Tensor, rows: int = 1) -> Tensor:
    """One scale for so many rows, after a Hadamard transform, which is its own inverse."""
    signs = [[(-1.0) ** (a & b).bit_count() for a in range(SPREAD)] for b in range(SPREAD)]
    hadamard = torch.tensor(signs) / SPREAD**0.5
    spread = (_in_groups(x, SPREAD) @ hadamard).flatten(-2)
    rounded = _through_int8(spread.flatten(-2), rows * spread.shape[-1]).reshape_as(spread)
    restored = _in_groups(rounded, SPREAD) @ hadamard
    return torch.flatten(restored, -2)[..., : x.shape[-1]].to(x.dtype)


def _in_groups(x: Tensor, group: int) -> Tensor:
    return torch.unflatten(F.pad(x.float(), (0, -x.shape[-1] % group)), -1, (-1, group))
