"""What each vision encoder reads, compiles and asks of its back end."""

import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from chats import picture, user
from rig import Rig, views
from towers import assert_matches_spec
from vlm_server.kernels.reference.backend import ReferenceBackend


@pytest.mark.parametrize(("quantization", "expected"), [(None, "w16a16"), ("int8", "w8a8")])
def test_attention_may_round_to_bytes_only_with_int8(qwen, quantization, expected):
    allowed = set()

    class Watched(ReferenceBackend):
        def packed_attention(self, qkv, heads, rotations, bounds, weight_format="bf16"):
            allowed.add(weight_format)
            return super().packed_attention(qkv, heads, rotations, bounds, weight_format)

    rig = Rig(qwen, Watched(torch.float32), dtype="float32", quantization=quantization)
    rig.answer([user(picture(60, 40), "What is this?")])
    assert allowed == {expected}


@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_spec_lists_what_the_encoder_reads_and_compiles(model, tp_size):
    assert_matches_spec(model, tp_size)


def test_encoding_pauses_inside_each_block(model):
    rig = Rig(model)
    layers = rig.deployment.architecture.vision.num_layers
    first_view = views(rig.prompts.build([user(picture(64, 64))]))[:1]
    progress = list(rig.runner.vision.encode(first_view))
    assert progress == sorted(progress)
    assert progress[-1] == pytest.approx(1)
    pauses = Counter(int(fraction * layers - 1e-9) for fraction in progress)
    assert all(pauses[layer] > 1 for layer in range(layers))


def test_a_layer_norm_without_its_bias_is_refused(qwen, tmp_path):
    name, folder = "model.visual.blocks.1.norm2.bias", shutil.copytree(qwen, tmp_path / "model")
    tensors = load_file(qwen / "model.safetensors")
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"no tensor named {name}"):
        Rig(folder)
