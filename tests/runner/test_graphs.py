"""Every graph traces whole with static shapes, as Trainium needs."""

import pytest
import torch

import trainium
from chats import CHATS
from rig import Rig
from vlm_server.kernels.graph import map_leaves
from vlm_server.kernels.reference.backend import ReferenceBackend

SMALL = {
    "max_model_len": 256,
    "decode_buckets": [2],
    "vision_buckets": [512],
    "prefill_buckets": [32],
}


class RecordingBackend(ReferenceBackend):
    def __init__(self):
        super().__init__(torch.float32)
        self.compiled = []

    def compile(self, function, *examples):
        self.compiled.append((function, examples))
        return super().compile(function, *examples)


def materialize(leaf):
    is_meta = isinstance(leaf, torch.Tensor) and leaf.is_meta
    return torch.ones_like(leaf, device="cpu") if is_meta else leaf


def assert_graphs_trace(backend):
    for function, examples in backend.compiled:
        torch.compiler.reset()
        inputs = map_leaves(materialize, examples)
        traced = torch.compile(function, backend="eager", fullgraph=True, dynamic=False)
        torch.testing.assert_close(traced(*inputs), function(*inputs))


@pytest.mark.parametrize(("family", "merger"), [("qwen_moe", "mlp_merger"), ("smolvlm", "connect")])
def test_every_graph_traces(request, family, merger):
    backend = RecordingBackend()
    drafts = {"speculative_config": {"num_speculative_tokens": 1}} if family == "smolvlm" else {}
    Rig(request.getfixturevalue(family), backend, **SMALL, **drafts)
    names = {getattr(function, "func", function).__name__ for function, _ in backend.compiled}
    assert names == {"embed", "block", merger, "forward", "forward_all", "next_tokens"}
    assert_graphs_trace(backend)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5_moe", "gemma4_moe", "gemma4_e"])
def test_every_graph_of_other_families_traces(tmp_path, family):
    backend, is_gemma = RecordingBackend(), family.startswith("gemma")
    sizes = {"vision_buckets": [630], "prefill_buckets": [128]} if is_gemma else {}
    drafts = {"speculative_config": {"num_speculative_tokens": 1}}
    Rig(trainium.write_shallow(tmp_path, family), backend, **SMALL | sizes, **drafts)
    assert len(backend.compiled) >= 6
    assert_graphs_trace(backend)


def test_no_request_compiles_a_graph(model):
    backend = RecordingBackend()
    rig = Rig(model, backend)
    backend.compiled.clear()
    assert all(rig.answers(*CHATS.values()))
    assert not backend.compiled
