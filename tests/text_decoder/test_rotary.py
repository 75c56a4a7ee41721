"""YaRN and M-RoPE against transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding

import oracle
from chats import ONE_IMAGE
from checkpoints import edited
from rig import Rig, deploy
from vlm_server.families import qwen2
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.text_decoder import rotary
from vlm_server.text_decoder.blocks import RotaryEmbedding
from vlm_server.types.errors import StartError

TEXT = [{"role": "user", "content": "The river runs past the market, and the bridge. " * 4}]
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32_768}
CONTIGUOUS = rotary.MRope((16, 24, 24), interleaved=False)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 2.5}},
        {"rope_scaling": YARN, ORIGINAL: 2048},
        {"rope_parameters": YARN | {"rope_theta": 500}},
        {"rope_scaling": YARN | {"factor": None, ORIGINAL: 4096}},
        {"rope_scaling": YARN | {"factor": 0.5}},
        {"rope_scaling": YARN | {"attention_factor": 0.8}},
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}},
        {"rope_scaling": YARN | {"mscale": 2.0}},
        {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 3, "truncate": False}},
        {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 4, "truncate": False}},
        {"rope_scaling": YARN | {ORIGINAL: 16}},
    ],
    ids=str,
)
def test_yarn_has_the_frequencies_and_the_attention_factor_of_transformers(tmp_path, keys):
    keys = {"model_type": "qwen2", "rope_theta": 1e6} | keys
    config = qwen2.decoder_config(keys, "model")
    theirs = hf.AutoConfig.from_pretrained(edited(tmp_path, "config.json", keys))
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](theirs)
    ours = RotaryEmbedding.of(ReferenceBackend(torch.float32), config).rotary
    np.testing.assert_allclose(ours.frequencies, frequencies, rtol=1e-5)
    assert ours.scale == pytest.approx(attention_factor)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen", "qwen_moe", "smolvlm"])
def test_every_family_follows_yarn(request, tmp_path, name):
    plain = request.getfixturevalue(name)
    chat, level = (ONE_IMAGE, "text_config.") if deploy(plain).architecture.vision else (TEXT, "")
    yarn = {f"{level}rope_parameters.{key}": x for key, x in (YARN | {ORIGINAL: 64}).items()}
    folder = edited(shutil.copytree(plain, tmp_path / "model"), "config.json", yarn)
    answer = Rig(folder, dtype="float32").answer(chat)
    assert oracle.gap(folder, chat, answer) < 2e-4 < 0.02 < oracle.gap(plain, chat, answer)


@pytest.mark.parametrize(("declared", "longest"), [(40_960, 131_072), (200_000, 200_000)])
def test_yarn_allows_the_extended_context(tmp_path, declared, longest):
    keys = {"model_type": "qwen3", "num_hidden_layers": 1, "num_key_value_heads": 1}
    keys |= {"max_position_embeddings": declared, "rope_scaling": YARN, "vocab_size": 100}
    folder = edited(tmp_path, "config.json", keys)
    assert deploy(folder, max_model_len=longest).limits.max_model_len == longest
    with pytest.raises(StartError, match=str(longest)):
        deploy(folder, max_model_len=longest + 1)


@pytest.mark.parametrize("key", ["factor", ORIGINAL, "beta_fast"])
def test_a_negative_yarn_key_is_refused_by_name(key):
    with pytest.raises(ValueError, match=key):
        qwen2.decoder_config({"rope_scaling": YARN | {key: -1}}, "model")


@pytest.mark.parametrize(
    "rope", [{"type": "mrope"}, {"mrope_section": [4, 40, 20]}, YARN | {ORIGINAL: 64}], ids=str
)
def test_contiguous_mrope_gives_the_angles_of_transformers(rope):
    keys = {"rope_theta": 1e6, "rope_scaling": rope}
    config = qwen2.decoder_config(keys, "model", mrope=CONTIGUOUS)
    positions = torch.tensor([[0, 0, 0], [3, 17, 40], [29, 2, 11]], dtype=torch.int32)
    ours = RotaryEmbedding.of(ReferenceBackend(torch.float32), config)(positions)
    theirs = Qwen2_5_VLRotaryEmbedding(hf.Qwen2_5_VLTextConfig(rope_parameters=dict(rope)))
    cos, sin = theirs(torch.ones(1), positions.T[:, None])
    right = torch.cat([cos[0, :, :64], sin[0, :, :64]], 1)
    torch.testing.assert_close(ours, right, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("key", "value"), [("mrope_section", [16, 24, 23]), ("mrope_interleaved", True)]
)
def test_keys_that_contradict_contiguous_mrope_are_refused(key, value):
    with pytest.raises(ValueError, match=key):
        qwen2.decoder_config({"rope_scaling": {key: value}}, "model", mrope=CONTIGUOUS)
