"""The probe: runs the model on one rank with teacher forcing, and records intermediate values.

It uses the real scheduler and runner. The values are the taps: tensors passed to `ops.tap`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from vlm_server.engine.core import Engine
from vlm_server.families.reference import Reference
from vlm_server.kernels.backend import Backend
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.cpu.layout import PackedFormat
from vlm_server.kernels.layers import FloatWeights, QuantizedWeights
from vlm_server.kernels.specs import SlidingWindowCache
from vlm_server.planning.deployment import Deployment
from vlm_server.runner import loading
from vlm_server.runner.rank import Rank
from vlm_server.runner.runner import Runner
from vlm_server.tools.verify import trace
from vlm_server.tools.verify.taps import KEY_COUNTS, LOGITS, TappedBackend
from vlm_server.tools.verify.trace import Array, Component, ForcedAnswer, ProbeResult, Trace
from vlm_server.types.request import Prompt, Request, SampledToken
from vlm_server.types.sampling import SamplingParams
from vlm_server.types.step import Collect, StepPlan, View

SMALL_CHUNK_TOKENS = 13  # no multiple of a page or a tile
MAX_SMALL_CHUNKS = 24  # a long prompt takes longer chunks, so that it has about this many


@torch.inference_mode()
def probe(
    deployment: Deployment, index: int, rendezvous_file: str, forced_answers: list[ForcedAnswer]
) -> ProbeResult:
    """Runs rank `index`. All ranks schedule the same steps; only rank 0 returns traces."""

    def tapped(deployment: Deployment, rank: Rank, *backends: Backend) -> Runner:
        return Runner(deployment, rank, *(cast(Backend, TappedBackend(ops)) for ops in backends))

    runner = loading.load(deployment, index, rendezvous_file, tapped)
    text, vision = cast(tuple[TappedBackend, TappedBackend], runner.backends)
    reference = trace.reference_of(deployment.architecture, deployment.checkpoint)
    traces = []
    for forced in forced_answers:
        tower = _concatenated(_encode(runner, vision, forced.prompt))
        if deployment.mesh.has_decoder(index):
            positions = _generate(runner, deployment, forced)
            decoder = _concatenated(text.take_recorded())
            if index == 0:
                features = [runner.features[span.digest].cpu() for span in forced.prompt.spans]
                components = _components(reference, tower, features, decoder)
                traces.append(Trace(components | {trace.POSITIONS: positions}, decoder[LOGITS]))
        runner.features.clear()
    native = isinstance(text.ops, CpuBackend) and isinstance(vision.ops, CpuBackend)
    quantizes_vision = bool(deployment.quantization) and _has_w8a8(vision.ops)
    return ProbeResult(
        traces, text.ops.name, native, quantizes_vision, _bits_with_int8_inputs(text.ops)
    )


def _encode(runner: Runner, vision: TappedBackend, prompt: Prompt) -> Iterator[tuple[str, Tensor]]:
    """Runs the vision encoder, and yields each tap's name and sampled rows.

    Views are encoded one at a time, so that all of them run on rank 0's copy of the encoder.
    """
    rows = trace.sampled_rows(sum(span.grid.patches for span in prompt.spans))
    for span in prompt.spans:
        view = View(span.digest, span.grid, prompt.patches[span.digest])
        runner.launch(StepPlan(encode=[view], encode_until=1))()
        calls = Counter[str]()
        for name, x in vision.take_recorded():
            # One graph serves many blocks, so its taps have "{}" in place of the block's index.
            yield name.format(calls[name]), x[rows[rows < span.grid.patches]]
            calls[name] += 1
        rows = rows[rows >= span.grid.patches] - span.grid.patches


def _generate(runner: Runner, deployment: Deployment, forced: ForcedAnswer) -> Array:
    """Prefills the prompt and decodes the forced answer. Returns the position of every token.

    Each prompt has a new scheduler. So it gets no prefix hit, and takes the same pages and state
    slots as the prompt before it, with all that was left in them.
    """
    answer, positions = iter(forced.answer), list[Tensor]()

    def launch(plan: StepPlan) -> Collect:
        runner.launch(StepPlan(chunks=plan.chunks))()
        positions.extend(torch.tensor(chunk.positions) for chunk in plan.chunks)
        return lambda: [
            [SampledToken(next(answer)) for _ in chunk.sampling_rows] for chunk in plan.chunks
        ]

    limits = replace(deployment.limits, async_scheduling=False, num_speculative_tokens=0)
    if forced.in_small_chunks and limits.chunked_prefill:
        tokens = max(SMALL_CHUNK_TOKENS, len(forced.prompt.token_ids) // MAX_SMALL_CHUNKS)
        limits = replace(limits, max_num_batched_tokens=min(tokens, limits.max_num_batched_tokens))
    engine = Engine(limits, launch)
    greedy = SamplingParams(temperature=0)
    engine.scheduler.add(Request(0, forced.prompt, greedy, len(forced.answer), frozenset()))
    while engine.scheduler.has_work:
        engine.step()
    return torch.cat(positions).numpy()


def _concatenated(taps: Iterable[tuple[str, Tensor]]) -> dict[str, Array]:
    pieces = defaultdict(list)
    for name, x in taps:
        pieces[name].append(x)
    return {name: torch.cat(same).numpy() for name, same in pieces.items()}


def _components(
    reference: Reference, tower: dict[str, Array], features: list[Tensor], decoder: dict[str, Array]
) -> dict[Component, Array]:
    """Returns the tapped values that the model family's Reference lists for comparison.

    It samples the rows of `decoder` and `features`. `_encode` has already sampled `tower`.
    """
    taps = (tap for tap in reference.decoder_taps() if tap.name in decoder)
    unsampled = {trace.tap_component(tap): decoder[tap.name] for tap in taps}
    if features:
        maps = torch.cat(features, 1).float().numpy()
        unsampled.update(zip(trace.feature_components(reference), maps, strict=True))
    components = {name: x[trace.sampled_rows(len(x))] for name, x in unsampled.items()}
    for group, cache in enumerate(reference.decoder.spec().cache_groups):
        if isinstance(cache, SlidingWindowCache):
            components[trace.WINDOW_MASK] = decoder[KEY_COUNTS.format(group)]
    taps = (tap for tap in reference.vision_taps() if tap.name in tower)
    return components | {trace.tap_component(tap): tower[tap.name] for tap in taps}


def _bits_with_int8_inputs(ops: Backend) -> tuple[int, ...]:
    """Returns the widths of the integer weights that the back end multiplies by int8 inputs."""
    values, ones = torch.zeros(32, 64, dtype=torch.uint8), torch.ones(32, 1)
    layers = (ops.pack_linear(QuantizedWeights(values, bits, ones, ones, 64)) for bits in (4, 8))
    return tuple(layer.bits for layer in layers if layer.layout == PackedFormat.GROUPED_A8)


def _has_w8a8(ops: Backend) -> bool:
    """Tells whether the back end quantizes activations when it is asked for W8A8."""
    layer = ops.pack_linear(FloatWeights(torch.ones(32, 32)), weight_format="w8a8")
    return isinstance(ops, CpuBackend) and layer.layout == PackedFormat.W8A8
