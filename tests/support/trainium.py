"""Provides a fake of AWS's Neuron SDK, and a small model that the NKI kernels accept."""

import os
from pathlib import Path

import torch
import transformers as hf

from checkpoints import write_qwen
from gemma4_models import write_gemma4
from qwen2_vl_models import write_model
from qwen3_5_models import write_qwen3_5
from vlm_server.planning.nki import nki_limits
from vlm_server.runner.rank import Rank
from vlm_server.runner.runner import Runner

SDK = Path(__file__).with_name("neuron_sdk")
FEW_GRAPHS = {
    "device": "neuron",
    "max_model_len": 512,
    "vision_buckets": [512],
    "prefill_buckets": [128],
    "decode_buckets": [2],
}


def use_fake_sdk(monkeypatch):
    """Makes the fake SDK importable in this process and its children."""
    monkeypatch.syspath_prepend(SDK)
    monkeypatch.setenv("PYTHONPATH", str(SDK), prepend=os.pathsep)
    torch.compiler.reset()
    import torch_neuronx

    return torch_neuronx


def write_wide_qwen(folder):
    """Its vocabulary has Qwen's real size, because the sampler's limits depend on that."""
    text = {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 151_936}
    vision = {"hidden_size": 128, "depth": 2, "deepstack_visual_indexes": [0]}
    return write_qwen(folder, text=text, vision=vision)


def write_shallow(folder, family):
    """Saves a model of a family that has no fixture, with one layer of each kind."""
    if family == "qwen2_5_vl":
        tower = {"hidden_size": 32, "num_heads": 2, "intermediate_size": 40, "depth": 2}
        tower |= {"fullatt_block_indexes": [1], "out_hidden_size": 128}
        return write_model(folder, hf.Qwen2_5_VLForConditionalGeneration, tower)
    if family.startswith("qwen3_5"):
        layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        return write_qwen3_5(folder, moe=family.endswith("moe"), text=layers)
    shape = family.removeprefix("gemma4_")
    kinds = ["sliding_attention", "full_attention"] * (2 if shape == "e" else 1)
    return write_gemma4(folder, shape, {"num_hidden_layers": len(kinds), "layer_types": kinds})


def backends(deployment):
    from vlm_server.kernels.neuron.backend import NeuronBackend

    return [
        NeuronBackend(nki_limits(deployment, tower), lambda: None) for tower in deployment.towers
    ]


def compile_all(deployment, rank=None):
    with torch.inference_mode():
        return Runner(deployment, rank or Rank(deployment.mesh), *backends(deployment))
