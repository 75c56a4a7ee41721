"""Predicts which ops get an NKI kernel on Trainium, and gives the reason for each that does not."""

from collections.abc import Iterator
from typing import NamedTuple

from vlm_server.kernels.neuron.limits import NkiLimits
from vlm_server.kernels.specs import LayerSpec, ModelSpec
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.target import TowerSetup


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
    queries: int  # in one call of attention
    keys: int


def nki_limits(deployment: Deployment, tower: TowerSetup) -> NkiLimits:
    return NkiLimits(tower.nki_kernels, tower.dtype, deployment.target.neuron_cores)


def kernel_choices(deployment: Deployment) -> list[KernelChoice]:
    """Returns the kernel of each op in each graph. Buckets with the same outcome are merged."""
    buckets: dict[tuple[str, str, str], dict[str, None]] = {}
    for shape, spec, tower in _graphs(deployment):
        for layer in dict.fromkeys(spec.layers):
            for op, reason in _reasons(nki_limits(deployment, tower), layer, shape):
                buckets.setdefault((shape.graph, op, reason), {})[shape.bucket] = None
    return [
        KernelChoice(graph, op, list(names), "reference" if reason else "nki", reason)
        for (graph, op, reason), names in buckets.items()
    ]


def _graphs(deployment: Deployment) -> Iterator[tuple[_Shape, ModelSpec, TowerSetup]]:
    model, mesh, buckets = deployment.architecture, deployment.mesh, deployment.buckets
    if model.vision:
        spec = model.vision.spec(mesh.vision_tp_size)
        for rows in buckets.vision:
            yield _Shape("vision", str(rows), rows, rows, rows), spec, deployment.vision
    spec = model.decoder.spec(mesh.text_tp_size)
    shapes = {"prefill": buckets.prefill_shapes(True), "decode": buckets.decode_shapes(True)}
    for graph, sizes in shapes.items():
        for rows, context in sizes:
            queries = rows if graph == "prefill" else 1
            keys = context + -context % deployment.limits.page_size + queries
            yield _Shape(graph, f"{rows}x{context}", rows, queries, keys), spec, deployment.text


def _reasons(limits: NkiLimits, layer: LayerSpec, shape: _Shape) -> Iterator[tuple[str, str]]:
    """Yields each op of a layer that has an NKI kernel, with the reason against using it or ""."""
    for matrix in layer.matrices:
        if matrix.role == "qkv":
            heads, head_dim = layer.attention.num_heads, layer.attention.head_dim
            yield "qkv", limits.why_not_qkv(shape.rows, matrix.inputs, matrix.outputs)
            yield "attention", limits.why_not_attention(shape.queries, shape.keys, heads, head_dim)
        elif matrix.role == "mlp_down" and matrix.num_experts > 1:
            yield "mlp", "it has experts"
        elif matrix.role == "mlp_down":
            yield "mlp", limits.why_not_mlp(shape.rows, matrix.outputs, matrix.inputs)
