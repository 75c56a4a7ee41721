"""Finds the parameters of transformers' model that its checkpoint stores quantized."""

import re
from typing import Any

from torch import Tensor

from vlm_server.families.architecture import Architecture
from vlm_server.kernels.checkpoint_formats.config import Scheme


def stored_schemes(model: Any, architecture: Architecture) -> dict[Tensor, Scheme]:
    """Returns the scheme of each such parameter."""
    if not (stored := architecture.quantization):
        return {}
    schemes = {
        _common_name(module): stored.config.scheme_of(module) or stored.config.schemes[0]
        for module in stored.modules or ()
    }
    names = {weight: name for name, weight in model.named_parameters()}
    # A checkpoint may keep its decoder under another prefix than transformers does.
    in_decoder = model.get_decoder().named_parameters(architecture.decoder.prefix)
    names |= {weight: name for name, weight in in_decoder}
    return {
        weight: scheme
        for weight, name in names.items()
        if (scheme := schemes.get(_common_name(name.removesuffix(".weight"))))
    }


def _common_name(module: str) -> str:
    """Spells a module alike in a checkpoint and in transformers, which fuses the experts."""
    module = re.sub(r"experts\.0\.(gate|up)_proj$", "experts.gate_up_proj", module)
    module = module.replace(".moe.experts.", ".experts.")
    return module.replace("experts.0.", "experts.").removeprefix("model.")
