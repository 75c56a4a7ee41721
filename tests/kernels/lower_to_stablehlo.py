"""A small model's graphs lower to StableHLO, which Neuron's compiler reads: `make test-stablehlo`."""

import pytest
from torch._dynamo.backends.common import aot_autograd
from torch_mlir import fx

import trainium
from rig import deploy

NO_KERNELS = {"attn_kernel_enabled": False}  # the model is too narrow for the others


@pytest.mark.parametrize("family", ["qwen", "smolvlm"])
def test_every_graph_lowers(request, monkeypatch, family):
    sdk, modules = trainium.use_the_stand_in(monkeypatch), []

    def lower(graph, inputs):
        modules.append(str(fx.stateless_fx_import(graph, output_type="stablehlo")))
        return graph

    monkeypatch.setattr(sdk, "lower", aot_autograd(fw_compiler=lower))
    config = {"override_neuron_config": NO_KERNELS | {"vision_neuron_config": NO_KERNELS}}
    sizes = {"max_model_len": 512, "max_num_seqs": 2, "additional_config": config}
    deployment = deploy(request.getfixturevalue(family), device="neuron", **sizes)
    trainium.compile_all(deployment)
    assert len(modules) == deployment.graph_count(padded=True)
    for module in modules:
        assert "stablehlo." in module
        assert "torch." not in module
