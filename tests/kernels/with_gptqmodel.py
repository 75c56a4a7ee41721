"""Holds the GPTQ and FP8 readers to GPTQModel, which `make test-gptq` installs."""

import json

import pytest
import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.fp8 import quantize_fp8_weight
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.config import FP8Config
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file

from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.reader import CheckpointReader

OUTPUTS, INPUTS = 64, 256


def as_read(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    save_file({f"q.{k}": x.contiguous() for k, x in tensors.items()}, folder / "model.safetensors")
    return CheckpointReader(TensorFiles([folder / "model.safetensors"])).matrix("q").dequantized()


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("group_size", "act_order"), [(32, False), (128, True), (-1, False)])
def test_what_the_library_packs_is_read_as_it_unpacks_it(
    tmp_path, layout, bits, group_size, act_order
):
    torch.manual_seed(0)
    order = torch.randperm(INPUTS) if act_order else torch.arange(INPUTS)
    groups = order // (INPUTS if group_size < 0 else group_size)
    zeros = torch.randint(1 << bits, (OUTPUTS, int(groups.max()) + 1))
    zeros[::3] = 0  # which the first format stores by borrowing from the next zero point
    scales = 2.0 ** -torch.randint(3, 9, zeros.shape)
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    values = torch.randint(1 << bits, (OUTPUTS, INPUTS))
    linear.weight.copy_((values - zeros[:, groups]) * scales[:, groups])

    keys = {"bits": bits, "group_size": group_size, "desc_act": act_order, "sym": False}
    layer = TorchLinear(in_features=INPUTS, out_features=OUTPUTS, **keys)
    layer.pack_original(linear, scales, zeros.float(), groups.int())
    expected = layer.dequantize_weight().T.float()
    assert torch.equal(expected, linear.weight)
    if layout == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(**keys))

    config = {"quant_method": "gptq", "checkpoint_format": layout, **keys}
    assert torch.equal(as_read(tmp_path, config, layer.state_dict()), expected)


@pytest.mark.parametrize(
    ("method", "block"), [("tensor", None), ("row", None), ("block", (32, 128))]
)
def test_the_librarys_fp8_stands_for_the_weights_that_it_was_given(tmp_path, method, block):
    torch.manual_seed(0)
    weight = torch.randn(OUTPUTS, INPUTS)
    keys = {"weight_scale_method": method, "weight_block_size": block}
    values, scales = quantize_fp8_weight(weight, **keys)
    tensors = {"weight": values, "weight_scale_inv": scales}
    ours = as_read(tmp_path, FP8Config(**keys).to_dict(), tensors)
    torch.testing.assert_close(ours, weight, rtol=2**-4, atol=1e-4)
