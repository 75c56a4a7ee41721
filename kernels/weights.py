"""Reads a checkpoint's tensors into a back end's layers."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm_server.kernels.backend import Activation, Backend, Linear, Mlp, Norm


class WeightReader:
    """Names are those of modules: `.weight` and `.bias` are added here."""

    def __init__(self, files: Iterable[Path], backend: Backend) -> None:
        self._backend = backend
        opened = [_open(file) for file in files]
        self._files = {name: file for file in opened for name in file.keys()}  # noqa: SIM118

    def norm(self, name: str, eps: float) -> Norm:
        def own(tensor: Tensor) -> Tensor:
            return tensor.to(self._backend.activation_dtype, copy=True)

        bias = self._bias([name])
        return Norm(own(self._read(f"{name}.weight")), None if bias is None else own(bias), eps)

    def linear(self, *names: str, gated: bool = False) -> Linear:
        """Several names are stacked into one layer. A convolution's kernel is flattened."""
        parts = [self._read(f"{name}.weight").flatten(1) for name in names]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self._backend.pack_linear(weight, self._bias(names), gated)

    def mlp(self, norm: Norm, up: Iterable[str], down: str, activation: Activation) -> Mlp:
        gated = activation == "gated_silu"
        return Mlp(norm, self.linear(*up, gated=gated), self.linear(down), activation)

    def _bias(self, names: Iterable[str]) -> Tensor | None:
        biases = [f"{name}.bias" for name in names]
        return (
            torch.cat([self._read(bias) for bias in biases]) if biases[0] in self._files else None
        )

    def _read(self, name: str) -> Tensor:
        if name not in self._files:
            raise ValueError(f"the checkpoint has no tensor named {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"{name} is {tensor.dtype}: quantised checkpoints are not supported")
        return tensor


def _open(file: Path) -> safe_open:
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged or cut short: {error}") from error
