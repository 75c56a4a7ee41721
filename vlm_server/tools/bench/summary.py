"""Summarises a trial as throughput and latency percentiles. Times are in seconds."""

from collections import Counter

import numpy as np

from vlm_server.tools.bench.client import Json
from vlm_server.tools.bench.roofline import Roofline
from vlm_server.tools.bench.traffic import Trial


def summarise(trial: Trial, roofline: Roofline | None) -> Json:
    good = [reply for reply in trial.replies if not reply.failure]
    first_turns = [reply for reply in good if not reply.turn]
    mixed = any(reply.has_image for reply in trial.replies)
    tokens = {
        "prompt": sum(reply.prompt_tokens for reply in good),
        "cached": sum(reply.cached_tokens for reply in good),
        "output": sum(reply.output_tokens for reply in good),
    }
    times: dict[str, list[float]] = {
        "ttft": [reply.ttft for reply in first_turns],
        "text_ttft": [reply.ttft for reply in first_turns if mixed and not reply.has_image],
        "followup_ttft": [reply.ttft for reply in good if reply.turn],
        "time_between_tokens": [took for reply in good if (took := reply.seconds_per_token)],
        "pause": [gap for reply in good for gap in np.diff(reply.arrivals)],
        "request": [reply.arrivals[-1] - reply.sent for reply in good],
    }
    return {
        "load": trial.load._asdict(),
        "seconds": trial.seconds,
        "completed": len(good),
        "failed": len(trial.replies) - len(good),
        "failures": dict(Counter(r.failure for r in trial.replies if r.failure).most_common()),
        "tokens": tokens,
        "requests_per_second": len(good) / trial.seconds,
        "output_tokens_per_second": tokens["output"] / trial.seconds,
        "latency": {name: _distribution(values) for name, values in times.items()},
        "shares": roofline.shares(good, trial.seconds) if roofline else None,
    }


def _distribution(values: list[float]) -> Json | None:
    if not values:
        return None
    percentiles = {f"p{n}": float(np.percentile(values, n)) for n in (50, 90, 99)}
    mean, longest = float(np.mean(values)), float(max(values))
    return {"count": len(values), "mean": mean, **percentiles, "max": longest}
