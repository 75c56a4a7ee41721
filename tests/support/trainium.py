"""Provides a fake of AWS's Neuron SDK, and a small model that the NKI kernels accept."""

import os
from pathlib import Path

import torch

from checkpoints import write_qwen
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
    text = {"hidden_size": 256, "num_hidden_layers": 2}
    vision = {"hidden_size": 128, "depth": 2, "deepstack_visual_indexes": [0]}
    return write_qwen(folder, text=text, vision=vision)


def backends(deployment):
    from vlm_server.kernels.neuron.backend import NeuronBackend

    return [NeuronBackend(nki_limits(deployment, tower), list) for tower in deployment.towers]


def compile_all(deployment, rank=None):
    with torch.inference_mode():
        return Runner(deployment, rank or Rank(deployment.mesh), *backends(deployment))
