"""What the vision tower asks of its back end."""

import pytest
import torch

from chats import picture, user
from rig import Rig
from vlm_server.kernels.reference.backend import ReferenceBackend


@pytest.mark.parametrize(("quantization", "expected"), [(None, "finely"), ("int8", "both")])
def test_attention_may_round_to_bytes_only_with_int8(qwen, quantization, expected):
    allowed = set()

    class Watched(ReferenceBackend):
        def packed_attention(self, qkv, heads, rotations, bounds, rounding="nothing"):
            allowed.add(rounding)
            return super().packed_attention(qkv, heads, rotations, bounds, rounding)

    rig = Rig(qwen, Watched(torch.float32), dtype="float32", quantization=quantization)
    rig.answer([user(picture(60, 40), "What is this?")])
    assert allowed == {expected}
