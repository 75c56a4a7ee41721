"""Carries out a step plan."""

import logging

from torch import Tensor

from vlm_server.encoders.tower import Tower
from vlm_server.families.deployment import Deployment
from vlm_server.kernels.backend import Backend
from vlm_server.kernels.weights import WeightReader
from vlm_server.runner.head import HeadGraphs
from vlm_server.runner.text import TextGraphs
from vlm_server.runner.vision import VisionGraphs
from vlm_server.text_decoder.decoder import Decoder
from vlm_server.types.request import Sampled
from vlm_server.types.step import StepPlan

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, deployment: Deployment, backend: Backend) -> None:
        """Reads the weights and compiles every graph. Nothing is compiled later."""
        model, limits, buckets = deployment.architecture, deployment.limits, deployment.buckets
        weights = WeightReader(deployment.checkpoint.weight_files(), backend)
        decoder = Decoder(model.decoder, backend, weights)
        self.vision = VisionGraphs(Tower(model.vision, backend, weights), limits, buckets)
        self.text = TextGraphs(decoder, model.decoder, limits, buckets, len(model.vision.mergers))
        self.head = HeadGraphs(decoder, buckets)
        self.features: dict[bytes, list[Tensor]] = {}  # by digest; the scheduler says what stays

        log.info("Back end: %s, %s", backend.name, deployment.dtype)
        log.info("Vision graphs, by patches: %s", _listed(buckets.vision))
        log.info("Prefill graphs, by tokens: %s", _listed(buckets.prefill))
        log.info("Decode graphs, by sequences: %s", _listed(buckets.decode))
        log.info("Prefill and decode, each by context: %s", _listed(self.text.contexts))
        log.info("Head graphs, by rows: %s", _listed(buckets.head))
        log.info("KV cache: %d pages of %d tokens", limits.pages - 1, limits.page_size)

    def run(self, plan: StepPlan) -> list[Sampled]:
        """One result for each chunk that has a draw, in the plan's order."""
        for digest in plan.evict:
            del self.features[digest]
        self.features.update(self.vision.encode(plan.encode))
        last_rows = self.text.forward(plan.chunks, self.features)
        draws = [(last_rows[chunk.request_id], chunk.draw) for chunk in plan.chunks if chunk.draw]
        return self.head.sample(draws) if draws else []


def _listed(sizes: tuple[int, ...]) -> str:
    return " ".join(map(str, sizes))
