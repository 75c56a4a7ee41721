"""Carries out one rank's part of a step plan."""

import logging
from itertools import islice, zip_longest

import torch
from torch import Tensor

from vlm_server.encoders.tower import Tower
from vlm_server.kernels.backend import Backend, Rounding
from vlm_server.kernels.graph import Sliced
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.weights import WeightReader
from vlm_server.planning.deployment import Deployment
from vlm_server.runner.head import HeadGraphs
from vlm_server.runner.rank import Rank
from vlm_server.runner.tally import Tally
from vlm_server.runner.text import TextGraphs
from vlm_server.runner.vision import VisionGraphs
from vlm_server.text_decoder.config import HEAD, DecoderConfig
from vlm_server.text_decoder.decoder import Decoder
from vlm_server.types.request import Sampled
from vlm_server.types.step import Collect, StepPlan, View

MAX_NAMES_LOGGED = 20

log = logging.getLogger("vlm_server.engine")


class Runner:
    """Between graphs it only copies whole rows, since Trainium would compile any other op."""

    def __init__(
        self, deployment: Deployment, rank: Rank, text_ops: Backend, vision_ops: Backend
    ) -> None:
        """Reads the weights and compiles every graph. Nothing is compiled later."""
        model, limits, buckets = deployment.architecture, deployment.limits, deployment.buckets
        mesh = deployment.mesh
        readers: list[WeightReader] = []

        def weights(ops: Backend, shard: Shard, rounding: Rounding) -> WeightReader:
            rounding = rounding if deployment.quantization else "finely"
            readers.append(WeightReader(deployment.checkpoint.weight_files(), ops, shard, rounding))
            return readers[-1]

        self.tally = Tally()
        self._rank, self._buckets, self._step_patches = rank, buckets, limits.step_patches
        self._mergers = len(model.vision.mergers) if model.vision else 0
        self._width = model.decoder.width
        self._ops, self.backends = text_ops, (text_ops, vision_ops)
        self.features: dict[bytes, Tensor] = {}  # [mergers, tokens, width], by digest
        if model.vision and mesh.encoder_of(rank.index) is not None:
            shard = rank.shard(mesh.vision, deployment.vision.reduce_dtype)
            tower = Tower(model.vision, weights(vision_ops, shard, "both"))
            self.vision = VisionGraphs(tower, limits, buckets, self._ops.activation_dtype)
        if mesh.has_decoder(rank.index):
            shard = rank.shard(mesh.text, deployment.text.reduce_dtype)
            decoder = Decoder(model.decoder, weights(text_ops, shard, "weights"))
            self.text = TextGraphs(decoder, deployment, self._mergers, self.tally)
            self.head = HeadGraphs(decoder, buckets, self.tally)
        if not rank.index:  # only rank 0 is sure to read a part of every tensor of both towers
            _warn_of_unread(readers, model.decoder)

    def launch(self, plan: StepPlan) -> Collect:
        """A device may still be at work when this returns."""
        encoded = {}
        if plan.encode:
            self._round, self._done = self._encode(plan.encode), 0.0
        if plan.encode_until:
            with self.tally.timing("encoder_seconds"), self.tally.span("vision"):
                encoded = self._advance_round(plan.encode_until)
                self._ops.download()()
        if not self._rank.mesh.has_decoder(self._rank.index):
            return list  # no draws
        self.features |= encoded
        for digest in plan.evict:
            del self.features[digest]
        states = self.text.forward(plan.chunks, self.features, self.head.drawn)
        launched = self.head.launch(states, [draw for chunk in plan.chunks for draw in chunk.draws])
        finished = self._ops.download()

        def collect() -> list[list[Sampled]]:
            finished()  # also without draws, since the scheduler times the step
            sampled = (each for draws in launched for each in draws())
            return [list(islice(sampled, len(chunk.draws))) for chunk in plan.chunks]

        return collect

    def _advance_round(self, until: float) -> dict[bytes, Tensor]:
        """Goes by shares of the work and not by a clock, so that all ranks pause at one place."""
        try:
            while self._done < until or until == 1:
                self._done = next(self._round)
        except StopIteration as end:
            return dict(end.value)
        return {}

    def _encode(self, views: list[View]) -> Sliced[dict[bytes, Tensor]]:
        mesh = self._rank.mesh
        shares, own = deal(views, mesh.encoders), mesh.encoder_of(self._rank.index)
        patches = ([view.grid.patches for view in share] for share in shares)
        runs = [self._buckets.vision_runs(each, self._step_patches) for each in patches]
        sizes = [max(turn)[0] for turn in zip_longest(*runs, fillvalue=(0, 0))]
        sizes = sizes if self._rank.encodes_in_lockstep else []
        encoded = {} if own is None else (yield from self.vision.encode(shares[own], sizes))
        yield 1  # the rest waits for the round's last step
        for encoder, share in enumerate(shares):
            for size, rows in runs[encoder]:
                self.tally.count("vision", size, rows)
            for digest, grid, _ in share:
                if encoder != own:
                    shape = self._mergers, grid.tokens, self._width
                    dtype, device = self._ops.activation_dtype, self._ops.device
                    encoded[digest] = torch.empty(shape, dtype=dtype, device=device)
                self._rank.spread(encoded[digest], encoder)
        return encoded


def _warn_of_unread(readers: list[WeightReader], decoder: DecoderConfig) -> None:
    unread = set.intersection(*(reader.unread for reader in readers))
    if decoder.tied:  # a stored head was found equal to the embeddings
        unread.discard(f"{HEAD}.weight")
    if names := sorted(unread):
        log.warning(
            "The model that config.json describes leaves %d of the stored tensors unused: %s%s",
            len(names),
            ", ".join(map(repr, names[:MAX_NAMES_LOGGED])),
            ", ..." if len(names) > MAX_NAMES_LOGGED else "",
        )


def deal(views: list[View], encoders: int) -> list[list[View]]:
    """The largest first, each to the encoder with the least to do."""
    shares: list[list[View]] = [[] for _ in range(encoders)]
    for view in sorted(views, key=lambda view: -view.grid.patches):
        min(shares, key=lambda share: sum(other.grid.patches for other in share)).append(view)
    return shares
