"""The norms, activation functions and RoPE that the reference ops are built from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm_server.kernels.layers import Activation, GateActivation, Norm


def add_residual(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else x + residual


def activate(x: Tensor, activation: Activation | GateActivation) -> Tensor:
    """Applies an activation function. For a gated one, `x` is the gate."""
    if activation == "gated_silu":
        return F.silu(x)
    if activation == "sigmoid":
        return torch.sigmoid(x)
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def apply_norm(x: Tensor, norm: Norm) -> Tensor:
    width = norm.weight.shape
    groups = x.reshape(-1, *width)
    if norm.bias is None:
        # A float32 weight, such as 1 + w, is applied before the result is rounded.
        groups = F.rms_norm(groups.float(), width, eps=norm.eps).to(norm.weight.dtype)
        groups = (groups * norm.weight).to(x.dtype)
    else:
        groups = F.layer_norm(groups, width, norm.weight, norm.bias, norm.eps)
    return groups.view(x.shape)


def apply_head_norms(qkv: Tensor, head_norms: tuple[Norm, Norm, Norm]) -> Tensor:
    """Normalises each head of rows that have equally many query, key and value heads."""
    q, k, v = qkv.chunk(3, 1)
    query_norm, key_norm, value_norm = head_norms
    parts = apply_norm(q, query_norm), apply_norm(k, key_norm), apply_norm(v, value_norm)
    return torch.cat(parts, 1)


def apply_rope(x: Tensor, rotations: Tensor) -> Tensor:
    """Applies RoPE to [rows, heads, head_dim]. Channel i pairs with channel i + rotary_dim / 2."""
    cos, sin = rotations[:, None].chunk(2, -1)
    low, high = x[..., : rotations.shape[1]].float().chunk(2, -1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)
    if turned.shape == x.shape:
        return turned
    return torch.cat([turned, x[..., rotations.shape[1] :]], -1)
