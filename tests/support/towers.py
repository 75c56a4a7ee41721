"""A check that every vision family shares."""

from collections import Counter
from pkgutil import resolve_name

import torch

from rig import deploy
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.weights import WeightReader


def assert_matches_spec(folder, tp_size):
    """Asserts that the config lists the matrices and the graphs that its encoder really has."""
    matrices, graphs = Counter(), []

    class Counting(ReferenceBackend):
        def pack_linear(self, weights, gated=False, weight_format="bf16"):
            matrices[*weights.matrix.shape, weight_format] += 1
            return super().pack_linear(weights, gated, weight_format)

        def compile(self, function, *examples):
            graphs.append(function)
            return super().compile(function, *examples)

    deployment = deploy(folder)
    config, files = deployment.architecture.vision, deployment.checkpoint.weight_files()
    reader = WeightReader(files, Counting(torch.float32), Shard(tp_size - 1, tp_size), "w8a8")
    resolve_name(config.model_class)(config, reader).compile(deployment.buckets.vision[0])
    listed = config.spec(tp_size, "w8a8").matrices
    assert matrices == Counter((each.outputs, each.inputs, each.weight_format) for each in listed)
    assert len(graphs) == config.num_stages
