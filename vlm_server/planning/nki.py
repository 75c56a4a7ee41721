"""Predicts which ops get an NKI kernel on Trainium, and gives the reason for each that does not."""

from collections.abc import Iterator
from typing import NamedTuple

from vlm_server.kernels.neuron.limits import NkiLimits, padded_rows
from vlm_server.kernels.specs import AttentionSpec, LayerSpec, ModelSpec
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.target import TowerSetup

QUANTIZED = "its weights are quantized"
ADAPTED = "adapters may change its weights"  # a layer that none changes still gets the kernel


class KernelChoice(NamedTuple):
    graph: str
    op: str
    buckets: list[str]
    kernel: str  # "nki" or "reference"
    reason: str  # why the NKI kernel is not used; empty if it is

    def __str__(self) -> str:
        kernel = f"the reference op, since {self.reason}" if self.reason else "the NKI kernel"
        return f"{self.graph} {self.op} at {' '.join(self.buckets)}: {kernel}"


class _Shape(NamedTuple):
    """The sizes of one compiled graph."""

    graph: str
    bucket: str
    rows: int
    queries: int  # of one sequence or pack
    keys: int


def nki_limits(deployment: Deployment, tower: TowerSetup) -> NkiLimits:
    return NkiLimits(tower.nki_kernels, tower.dtype, deployment.target.neuron_cores)


def kernel_choices(deployment: Deployment) -> list[KernelChoice]:
    """Returns the kernel of each op in each graph. Buckets with the same outcome are merged."""
    buckets: dict[tuple[str, str, str], dict[str, None]] = {}
    for shape, spec, tower in _graphs(deployment):
        for layer in dict.fromkeys(spec.layers):
            if layer.is_tail and shape.graph == "prefill":
                continue  # it runs afterwards, at a decode graph's shapes
            for op, reason in _reasons(nki_limits(deployment, tower), layer, shape):
                if deployment.checkpoint.adapters and op in ("qkv", "mlp"):
                    reason = reason or ADAPTED
                buckets.setdefault((shape.graph, op, reason), {})[shape.bucket] = None
    return [
        KernelChoice(graph, op, list(names), "reference" if reason else "nki", reason)
        for (graph, op, reason), names in buckets.items()
    ]


def _graphs(deployment: Deployment) -> Iterator[tuple[_Shape, ModelSpec, TowerSetup]]:
    model, mesh, buckets = deployment.architecture, deployment.mesh, deployment.buckets
    if model.vision:
        spec = deployment.vision_spec(mesh.vision_tp_size)
        for rows in buckets.vision:
            padded = padded_rows(rows)
            yield _Shape("vision", str(rows), rows, padded, padded), spec, deployment.vision
    spec = deployment.text_spec(mesh.text_tp_size)
    decode_queries = 1 + deployment.limits.num_speculative_tokens
    shapes = {"prefill": buckets.prefill_shapes(True), "decode": buckets.decode_shapes(True)}
    for graph, sizes in shapes.items():
        for rows, context in sizes:
            queries = rows if graph == "prefill" else min(rows, decode_queries)
            keys = context + -context % deployment.limits.page_size + queries
            yield _Shape(graph, f"{rows}x{context}", rows, queries, keys), spec, deployment.text


def _reasons(limits: NkiLimits, layer: LayerSpec, shape: _Shape) -> Iterator[tuple[str, str]]:
    """Yields a layer's main ops, each with the reason against an NKI kernel for it, or ""."""
    rows, has_clamps = shape.rows, layer.has_clamps
    if layer.attention is None:
        yield "delta_rule", "it has no NKI kernel"
    for matrix in layer.matrices:
        if matrix.role == "qkv" and layer.attention:
            reason = limits.why_not_qkv(rows, matrix.inputs, matrix.outputs, has_clamps)
            yield "qkv", QUANTIZED if matrix.stored else reason
            yield "attention", _why_not_attention(limits, layer.attention, shape)
        elif matrix.role == "mlp_down" and matrix.num_experts > 1:
            stored = any(m.stored for m in layer.matrices if m.num_experts > 1)
            yield "experts", QUANTIZED if stored else limits.why_not_experts(matrix.outputs)
        elif matrix.role == "mlp_down":
            reason = limits.why_not_mlp(rows, matrix.outputs, matrix.inputs, has_clamps)
            dense = (m for m in layer.matrices if m.role.startswith("mlp") and m.num_experts == 1)
            yield "mlp", QUANTIZED if any(m.stored for m in dense) else reason


def _why_not_attention(limits: NkiLimits, attention: AttentionSpec, shape: _Shape) -> str:
    heads, head_dim = attention.num_heads, attention.head_dim
    if shape.graph != "vision":
        reason = limits.why_not_decode_attention(
            shape.queries, heads // attention.num_kv_heads, head_dim
        )
        if shape.graph == "decode" or not reason:
            return reason
    if reason := limits.why_not_attention(shape.queries, shape.keys, heads, head_dim):
        return reason
    # The kernel takes key bounds, which give an encoder its windows, but not with cached keys.
    return "it has a sliding window" if attention.window and shape.graph != "vision" else ""
