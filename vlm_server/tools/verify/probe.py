"""Feeds scripts through the real scheduler and runner on one rank, and names what it sees."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from vlm_server.engine.core import Engine
from vlm_server.kernels.backend import Backend, FloatWeights
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.packing import PackedFormat
from vlm_server.planning.deployment import Deployment
from vlm_server.runner import loading
from vlm_server.runner.rank import Rank
from vlm_server.runner.runner import Runner
from vlm_server.tools.verify import trace
from vlm_server.tools.verify.taps import Run, TappedBackend
from vlm_server.tools.verify.trace import Component, ForcedAnswer, ProbeResult, Trace, sampled_rows
from vlm_server.types.request import Prompt, Request, SampledToken
from vlm_server.types.sampling import SamplingParams
from vlm_server.types.step import Collect, StepPlan, View

Seen = Iterator[tuple[Component, Tensor]]


@torch.inference_mode()
def probe(
    deployment: Deployment, index: int, rendezvous_file: str, forced_answers: list[ForcedAnswer]
) -> ProbeResult:
    """Every rank takes the same steps by itself. Only rank 0 sees everything."""

    def tapped(deployment: Deployment, rank: Rank, *backends: Backend) -> Runner:
        return Runner(deployment, rank, *(cast(Backend, TappedBackend(ops)) for ops in backends))

    runner = loading.load(deployment, index, rendezvous_file, tapped)
    text, vision = cast(tuple[TappedBackend, TappedBackend], runner.backends)
    traces = []
    for forced in forced_answers:
        seen = list(_encode(runner, vision, forced.prompt))
        if deployment.mesh.has_decoder(index):
            seen += _answer(runner, text, deployment, forced)
        logits = [x for run in text.runs for kind, x in run.taps if kind == "logits"]
        if not index:
            traces.append(Trace(_joined(seen), torch.cat(logits).numpy()))
        text.runs.clear()
        runner.features.clear()
    native = isinstance(text.ops, CpuBackend) and isinstance(vision.ops, CpuBackend)
    return ProbeResult(
        traces, text.ops.name, native, _quantizes_activations(vision.ops, deployment)
    )


def _encode(runner: Runner, vision: TappedBackend, prompt: Prompt) -> Seen:
    """A view at a time, so that each goes to rank 0's encoder."""
    for span in prompt.spans:
        view = View(span.digest, span.grid, prompt.patches[span.digest])
        runner.launch(StepPlan(encode=[view], encode_until=1))()
        kept = sampled_rows(span.grid.patches)
        yield from ((component, x[kept]) for component, x in _in_tower(vision.runs))
        vision.runs.clear()
        if span.digest in runner.features:
            features = runner.features[span.digest].cpu().float()
            yield from ((trace.merger(index), x) for index, x in enumerate(features))


def _answer(
    runner: Runner, text: TappedBackend, deployment: Deployment, forced: ForcedAnswer
) -> Seen:
    answer, positions = iter(forced.answer), list[Tensor]()

    def launch(plan: StepPlan) -> Collect:
        runner.launch(StepPlan(chunks=plan.chunks))()
        positions.extend(torch.tensor(chunk.positions) for chunk in plan.chunks)
        return lambda: [
            [SampledToken(next(answer)) for _ in chunk.sampling_rows] for chunk in plan.chunks
        ]

    engine = Engine(
        replace(deployment.limits, async_scheduling=False, num_speculative_tokens=0), launch
    )
    greedy = SamplingParams(temperature=0)
    engine.scheduler.add(Request(0, forced.prompt, greedy, len(forced.answer), frozenset()))
    while engine.scheduler.has_work:
        engine.step()
    yield trace.POSITIONS, torch.cat(positions)
    for run in text.runs:
        if run.function == "forward":
            yield from _in_decoder(run)


def _in_tower(runs: list[Run]) -> Seen:
    for run in (run for run in runs if run.function == "embed"):
        named = {"result": trace.PATCH_EMBEDDING, "angles": trace.VISION_ANGLES}
        yield from ((named[kind], x) for kind, x in run.taps if kind in named)
    for index, run in enumerate(run for run in runs if run.function == "block"):
        yield trace.block(index, "attention"), next(x for kind, x in run.taps if kind == "sum")
        yield trace.block(index, "MLP"), dict(run.taps)["result"]


def _in_decoder(run: Run) -> Seen:
    """A layer begins at an input. Its first sum ends its attention, and its last one its MLP."""
    index, sums = -1, list[Tensor]()
    for kind, x in run.taps:
        if kind == "angles":
            yield trace.ANGLES, x
        elif kind == "sum":
            sums.append(x)
        else:
            if index < 0:
                yield trace.EMBEDDINGS, x
            else:
                yield trace.layer(index, "attention"), sums[0]
                yield trace.layer(index, "MLP"), sums[-1]
                yield trace.layer(index, "deepstack addition"), x
            index, sums = index + 1, []


def _joined(seen: list[tuple[Component, Tensor]]) -> dict[Component, trace.Array]:
    pieces = defaultdict(list)
    for component, x in seen:
        pieces[component].append(x)
    whole = ((component, torch.cat(own).numpy()) for component, own in pieces.items())
    return {
        component: x if component == trace.POSITIONS else x[sampled_rows(len(x))]
        for component, x in whole
    }


def _quantizes_activations(ops: Backend, deployment: Deployment) -> bool:
    if not deployment.quantization:
        return False
    layer = ops.pack_linear(FloatWeights(torch.ones(32, 32)), weight_format="w8a8")
    return isinstance(ops, CpuBackend) and layer.layout == PackedFormat.W8A8
