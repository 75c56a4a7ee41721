"""What the vision tower asks of its back end."""

import pytest
import torch

from chats import picture, user
from rig import Rig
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
