"""Carries out one rank's part of a step plan."""

import logging
from itertools import islice, zip_longest
from pkgutil import resolve_name

import torch
from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.graph import Resumable
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.specs import WeightFormat
from vlm_server.kernels.weights import WeightReader
from vlm_server.planning.deployment import Deployment
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.runner.head import HeadGraphs
from vlm_server.runner.rank import Rank
from vlm_server.runner.text import TextGraphs
from vlm_server.runner.vision import VisionGraphs
from vlm_server.text_decoder.config import LM_HEAD, DecoderConfig
from vlm_server.types.request import SampledToken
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

        def weights(ops: Backend, shard: Shard, weight_format: WeightFormat) -> WeightReader:
            weight_format = weight_format if deployment.quantization else "w16a16"
            readers.append(
                WeightReader(deployment.checkpoint.weight_files(), ops, shard, weight_format)
            )
            return readers[-1]

        self.graph_stats = GraphStats()
        self._rank, self._buckets, self._encoder_batch_patches = (
            rank,
            buckets,
            limits.encoder_batch_patches,
        )
        self._mergers = model.vision.num_feature_maps if model.vision else 0
        self._width = model.decoder.hidden_size
        self._ops, self.backends = text_ops, (text_ops, vision_ops)
        self.features: dict[bytes, Tensor] = {}  # [mergers, tokens, width], by digest
        if model.vision and mesh.encoder_of(rank.index) is not None:
            shard = rank.shard(mesh.vision_tp_size, deployment.vision.reduce_dtype)
            tower = resolve_name(model.vision.model_class)(
                model.vision, weights(vision_ops, shard, "w8a8")
            )
            self.vision = VisionGraphs(tower, limits, buckets, self._ops.activation_dtype)
        if mesh.has_decoder(rank.index):
            shard = rank.shard(mesh.text_tp_size, deployment.text.reduce_dtype)
            decoder = resolve_name(model.decoder.model_class)(
                model.decoder, weights(text_ops, shard, "w8a16")
            )
            self.text = TextGraphs(decoder, deployment, self._mergers, self.graph_stats)
            self.head = HeadGraphs(decoder, buckets, self.graph_stats)
        if not rank.index:  # only rank 0 is sure to read a part of every tensor of both towers
            _warn_of_unread(readers, model.decoder)

    def launch(self, plan: StepPlan) -> Collect:
        """A device may still be at work when this returns."""
        encoded = {}
        if plan.encode:
            self._round, self._done = self._encode(plan.encode), 0.0
        if plan.encode_until:
            with self.graph_stats.timing("encoder_seconds"), self.graph_stats.span("vision"):
                encoded = self._advance_round(plan.encode_until)
                self._ops.download()()
        if not self._rank.mesh.has_decoder(self._rank.index):
            return list  # no draws
        self.features |= encoded
        for digest in plan.evict:
            del self.features[digest]
        states = self.text.forward(plan.chunks, self.features, self.head.sampled_ids)
        launched = self.head.launch(
            states, [draw for chunk in plan.chunks for draw in chunk.sampling_rows]
        )
        finished = self._ops.download()

        def collect() -> list[list[SampledToken]]:
            finished()  # also without draws, since the scheduler times the step
            sampled = (each for draws in launched for each in draws())
            return [list(islice(sampled, len(chunk.sampling_rows))) for chunk in plan.chunks]

        return collect

    def _advance_round(self, until: float) -> dict[bytes, Tensor]:
        """Goes by shares of the work and not by a clock, so that all ranks pause at one place."""
        try:
            while self._done < until or until == 1:
                self._done = next(self._round)
        except StopIteration as end:
            return dict(end.value)
        return {}

    def _encode(self, views: list[View]) -> Resumable[dict[bytes, Tensor]]:
        mesh = self._rank.mesh
        shares, own = assign_views(views, mesh.num_encoders), mesh.encoder_of(self._rank.index)
        patches = ([view.grid.patches for view in share] for share in shares)
        runs = [self._buckets.vision_runs(each, self._encoder_batch_patches) for each in patches]
        sizes = [max(turn)[0] for turn in zip_longest(*runs, fillvalue=(0, 0))]
        sizes = sizes if self._rank.encodes_in_lockstep else []
        encoded = {} if own is None else (yield from self.vision.encode(shares[own], sizes))
        yield 1  # the rest waits for the round's last step
        for encoder, share in enumerate(shares):
            for size, rows in runs[encoder]:
                self.graph_stats.count("vision", size, rows)
            for digest, grid, _ in share:
                if encoder != own:
                    shape = self._mergers, grid.tokens, self._width
                    dtype, device = self._ops.activation_dtype, self._ops.device
                    encoded[digest] = torch.empty(shape, dtype=dtype, device=device)
                self._rank.spread(encoded[digest], encoder)
        return encoded


def _warn_of_unread(readers: list[WeightReader], decoder: DecoderConfig) -> None:
    unread = set.intersection(*(reader.unread for reader in readers))
    if decoder.tie_word_embeddings:  # a stored head was found equal to the embeddings
        unread.discard(f"{LM_HEAD}.weight")
    if names := sorted(unread):
        log.warning(
            "The model that config.json describes leaves %d of the stored tensors unused: %s%s",
            len(names),
            ", ".join(map(repr, names[:MAX_NAMES_LOGGED])),
            ", ..." if len(names) > MAX_NAMES_LOGGED else "",
        )


def assign_views(views: list[View], encoders: int) -> list[list[View]]:
    """The largest first, each to the encoder with the least to do."""
    shares: list[list[View]] = [[] for _ in range(encoders)]
    for view in sorted(views, key=lambda view: -view.grid.patches):
        min(shares, key=lambda share: sum(other.grid.patches for other in share)).append(view)
    return shares
