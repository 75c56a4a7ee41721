"""Which kernel each op gets on Trainium, from the configs alone."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from vlm_server.kernels.neuron.limits import NkiLimits
from vlm_server.planning.deployment import Deployment
from vlm_server.settings.target import TowerSetup


class KernelChoice(NamedTuple):
    graph: str
    op: str
    buckets: list[str]
    kernel: str
    reason: str  # why it is not NKI's

    def __str__(self) -> str:
        kernel = f"the reference op, since {self.reason}" if self.reason else "the NKI kernel"
        return f"{self.graph} {self.op} at {' '.join(self.buckets)}: {kernel}"


def nki_limits(deployment: Deployment, tower: TowerSetup) -> NkiLimits:
    return NkiLimits(tower.nki_kernels, tower.dtype, deployment.target.neuron_cores)


def kernel_choices(deployment: Deployment) -> list[KernelChoice]:
    buckets: dict[tuple[str, str, str], list[str]] = {}
    for graph, bucket, reasons in *_vision(deployment), *_text(deployment):
        for op, reason in zip(("qkv", "attention", "mlp"), reasons, strict=True):
            buckets.setdefault((graph, op, reason), []).append(bucket)
    return [
        KernelChoice(graph, op, own, "reference" if reason else "nki", reason)
        for (graph, op, reason), own in buckets.items()
    ]


def _vision(deployment: Deployment) -> Iterator[tuple[str, str, list[str]]]:
    if not (config := deployment.architecture.vision):
        return
    limits, degree = nki_limits(deployment, deployment.vision), deployment.mesh.vision_tp_size
    for rows in deployment.buckets.vision:
        reasons = [
            limits.qkv(rows, config.hidden_size, 3 * config.hidden_size // degree),
            limits.attention(
                rows, rows, config.num_heads // degree, config.hidden_size // config.num_heads
            ),
            limits.mlp(rows, config.hidden_size, math.ceil(config.intermediate_size / degree)),
        ]
        yield "vision", str(rows), reasons


def _text(deployment: Deployment) -> Iterator[tuple[str, str, list[str]]]:
    config, buckets = deployment.architecture.decoder, deployment.buckets
    degree = deployment.mesh.text_tp_size
    limits, heads = nki_limits(deployment, deployment.text), config.num_heads // degree
    outputs = (heads + 2 * config.kv_heads_per_rank(degree)) * config.head_dim
    inner = math.ceil(config.intermediate_size / degree)
    shapes = {"prefill": buckets.prefill_shapes(True), "decode": buckets.decode_shapes(True)}
    for graph, own in shapes.items():
        for rows, context in own:
            tokens = rows if graph == "prefill" else 1
            keys = context + -context % deployment.limits.page_size + tokens
            reasons = [
                limits.qkv(rows, config.hidden_size, outputs),
                limits.attention(tokens, keys, heads, config.head_dim),
                "it has experts"
                if config.num_experts
                else limits.mlp(rows, config.hidden_size, inner),
            ]
            yield graph, f"{rows}x{context}", reasons
