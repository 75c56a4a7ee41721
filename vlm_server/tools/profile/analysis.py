"""Compares a trace's ops with the device's peak rates. All figures are for rank 0."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from vlm_server.planning.deployment import Deployment
from vlm_server.tools.bench.client import Json
from vlm_server.tools.bench.cost_model import CostModel
from vlm_server.tools.profile.spec import SCHEMA_VERSION, RunSpec

COLLECTIVES = "all_reduce", "all_gather", "nccl", "wait_tensor"
ATTENTION_OPS = "paged_attention", "packed_attention"


class Work(NamedTuple):
    operations: float = 0
    bytes: float = 0  # bytes of weights and caches read; activations are assumed to stay on chip


class RequiredWork(NamedTuple):
    attention: Work  # of the vision blocks, and of the layers before any tail
    tail_attention: Work
    recurrence: Work
    whole: Work


def analyse(
    spec: RunSpec, deployment: Deployment, events: list[Json], ceilings: tuple[float, float] | None
) -> Json:
    mesh, cost_model = deployment.mesh, CostModel.of(deployment, None)
    ranks = mesh.vision_tp_size if spec.phase == "vision" else mesh.text_tp_size
    sharing = mesh.world_size if deployment.target.device == "cpu" else mesh.text_tp_size
    bandwidth, peak = (each / sharing for each in ceilings) if ceilings else (None, None)

    def rates(work: Work, seconds: float) -> Json:
        arithmetic, reading = (amount / seconds if amount and seconds else None for amount in work)
        return {
            "operations_per_second": arithmetic,
            "bytes_per_second": reading,
            "share_of_arithmetic": arithmetic and peak and arithmetic / peak,
            "share_of_bandwidth": reading and bandwidth and reading / bandwidth,
        }

    steps = [event for event in events if event.get("cat") == "step"]
    required = RequiredWork._make(
        Work(*(amount / ranks for amount in work))
        for work in _required_work(cost_model, [step["args"] for step in steps])
    )
    calls: dict[tuple[str, str], list[Json]] = defaultdict(list)
    for event in events:
        if event.get("cat") == "op":
            calls[event["args"]["graph"], event["name"]].append(event)
    seconds, ops = _seconds(steps), list[Json]()
    for (graph, name), op_events in sorted(calls.items(), key=lambda item: -_seconds(item[1])):
        work = _work_of_op(required, graph, name) or _recorded_work(op_events)
        is_collective = any(word in name.lower() for word in COLLECTIVES)
        row = {"graph": graph, "op": name, "is_collective": is_collective, "calls": len(op_events)}
        took = _seconds(op_events)
        ops.append(row | {"seconds": took, "share_of_time": took / seconds} | rates(work, took))

    # On Trainium the trace times only op launches, so host and device time cannot be separated.
    is_timed = deployment.target.device != "neuron"
    host = max(0.0, seconds - sum(op["seconds"] for op in ops))
    collectives = sum(op["seconds"] for op in ops if op["is_collective"])
    overall = rates(required.whole, seconds)
    return {
        "schema_version": SCHEMA_VERSION,
        "model": spec.serve_config.get("model"),
        "device": deployment.target.device,
        "phase": spec.phase,
        "workload": spec.workload.model_dump(mode="json"),
        "steps": len(steps),
        "seconds": seconds,
        "host_seconds": host if is_timed else None,
        "collective_seconds": collectives if is_timed else None,
        "ceilings": ceilings and {"bytes_per_second": bandwidth, "operations_per_second": peak},
        "bound_by": _bound(host / seconds, collectives / seconds, overall) if is_timed else None,
        **overall,
        "ops": ops,
    }


def _seconds(events: list[Json]) -> float:
    return float(sum(event["dur"] for event in events)) / 1e6


def _recorded_work(events: list[Json]) -> Work:
    """Sums the work that the CPU kernels record for ops with weights. Other ops record none."""
    calls = [event["args"] for event in events if "multiply_adds_per_row" in event["args"]]
    multiply_adds = sum(call["rows"] * call["multiply_adds_per_row"] for call in calls)
    return Work(2 * multiply_adds, sum(call["weight_bytes"] for call in calls))


def _work_of_op(required: RequiredWork, graph: str, name: str) -> Work | None:
    """Returns the work of an op that reads a cache, which the kernels do not record."""
    if graph == "draft":  # the cost model describes only the target's layers
        return None
    if name not in ATTENTION_OPS:
        return required.recurrence if name == "delta_rule" else None
    if graph == "decode":  # it runs the tail layers too
        return _total(required.attention, required.tail_attention)
    return required.tail_attention if graph == "tail" else required.attention


def _required_work(model: CostModel, steps: list[Json]) -> RequiredWork:
    """Returns the least work that the steps take, summed over the ranks."""
    chunks = [chunk for step in steps for chunk in step["chunks"]]
    views = [patches for step in steps for patches in step["views"]]
    only_attention = model.layers._replace(token=0, patch=0)
    pairs = sum(only_attention.of_tokens(*chunk) for chunk in chunks)
    pairs += sum(map(only_attention.of_view, views))
    attention = Work(2 * pairs, sum(model.kv_reads.at(end) for _, end in chunks))
    tail_attention = _total(
        *(_tail_attention(model, step) for step in steps if step["sampling_rows"])
    )
    num_tokens = sum(end - start for start, end in chunks)
    recurrence = Work(
        2 * num_tokens * model.recurrent_multiply_adds, len(chunks) * model.state_bytes
    )
    operations = (
        sum(model.text_operations(start, end, logit_rows=0) for start, end in chunks)
        + 2
        * sum(step["sampling_rows"] for step in steps)
        * (model.tail.token + model.head_multiply_adds)
        + sum(map(model.view_operations, views))
    )
    weights = sum(
        (model.weight_bytes - model.tail_weight_bytes) * bool(step["chunks"])
        + model.tail_weight_bytes * bool(step["sampling_rows"])
        + model.vision_weight_bytes * bool(step["views"])
        for step in steps
    )
    whole = _total(Work(operations, weights + attention.bytes + recurrence.bytes), tail_attention)
    return RequiredWork(attention, tail_attention, recurrence, whole)


def _tail_attention(model: CostModel, step: Json) -> Work:
    """Returns the tail's attention in a step. Its sampled rows count as the chunks' last tokens."""
    only_attention, ends = model.tail._replace(token=0), [end for _, end in step["chunks"]]
    pairs = step["sampling_rows"] * fmean(only_attention.of_tokens(end - 1, end) for end in ends)
    return Work(
        2 * pairs, min(step["sampling_rows"], len(ends)) * fmean(map(model.tail_kv_reads.at, ends))
    )


def _total(*parts: Work) -> Work:
    return Work(*map(sum, zip(*parts, strict=True)))


def _bound(host: float, collectives: float, overall: Json) -> str:
    """Names the bottleneck: the host, collectives, or else the device's memory or arithmetic.

    Of memory and arithmetic, it names the one that runs closer to its peak rate.
    """
    device = 1 - host - collectives
    if max(host, collectives) > device:
        return "the host" if host > collectives else "collectives"
    if overall["share_of_arithmetic"] is None:
        return "the device"
    is_memory = (overall["share_of_bandwidth"] or 0) > overall["share_of_arithmetic"]
    return "memory" if is_memory else "arithmetic"
