"""The model runner, which carries out one rank's part of each step plan."""

import logging
from itertools import islice, zip_longest
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import Tensor

from vlm_server.kernels.backend import Backend
from vlm_server.kernels.graph import Resumable
from vlm_server.kernels.weights import WeightReader
from vlm_server.planning.deployment import Deployment
from vlm_server.runner.draft import DraftGraphs
from vlm_server.runner.graph_stats import GraphStats
from vlm_server.runner.head import HeadGraphs
from vlm_server.runner.head_buffers import HeadBuffers
from vlm_server.runner.pooling import PoolingGraph
from vlm_server.runner.rank import Rank
from vlm_server.runner.text import TextGraphs
from vlm_server.runner.vision import VisionGraphs
from vlm_server.runner.weight_cache.loader import WeightLoader
from vlm_server.text_decoder.config import LM_HEAD, DecoderConfig
from vlm_server.text_decoder.decoder import Decoder
from vlm_server.text_decoder.draft_config import DraftConfig
from vlm_server.text_decoder.draft_head import DraftHead
from vlm_server.types.request import SampledToken
from vlm_server.types.step import Collect, StepPlan, View

MAX_NAMES_LOGGED = 20

log = logging.getLogger("vlm_server.engine")


class Runner:
    """Holds one rank's models, graphs and encoder cache, and runs step plans on them.

    Outside the compiled graphs it only copies whole rows of tensors, because on Trainium any other
    op would trigger a compilation.
    """

    def __init__(
        self, deployment: Deployment, rank: Rank, text_ops: Backend, vision_ops: Backend
    ) -> None:
        """Loads the weights and compiles every graph. Nothing is compiled later."""
        model, limits, buckets = deployment.architecture, deployment.limits, deployment.buckets
        mesh, weights = deployment.mesh, WeightLoader(deployment, is_first_rank=not rank.index)
        self.graph_stats = GraphStats()
        self._rank, self._buckets = rank, buckets
        self._encoder_batch_patches = limits.encoder_batch_patches
        self._num_feature_maps = model.vision.num_feature_maps if model.vision else 0
        self._hidden_size = model.decoder.hidden_size
        self._ops, self.backends = text_ops, (text_ops, vision_ops)
        # The encoder cache: [feature maps, tokens, hidden size] for each view's digest.
        self.features: dict[bytes, Tensor] = {}
        self.draft: DraftGraphs | None = None
        if model.vision and mesh.encoder_of(rank.index) is not None:
            shard = rank.shard(mesh.vision_tp_size, deployment.vision.reduce_dtype)
            reader = weights.reader("vision", vision_ops, shard, deployment.vision_weight_format)
            encoder = resolve_name(model.vision.model_class)(model.vision, reader)
            self.vision = VisionGraphs(encoder, limits, buckets, self._ops.activation_dtype)
        if deployment.compiles_broadcast:
            rank.compile_broadcast(text_ops, self._hidden_size)
        if mesh.has_decoder(rank.index):
            shard = rank.shard(mesh.text_tp_size, deployment.text.reduce_dtype)
            reader = weights.reader("decoder", text_ops, shard, deployment.text_weight_format)
            decoder = resolve_name(model.decoder.model_class)(model.decoder, reader)
            buffers, stats = HeadBuffers(text_ops, buckets.decode[-1]), self.graph_stats
            if model.draft:
                self.draft = DraftGraphs(
                    _read_draft_head(model.draft, reader, decoder), deployment, stats
                )
            feature_maps = self._num_feature_maps
            self.text = TextGraphs(decoder, deployment, feature_maps, buffers, stats, self.draft)
            self.head: HeadGraphs | PoolingGraph
            if model.pooling:
                self.head = PoolingGraph(decoder, reader, model.pooling, buckets.decode[-1], stats)
            else:
                self.head = HeadGraphs(decoder, deployment, buffers, stats)
        if not rank.index:  # only rank 0 is sure to hold both the encoder and the decoder
            _warn_of_unread(weights.unread, model.decoder)
        weights.finish()

    def launch(self, plan: StepPlan) -> Collect:
        """Starts a step, and returns a function that waits for each chunk's sampled tokens."""
        encoded = {}
        if plan.encode:
            self._encoding, self._encoded_fraction = self._encode(plan.encode), 0.0
        if plan.encode_until:
            with self.graph_stats.timing("encoder_seconds"), self.graph_stats.span("vision"):
                encoded = self._resume_encoding(plan.encode_until)
                self._ops.synchronize()
        if not self._rank.mesh.has_decoder(self._rank.index):
            return _no_tokens
        self.features |= encoded
        for digest in plan.evict:
            del self.features[digest]
        states = self.text.forward(plan.chunks, self.features)
        rows = [row for chunk in plan.chunks for row in chunk.sampling_rows]
        launched = self.head.launch(states, rows)
        wait_for_device = self._ops.download()

        def collect() -> list[list[SampledToken]]:
            wait_for_device()  # even if nothing is sampled, because the scheduler times the step
            sampled = (token for read_tokens in launched for token in read_tokens())
            return [list(islice(sampled, len(chunk.sampling_rows))) for chunk in plan.chunks]

        if not self.draft:
            return collect
        results = collect()  # on every rank, since the draft head starts from the sampled tokens
        self.draft.draft(plan.chunks, results)
        return lambda: results

    def _resume_encoding(self, until: float) -> dict[bytes, Tensor]:
        """Runs the encoder up to a fraction of its work, and returns the features once it is done.

        The limit is a fraction and not a time, so that all ranks pause at the same point.
        """
        try:
            while self._encoded_fraction < until or until == 1:
                self._encoded_fraction = next(self._encoding)
        except StopIteration as end:
            return dict(end.value)
        return {}

    def _encode(self, views: list[View]) -> Resumable[dict[bytes, Tensor]]:
        """Encodes the views that are assigned to this rank, and receives the others' features."""
        mesh = self._rank.mesh
        assigned, local = assign_views(views, mesh.num_encoders), mesh.encoder_of(self._rank.index)
        patches = ([view.grid.patches for view in some] for some in assigned)
        runs = [self._buckets.vision_runs(each, self._encoder_batch_patches) for each in patches]
        sizes = [max(turn)[0] for turn in zip_longest(*runs, fillvalue=(0, 0))]
        sizes = sizes if self._rank.encodes_in_lockstep else []
        encoded = {} if local is None else (yield from self.vision.encode(assigned[local], sizes))
        yield 1  # pause, so that all ranks broadcast in the step whose `encode_until` is 1
        for encoder, its_views in enumerate(assigned):
            for size, rows in runs[encoder]:
                self.graph_stats.count("vision", size, rows)
            for view in its_views:
                if encoder != local:
                    shape = self._num_feature_maps, view.grid.tokens, self._hidden_size
                    dtype, device = self._ops.activation_dtype, self._ops.device
                    encoded[view.digest] = torch.empty(shape, dtype=dtype, device=device)
                self._rank.broadcast_features(encoded[view.digest], encoder)
        return encoded


def _read_draft_head(config: DraftConfig, weights: WeightReader, target: Decoder) -> DraftHead:
    """Reads a draft head from its own files, or else with the target's `weights`."""
    if config.weight_files:
        files = map(Path, config.weight_files)
        weights = WeightReader(files, weights.backend, weights.shard, weights.weight_format)
    head: DraftHead = resolve_name(config.model_class)(config, weights, target)
    return head


def _no_tokens() -> list[list[SampledToken]]:
    """Returns the result of a step on a rank that has no decoder."""
    return []


def _warn_of_unread(unread: set[str], decoder: DecoderConfig) -> None:
    if decoder.tie_word_embeddings:  # then any stored head is a copy of the embeddings
        unread.discard(f"{LM_HEAD}.weight")
    if table := decoder.spec().host_table:
        unread.discard(table.tensor)
    if names := sorted(unread):
        log.warning(
            "The model, by config.json and the flags, leaves %d of the stored tensors unused: %s%s",
            len(names),
            ", ".join(map(repr, names[:MAX_NAMES_LOGGED])),
            ", ..." if len(names) > MAX_NAMES_LOGGED else "",
        )


def assign_views(views: list[View], num_encoders: int) -> list[list[View]]:
    """Gives each view, the largest first, to the encoder that has the fewest patches so far."""
    assigned: list[list[View]] = [[] for _ in range(num_encoders)]
    for view in sorted(views, key=lambda view: -view.grid.patches):
        min(assigned, key=lambda some: sum(other.grid.patches for other in some)).append(view)
    return assigned
