"""Compares measured times with the least that the device's peak rates allow."""

import itertools
from dataclasses import dataclass
from statistics import median

from vlm_server.tools.bench.client import RequestResult
from vlm_server.tools.bench.cost_model import CostModel


@dataclass(frozen=True)
class Roofline:
    cost_model: CostModel
    bytes_per_second: float
    operations_per_second: float

    def shares(self, replies: list[RequestResult], seconds: float) -> dict[str, float | None]:
        """Returns ideal time over measured time, for requests that succeeded.

        The latencies' ideal times assume that each request has the device to itself.
        """
        ratios = {
            "ttft": [self._ideal_ttft(r) / r.ttft for r in replies if not r.turn],
            "followup_ttft": [self._ideal_ttft(r) / r.ttft for r in replies if r.turn],
            "decode": [
                self._ideal_step(r) / took for r in replies if (took := r.seconds_per_token)
            ],
        }
        medians = {name: median(values) if values else None for name, values in ratios.items()}
        return medians | {"throughput": self._ideal_run(replies) / seconds if replies else None}

    def _ideal_ttft(self, reply: RequestResult) -> float:
        operations = self.cost_model.text_operations(reply.cached_tokens, reply.prompt_tokens)
        if reply.has_image and not reply.turn:
            operations += self.cost_model.image_operations
        return operations / self.operations_per_second

    def _ideal_step(self, reply: RequestResult) -> float:
        """Returns the ideal time of the decode step halfway through the answer."""
        context = reply.prompt_tokens + reply.output_tokens / 2
        read = self.cost_model.weight_bytes + self.cost_model.kv_bytes_at(context)
        return read / self.bytes_per_second

    def _ideal_run(self, replies: list[RequestResult]) -> float:
        """Returns the ideal time of a whole run. Concurrent requests share each weight read."""
        spans = [(r.prompt_tokens, r.prompt_tokens + r.output_tokens - 1) for r in replies]
        lengths = [end - start for start, end in spans]
        steps = max(sum(lengths) / _peak_concurrency(replies), *lengths)
        read = steps * self.cost_model.weight_bytes + sum(
            self.cost_model.kv_bytes(*span) for span in spans
        )
        operations = sum(self.cost_model.text_operations(a, b, logit_rows=b - a) for a, b in spans)
        # Decoding is bound by memory reads or, in a large batch, by arithmetic.
        decoding = max(read / self.bytes_per_second, operations / self.operations_per_second)
        return sum(map(self._ideal_ttft, replies)) + decoding


def _peak_concurrency(replies: list[RequestResult]) -> int:
    changes = sorted(change for r in replies for change in ((r.sent, 1), (r.arrivals[-1], -1)))
    return max(itertools.accumulate(step for _, step in changes))
