"""Holds the readers to AutoRound's own packing, which `make test-gptq` installs."""

import json
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import save_file

from vlm_server.kernels.checkpoint_formats.config import AUTO_ROUND_LAYOUTS
from vlm_server.kernels.checkpoint_formats.files import TensorFiles
from vlm_server.kernels.checkpoint_formats.reader import CheckpointReader

# The library imports datasets, but needs it only for calibration.
sys.modules.setdefault("datasets", MagicMock(__spec__=ModuleSpec("datasets", None)))

from auto_round.export.export_to_autoround.export import pack_layer  # noqa: E402
from auto_round.export.export_to_awq.export import pack_layer as pack_awq_layer  # noqa: E402

OUTPUTS, INPUTS = 64, 256
WIDTHS = [(x, bits) for x in AUTO_ROUND_LAYOUTS for bits in (4, 8) if bits == 4 or "awq" not in x]


@pytest.mark.parametrize(("packing", "bits"), WIDTHS)
@pytest.mark.parametrize(("group_size", "sym"), [(32, False), (128, True), (-1, False)])
def test_what_the_library_packs_stands_for_its_weights(tmp_path, packing, bits, group_size, sym):
    torch.manual_seed(0)
    groups = torch.arange(INPUTS) // (INPUTS if group_size < 0 else group_size)
    shape = OUTPUTS, int(groups.max()) + 1
    # In GPTQ's first format, the library stores a zero point of 0 as one of 1.
    zeros = torch.full(shape, 1 << bits - 1) if sym else torch.randint(1, 1 << bits, shape)
    scales = 2.0 ** -torch.randint(3, 9, shape) * (torch.randint(2, shape) * 2 - 1)
    expected = (torch.randint(1 << bits, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups]
    model = torch.nn.ModuleDict({"q": torch.nn.Linear(INPUTS, OUTPUTS, bias=False)})
    model.q.requires_grad_(False).weight.copy_(expected)
    keys = {"bits": bits, "group_size": group_size, "sym": sym, "data_type": "int"}
    vars(model.q).update(keys, act_bits=16, scale=scales, zp=1 << bits - 1 if sym else zeros)
    (pack_awq_layer if "awq" in packing else pack_layer)("q", model, packing, "cpu")

    config = {"quant_method": "auto-round", "packing_format": packing, **keys}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    file = tmp_path / "model.safetensors"
    save_file({name: x.contiguous() for name, x in model.state_dict().items()}, file)
    assert torch.equal(CheckpointReader(TensorFiles([file])).matrix("q").dequantized(), expected)
