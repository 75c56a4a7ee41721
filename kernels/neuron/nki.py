"""Wrappers that call the NKI library's kernels. Weights are [inputs, outputs]."""

from typing import Any

from nkilib.core.attention.attention_cte import attention_cte
from nkilib.core.mlp.mlp import mlp
from nkilib.core.qkv.qkv import qkv
from nkilib.core.utils.common_types import ActFnType, NormType
from torch import Tensor
from torch_neuronx import wrap_nki

from vlm_server.kernels.layers import Linear, Mlp, Norm
from vlm_server.kernels.reference.functions import apply_norm

ACTIVATIONS = {
    "gelu": ActFnType.GELU,
    "gelu_tanh": ActFnType.GELU_Tanh_Approx,
    "quick_gelu": ActFnType.Swish,  # the library's name for x * sigmoid(1.702 x)
    "gated_silu": ActFnType.SiLU,
    "gated_gelu_tanh": ActFnType.GELU_Tanh_Approx,
}


class Nki:
    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._qkv, self._mlp, self._attention = map(wrap_nki, (qkv, mlp, attention_cte))

    def qkv(self, x: Tensor, layer: Linear, norm: Norm) -> Tensor:
        x, norm_type, norm_weight, norm_bias = _fuse_norm(x, norm)
        out: Tensor = self._qkv[self._cores](
            input=x[None],
            fused_qkv_weights=layer.weight,
            bias=_row(layer.bias),
            fused_norm_type=norm_type,
            gamma_norm_weights=norm_weight,
            layer_norm_bias=norm_bias,
            norm_eps=norm.eps,
        )
        return out[0]

    def mlp(self, x: Tensor, layer: Mlp) -> Tensor:
        up, down = layer.up, layer.down
        x, norm_type, norm_weight, norm_bias = _fuse_norm(x, layer.norm)
        gate_bias, up_bias = None, up.bias
        if up.gate is not None and up.bias is not None:
            gate_bias, up_bias = up.bias.chunk(2)
        out: Tensor | list[Tensor] = self._mlp[self._cores](
            hidden_tensor=x[None],
            # The kernel requires a gate tensor, even with `skip_gate_proj`.
            gate_proj_weights_tensor=up.weight if up.gate is None else up.gate,
            up_proj_weights_tensor=up.weight,
            down_proj_weights_tensor=down.weight,
            normalization_weights_tensor=norm_weight,
            gate_proj_bias_tensor=_row(gate_bias),
            up_proj_bias_tensor=_row(up_bias),
            down_proj_bias_tensor=_row(down.bias),
            normalization_bias_tensor=norm_bias,
            activation_fn=ACTIVATIONS[layer.activation],
            normalization_type=norm_type,
            eps=layer.norm.eps,
            skip_gate_proj=up.gate is None,
        )
        return (out if isinstance(out, Tensor) else out[0])[0]

    def causal_attention(
        self, q: Tensor, k: Tensor, v: Tensor, prior: Tensor, start: Tensor, scale: float
    ) -> Tensor:
        """Attends causally to `k` and `v`, and also to the first `start` cached tokens.

        `prior` holds the cached keys and values, as [2, heads, keys, dim].
        """
        k_prior, v_prior = prior.unbind()
        return self._attend(
            q, k, v, scale, causal_mask=True, k_prior=k_prior, v_prior=v_prior, prior_used_len=start
        )

    def bounded_attention(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        """Attends within each row's bounds, which are [rows, 2]."""
        # The kernel takes each bound as [heads, rows, 1]. Early releases of the NKI library took
        # bounds without the head axis.
        begins, ends = (x.expand(len(q), -1, 1).contiguous() for x in bounds.float().chunk(2, 1))
        scale = q.shape[2] ** -0.5
        return self._attend(q, k, v, scale, causal_mask=False, bound_min=begins, bound_max=ends)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, **mask: Any) -> Tensor:
        """Returns [rows, heads * dim] from inputs of [heads, rows, dim]."""
        q = q * scale  # scaled here because the kernel needs a scale of 1 when given `k_prior`
        out: Tensor = self._attention[self._cores](
            q=q.contiguous(), k=k.contiguous(), v=v.contiguous(), tp_k=True, **mask
        )
        return out.transpose(0, 1).flatten(1)


def _row(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector[None]


def _fuse_norm(x: Tensor, norm: Norm) -> tuple[Tensor, Any, Tensor | None, Tensor | None]:
    """Returns a kernel's input, and the type, weight and bias of the norm that it must apply.

    A float32 weight, such as 1 + w, would lose most of w in bfloat16. Its norm is applied here.
    """
    if norm.weight.dtype != x.dtype:
        return apply_norm(x, norm), NormType.NO_NORM, None, None
    norm_type = NormType.RMS_NORM if norm.bias is None else NormType.LAYER_NORM
    return x, norm_type, _row(norm.weight), _row(norm.bias)
