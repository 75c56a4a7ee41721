"""The least time that the machine's ceilings allow, as a share of the time taken."""

import itertools
from dataclasses import dataclass
from statistics import median

from vlm_server.tools.bench.client import RequestResult
from vlm_server.tools.bench.cost_model import CostModel


@dataclass(frozen=True)
class Roofline:
    demands: CostModel
    bytes_per_second: float
    operations_per_second: float

    def shares(self, replies: list[RequestResult], seconds: float) -> dict[str, float | None]:
        """Of requests that succeeded. All but the last hold each against the machine alone."""
        each = {
            "ttft": [self._ttft(r) / r.ttft for r in replies if not r.turn],
            "followup_ttft": [self._ttft(r) / r.ttft for r in replies if r.turn],
            "decode": [self._step(r) / took for r in replies if (took := r.seconds_per_token)],
        }
        medians = {name: median(values) if values else None for name, values in each.items()}
        return medians | {"throughput": self._run(replies) / seconds if replies else None}

    def _ttft(self, reply: RequestResult) -> float:
        operations = self.demands.text_operations(reply.cached_tokens, reply.prompt_tokens)
        if reply.has_image and not reply.turn:
            operations += self.demands.image_operations
        return operations / self.operations_per_second

    def _step(self, reply: RequestResult) -> float:
        """Halfway through the answer."""
        context = reply.prompt_tokens + reply.output_tokens / 2
        read = self.demands.weight_bytes + context * self.demands.kv_bytes_per_token
        return read / self.bytes_per_second

    def _run(self, replies: list[RequestResult]) -> float:
        """Requests that are open together share a step's reading of the weights."""
        spans = [(r.prompt_tokens, r.prompt_tokens + r.output_tokens - 1) for r in replies]
        lengths = [end - start for start, end in spans]
        steps = max(sum(lengths) / _most_at_once(replies), *lengths)
        read = steps * self.demands.weight_bytes + sum(
            self.demands.kv_bytes(*span) for span in spans
        )
        operations = sum(self.demands.text_operations(a, b, logit_rows=b - a) for a, b in spans)
        # In a large batch, arithmetic takes longer than reading.
        decoding = max(read / self.bytes_per_second, operations / self.operations_per_second)
        return sum(map(self._ttft, replies)) + decoding


def _most_at_once(replies: list[RequestResult]) -> int:
    changes = sorted(change for r in replies for change in ((r.sent, 1), (r.arrivals[-1], -1)))
    return max(itertools.accumulate(step for _, step in changes))
