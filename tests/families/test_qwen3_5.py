"""Qwen3.5 against transformers: dense and with experts, with a tower and without."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from agreement import worst_gap
from chats import CHATS, MANY_IMAGES, ONE_IMAGE, picture
from checkpoints import edited
from qwen2_vl_models import video_case
from qwen3_5_models import write_qwen3_5
from rig import GREEDY, Rig, deploy
from vlm_server import LLM
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.weights import WeightReader
from vlm_server.text_decoder.qwen3_5 import Qwen35Decoder

FLOAT32, BFLOAT16 = 2e-4, 0.12
TEXT = [{"role": "user", "content": "The river runs past the market, and the bridge. " * 4}]
LAYER = "model.language_model.layers.0"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_qwen3_5(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_qwen3_5(tmp_path_factory.mktemp("moe"), moe=True)


@pytest.fixture(scope="module")
def all_chosen(tmp_path_factory):
    """Every token uses every expert, since rounding would swap experts that nearly tie."""
    text = {"num_experts_per_tok": 12}
    return write_qwen3_5(tmp_path_factory.mktemp("all"), moe=True, text=text)


def rewritten(source, folder, change):
    """Copies a checkpoint, with the tensors that `change` makes of its own."""
    file = shutil.copytree(source, folder / "copy") / "model.safetensors"
    save_file(change(load_file(source / file.name)), file, {"format": "pt"})
    return file.parent


@pytest.mark.parametrize("name", ["dense", "moe"])
def test_logits_batched_and_chunked_through_images(request, name):
    folder, settings = request.getfixturevalue(name), {"max_num_batched_tokens": 70}
    assert worst_gap(Rig(folder, dtype="float32", **settings), *CHATS.values()) < FLOAT32


@pytest.mark.parametrize("name", ["dense", "all_chosen"])
def test_logits_on_the_native_kernels(request, name, variant):
    assert worst_gap(Rig(request.getfixturevalue(name), cpu_kernels=variant), ONE_IMAGE) < BFLOAT16


def test_a_video_beside_a_picture(dense):
    chat, given = video_case(dense, 20, 10, images=[picture(60, 200)])
    assert oracle.gap_after(dense, given, Rig(dense, dtype="float32").answer(chat)) < FLOAT32


@pytest.mark.parametrize(("tp_size", "weight_format"), [(1, "w16a16"), (4, "w8a16"), (2, "w4a8")])
def test_the_spec_lists_what_a_rank_loads(tmp_path, tp_size, weight_format):
    class RecordingBackend(ReferenceBackend):
        def pack_linear(self, weights, gated=False, weight_format="bf16"):
            packed.append((*weights.matrix.shape, weight_format))
            return super().pack_linear(weights, gated, weight_format)

    packed, text = [], {"moe_intermediate_size": 128, "num_experts": 5}  # no expert is padded
    deployment = deploy(write_qwen3_5(tmp_path, moe=True, text=text, text_only=True))
    config, files = deployment.architecture.decoder, deployment.checkpoint.weight_files()
    ops, last_rank = RecordingBackend(torch.float32), Shard(tp_size - 1, tp_size)
    Qwen35Decoder(config, WeightReader(files, ops, last_rank, weight_format))
    matrices = config.spec(tp_size, weight_format).matrices
    assert sorted(packed) == sorted(
        (each.num_experts * each.outputs, each.inputs, each.weight_format) for each in matrices
    )
    if weight_format == "w8a16":  # b and a, the router, and the shared expert's gate
        assert {outputs for outputs, _, kept in packed if kept == "bf16"} == {2 * 2, 5, 1}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tp_size"), [("moe", 2), ("dense", 4)])
def test_logits_on_several_ranks(request, name, tp_size):
    folder = request.getfixturevalue(name)  # four ranks outnumber its KV heads
    chat, given = video_case(folder, 20, 10)
    sizes = {"tensor_parallel_size": tp_size, "vision_tensor_parallel_size": 2}
    with LLM(folder, max_model_len=1024, dtype="float32", **sizes) as llm:
        many, video = map(oracle.tokens_of, llm.chat([MANY_IMAGES, chat], GREEDY, use_tqdm=False))
    assert oracle.gap(folder, MANY_IMAGES, many) < FLOAT32
    assert oracle.gap_after(folder, given, video) < FLOAT32


@pytest.mark.parametrize("size", [48, 96], ids=["square gate_up_proj", "square down_proj"])
def test_fused_experts_are_read_outputs_first(tmp_path, size):
    text = {"moe_intermediate_size": size, "num_experts": 5}
    folder = write_qwen3_5(tmp_path, moe=True, text=text, fused_experts=True)
    stored = load_file(folder / "model.safetensors")
    assert stored[f"{LAYER}.mlp.experts.gate_up_proj"].shape == (5, 2 * size, 96)
    assert worst_gap(Rig(folder, dtype="float32"), TEXT) < FLOAT32


def test_experts_are_otherwise_stored_one_by_one(moe):
    assert f"{LAYER}.mlp.experts.11.gate_proj.weight" in load_file(moe / "model.safetensors")


@pytest.mark.parametrize(
    ("has_experts", "prefix"), [(False, "model.language_model."), (True, "model.")]
)
def test_a_text_only_checkpoint_under_either_prefix(tmp_path, has_experts, prefix):
    def renamed(tensors):
        flat = {name.replace("language_model.", ""): x for name, x in tensors.items()}
        return {name.replace("model.", prefix): x for name, x in flat.items()}

    text = {"attention_bias": True}
    saved = write_qwen3_5(tmp_path / "saved", has_experts, text, text_only=True, tied=True)
    assert worst_gap(Rig(rewritten(saved, tmp_path, renamed), dtype="float32"), TEXT) < FLOAT32


def test_float32_vectors_are_not_rounded_and_a_draft_head_is_skipped(dense, tmp_path, caplog):
    def as_published(tensors):
        wide = (name for name in tensors if name.endswith(("A_log", "linear_attn.norm.weight")))
        finer = {name: tensors[name].float() * (1 + 2**-10) for name in wide}
        return tensors | finer | {"mtp.fc.weight": torch.zeros(96, 192)}

    folder = rewritten(dense, tmp_path, as_published)
    assert worst_gap(Rig(folder, dtype="float32"), TEXT) < FLOAT32
    assert Rig(folder).answer(TEXT) != Rig(dense).answer(TEXT)
    assert not [record for record in caplog.records if record.name.startswith("vlm_server")]


def test_yarn_scales_only_the_channels_that_rotate(dense, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    changes = {f"text_config.rope_parameters.{key}": value for key, value in yarn.items()}
    folder = edited(shutil.copytree(dense, tmp_path / "copy"), "config.json", changes)
    answer = Rig(folder, dtype="float32").answer(TEXT)
    assert oracle.gap(folder, TEXT, answer) < FLOAT32 < oracle.gap(dense, TEXT, answer) / 10


@pytest.mark.parametrize(
    ("key", "value", "tensor"),
    [
        ("linear_conv_kernel_dim", 3, "conv1d.weight has 4 taps"),
        ("linear_num_key_heads", 2, "in_proj_qkv.weight is"),
        ("head_dim", 128, "q_norm.weight is"),
    ],
)
def test_a_size_that_the_weights_contradict_is_refused(dense, tmp_path, key, value, tensor):
    copy = shutil.copytree(dense, tmp_path / "copy")
    with pytest.raises(ValueError, match=tensor):
        Rig(edited(copy, "config.json", {f"text_config.{key}": value}), dtype="float32")
