"""The baseline rounds only what the server rounds. Any more would let faults pass."""

import re

import pytest
import torch
import torch.nn.functional as F

from rig import deploy
from text_checkpoints import write_text_model
from vlm_server.tools.verify import bf16_baseline, transformers_model
from vlm_server.tools.verify.trace import ProbeResult

pytestmark = pytest.mark.slow
STORED = r".*(layers\.0\.mlp\.\w+_proj|blocks\.1\.attn\.qkv|lm_head)\.weight"


def rounded_names(source, folder, pattern, **settings):
    """Returns the matrices whose values the baseline rounds, and those whose inputs it rounds."""
    from quantized import write_quantized  # its libraries are slow to import

    deployment = deploy(write_quantized(source, folder, "gptq", pattern)[0], **settings)
    model = transformers_model.load(deployment.checkpoint, torch.bfloat16).requires_grad_(False)
    matrices = {name: x for name, x in model.named_parameters() if x.dim() in (2, 3)}
    before = {name: x.clone() for name, x in matrices.items()}
    probed = ProbeResult([], "", True, bool(deployment.quantization), bits_with_int8_inputs=(4,))
    mode = bf16_baseline.quantize(model, deployment, probed)

    def rounds_inputs(weight):
        weight = weight[-1] if weight.dim() == 3 else weight  # one of the experts
        x = torch.randn(8, weight.shape[1])
        with mode:
            got = F.linear(x, weight)
        return not torch.equal(got, F.linear(x, weight.float()))

    values = {name for name, x in matrices.items() if not torch.equal(x, before[name])}
    return values, {name for name, x in matrices.items() if rounds_inputs(x)}


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_partly_quantized_checkpoint(qwen, tmp_path, quantization):
    values, inputs = rounded_names(qwen, tmp_path, STORED, quantization=quantization)
    assert len(inputs) == 5
    assert all(re.fullmatch(STORED, name) for name in inputs)
    assert values.isdisjoint(inputs)
    beside = "language_model.layers.0.self_attn.q_proj", "visual.blocks.1.attn.proj"
    assert [f"model.{name}.weight" in values for name in beside] == [bool(quantization)] * 2


def test_experts_that_are_stored_one_by_one(qwen3, tmp_path):
    source = write_text_model(tmp_path / "source", qwen3, "qwen3_moe", num_hidden_layers=2)
    values, inputs = rounded_names(source, tmp_path, r".*layers\.1\.mlp\.experts\..*")
    assert not values
    assert inputs == {f"model.layers.1.mlp.experts.{x}_proj" for x in ("gate_up", "down")}
