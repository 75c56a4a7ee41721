"""Compares a trace's ops with the device's peak rates. All figures are for rank 0."""

from collections import defaultdict
from typing import NamedTuple

from vlm_server.planning.deployment import Deployment
from vlm_server.tools.bench.client import Json
from vlm_server.tools.bench.cost_model import CostModel
from vlm_server.tools.profile.spec import SCHEMA_VERSION, RunSpec

COLLECTIVES = "all_reduce", "all_gather", "nccl", "wait_tensor"
ATTENTION_OPS = "paged_attention", "packed_attention"


class Work(NamedTuple):
    operations: float = 0
    bytes: float = 0  # bytes of weights and KV cache read; activations are assumed to stay on chip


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
    attention, whole = (
        Work(*(amount / ranks for amount in work))
        for work in _required_work(cost_model, [step["args"] for step in steps])
    )
    calls: dict[tuple[str, str], list[Json]] = defaultdict(list)
    for event in events:
        if event.get("cat") == "op":
            calls[event["args"]["graph"], event["name"]].append(event)
    seconds, ops = _seconds(steps), list[Json]()
    for (graph, name), op_events in sorted(calls.items(), key=lambda item: -_seconds(item[1])):
        work = attention if name in ATTENTION_OPS else _recorded_work(op_events)
        is_collective = any(word in name.lower() for word in COLLECTIVES)
        row = {"graph": graph, "op": name, "is_collective": is_collective, "calls": len(op_events)}
        took = _seconds(op_events)
        ops.append(row | {"seconds": took, "share_of_time": took / seconds} | rates(work, took))

    # On Trainium the trace times only op launches, so host and device time cannot be separated.
    is_timed = deployment.target.device != "neuron"
    host = max(0.0, seconds - sum(op["seconds"] for op in ops))
    collectives = sum(op["seconds"] for op in ops if op["is_collective"])
    overall = rates(whole, seconds)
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


def _required_work(cost_model: CostModel, steps: list[Json]) -> tuple[Work, Work]:
    """Returns the work of attention and that of the whole phase, summed over the ranks."""
    chunks = [chunk for step in steps for chunk in step["chunks"]]
    views = [patches for step in steps for patches in step["views"]]
    only_attention = cost_model.layers._replace(token=0, patch=0)
    attention = sum(only_attention.of_tokens(*chunk) for chunk in chunks)
    attention += sum(map(only_attention.of_view, views))
    operations = (
        sum(cost_model.text_operations(start, end, logit_rows=0) for start, end in chunks)
        + cost_model.text_operations(0, 0, logit_rows=sum(step["draws"] for step in steps))
        + sum(map(cost_model.view_operations, views))
    )
    cache = sum(cost_model.kv_bytes_at(end) for _, end in chunks)
    weights = sum(
        cost_model.weight_bytes * bool(step["chunks"])
        + cost_model.vision_weight_bytes * bool(step["views"])
        for step in steps
    )
    return Work(2 * attention, cache), Work(operations, weights + cache)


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
