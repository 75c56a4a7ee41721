"""Qwen2-VL against transformers. Qwen2.5-VL's tests cover the parts that the two share."""

import shutil

import pytest
import transformers as hf

import oracle
from agreement import worst_gap
from chats import CHATS, MANY_IMAGES, ONE_IMAGE, picture
from checkpoints import edited
from qwen2_vl_models import assert_packed_features_agree, video_case, write_model
from rig import GREEDY, Prompts, Rig, deploy
from towers import assert_matches_spec
from vlm_server import LLM
from vlm_server.types.errors import StartError

FLOAT32, BFLOAT16 = 2e-4, 0.12
TOWER = {"embed_dim": 160, "num_heads": 2, "mlp_ratio": 3, "depth": 2, "hidden_size": 128}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model_class = hf.Qwen2VLForConditionalGeneration
    return write_model(tmp_path_factory.mktemp("qwen2_vl"), model_class, TOWER)


@pytest.fixture
def with_tower_key(folder, tmp_path):
    def copy(key, value):
        changes = {f"vision_config.{key}": value}
        return edited(shutil.copytree(folder, tmp_path / "copy"), "config.json", changes)

    return copy


def test_the_features_of_several_oblong_images_in_one_pack(folder):
    assert_packed_features_agree(folder, FLOAT32)


def test_logits_batched_and_chunked_through_images(folder):
    rig = Rig(folder, dtype="float32", max_num_batched_tokens=13)
    assert worst_gap(rig, *CHATS.values()) < FLOAT32


def test_logits_on_the_native_kernels(folder, variant):
    rig = Rig(folder, cpu_kernels=variant)
    assert worst_gap(rig, *CHATS.values()) < BFLOAT16


def test_a_video_longer_than_its_frames_are_wide(folder):
    chat, given = video_case(folder, 40, 5, images=[picture(60, 200)])
    right, _ = oracle.model(folder).model.get_rope_index(**given)
    assert Prompts(folder).build(chat).positions.tolist() == right[:, 0].T.tolist()
    assert oracle.gap_after(folder, given, Rig(folder, dtype="float32").answer(chat)) < FLOAT32


def test_logits_on_two_ranks(folder):
    chat, given = video_case(folder, 20, 10)
    sizes = {"tensor_parallel_size": 2, "vision_tensor_parallel_size": 2}
    with LLM(folder, max_model_len=1024, dtype="float32", **sizes) as llm:
        many, video = map(oracle.tokens_of, llm.chat([MANY_IMAGES, chat], GREEDY, use_tqdm=False))
    assert oracle.gap(folder, MANY_IMAGES, many) < FLOAT32
    assert oracle.gap_after(folder, given, video) < FLOAT32


@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_spec_lists_what_the_encoder_reads_and_compiles(folder, tp_size):
    assert_matches_spec(folder, tp_size)


@pytest.mark.parametrize(
    ("key", "value"), [("hidden_act", "gelu"), ("rope_parameters.rope_theta", 30)]
)
def test_a_key_that_changes_the_result_is_followed(folder, with_tower_key, key, value):
    answer = Rig(edit := with_tower_key(key, value), dtype="float32").answer(ONE_IMAGE)
    assert oracle.gap(edit, ONE_IMAGE, answer) < FLOAT32
    assert oracle.gap(folder, ONE_IMAGE, answer) > 10 * FLOAT32


@pytest.mark.parametrize(
    ("key", "value"), [("hidden_act", "silu"), ("temporal_patch_size", 1), ("head_dim", 64)]
)
def test_a_key_that_cannot_be_followed_is_refused(with_tower_key, key, value):
    with pytest.raises(StartError, match=key):
        deploy(with_tower_key(key, value))
