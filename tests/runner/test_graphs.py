"""Every graph traces whole with static shapes, as Trainium needs."""

import pytest
import torch

from chats import CHATS
from rig import Rig
from vlm_server.kernels.graph import map_leaves
from vlm_server.kernels.reference.backend import ReferenceBackend

SMALL = {"max_model_len": 256, "max_num_seqs": 1, "vision_buckets": [512], "prefill_buckets": [32]}


class Watching(ReferenceBackend):
    def __init__(self):
        super().__init__(torch.float32)
        self.compiled = []

    def compile(self, function, *examples):
        self.compiled.append((function, examples))
        return super().compile(function, *examples)


def filled(leaf):
    is_blank = isinstance(leaf, torch.Tensor) and leaf.is_meta
    return torch.ones_like(leaf, device="cpu") if is_blank else leaf


@pytest.mark.parametrize("family", ["qwen_moe", "smolvlm"])
def test_every_graph_traces(request, family):
    backend = Watching()
    Rig(request.getfixturevalue(family), backend, **SMALL)
    names = {getattr(function, "func", function).__name__ for function, _ in backend.compiled}
    assert names == {"embed", "block", "merge", "forward", "next_tokens"}
    for function, examples in backend.compiled:
        torch.compiler.reset()
        inputs = map_leaves(filled, examples)
        traced = torch.compile(function, backend="eager", fullgraph=True, dynamic=False)
        torch.testing.assert_close(traced(*inputs), function(*inputs))


def test_no_request_compiles_a_graph(model):
    backend = Watching()
    rig = Rig(model, backend)
    backend.compiled.clear()
    assert all(rig.answers(*CHATS.values()))
    assert not backend.compiled
