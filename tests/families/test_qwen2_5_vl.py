"""Qwen2.5-VL against transformers."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import oracle
import trainium
from agreement import worst_gap
from chats import CHATS, MANY_IMAGES, ONE_IMAGE, data_url, picture, saved, user
from checkpoints import GONE, edited
from gpu import open_gpu
from qwen2_vl_models import assert_packed_features_agree, video_case, write_model
from rig import GREEDY, Prompts, Rig, deploy, finished, views
from towers import assert_matches_spec
from vlm_server import LLM
from vlm_server.encoders.patches import normalize
from vlm_server.kernels.cuda.backend import CudaBackend
from vlm_server.settings.media import ProcessorOptions
from vlm_server.types.errors import RequestError, StartError

FLOAT32, BFLOAT16 = 2e-4, 0.12
# Heads of 80 as in the published models, and an MLP width that two ranks do not divide.
TOWER = {
    "hidden_size": 160,
    "num_heads": 2,
    "intermediate_size": 171,
    "depth": 3,
    "fullatt_block_indexes": [1],
    "out_hidden_size": 128,
    "tokens_per_second": 3,
}
IMAGES, VIDEOS = "preprocessor_config.json", "video_preprocessor_config.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model_class = hf.Qwen2_5_VLForConditionalGeneration
    return write_model(tmp_path_factory.mktemp("qwen2_5_vl"), model_class, TOWER)


@pytest.fixture
def copy(folder, tmp_path):
    def with_changes(changes, file="config.json"):
        return edited(shutil.copytree(folder, tmp_path / "copy"), file, changes)

    return with_changes


def listed(count):
    frames = [data_url(saved(picture(112, 112, seed))) for seed in range(count)]
    return [user({"type": "video", "video": frames}, "What happens?")]


def test_the_features_of_several_oblong_images_in_one_pack(folder):
    assert_packed_features_agree(folder, FLOAT32)


def test_logits_batched_and_chunked_through_images(folder):
    rig = Rig(folder, dtype="float32", max_num_batched_tokens=13)
    assert worst_gap(rig, *CHATS.values()) < FLOAT32


def test_logits_on_the_native_kernels(folder, variant):
    assert worst_gap(Rig(folder, dtype="bfloat16", cpu_kernels=variant), *CHATS.values()) < BFLOAT16


def test_an_image_has_the_same_bits_alone_and_in_a_pack(folder):
    rig = Rig(folder)
    all_views = views(rig.prompts.build([*ONE_IMAGE, *MANY_IMAGES[1:]]))
    packed = finished(rig.runner.vision.encode(all_views))
    for view in all_views:
        alone = finished(rig.runner.vision.encode([view]))
        assert torch.equal(alone[view.digest], packed[view.digest])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", FLOAT32), ("bfloat16", BFLOAT16)])
def test_logits_on_two_ranks(folder, dtype, tolerance):
    chat, given = video_case(folder, 20, 10)
    sizes = {"tensor_parallel_size": 2, "vision_tensor_parallel_size": 2}
    with LLM(folder, max_model_len=1024, dtype=dtype, **sizes) as llm:
        outputs = llm.chat([ONE_IMAGE, MANY_IMAGES, chat], GREEDY, use_tqdm=False)
    one, many, video = map(oracle.tokens_of, outputs)
    assert oracle.gap(folder, ONE_IMAGE, one) < tolerance
    assert oracle.gap(folder, MANY_IMAGES, many) < tolerance
    assert oracle.gap_after(folder, given, video) < tolerance


@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_spec_lists_what_the_encoder_reads_and_compiles(folder, tp_size):
    assert_matches_spec(folder, tp_size)
    layers = deploy(folder).architecture.vision.spec(tp_size).layers
    assert [layer.attention.window for layer in layers] == [64, None, 64]


def test_logits_after_a_video_and_an_image(folder):
    chat, given = video_case(folder, 37, 10, images=[picture(60, 200)])
    answer = Rig(folder, dtype="float32", max_num_batched_tokens=23).answer(chat)
    assert oracle.gap_after(folder, given, answer) < FLOAT32


@pytest.mark.parametrize(
    ("count", "rate", "options"),
    [
        (120, 30, {}),
        (100, 30, {"fps": 3}),
        (47, 7, {"num_frames": 11}),
        (5, 1, {}),
        (9, 2, {"do_sample_frames": False}),
        (40, 10, {"max_frames": 7}),
        (8, 2, {"size": {"shortest_edge": 40_000, "longest_edge": 90_000}}),
        (8, 2, {"cap_pixels_per_frame": True, "max_video_tokens": 30}),
    ],
    ids=str,
)
def test_a_videos_tokens_pixels_and_positions(folder, count, rate, options):
    chat, given = video_case(folder, count, rate, **options)
    prompts = Prompts(folder)
    prompt = prompts.build(chat, media_options=ProcessorOptions(**options))
    assert prompt.token_ids.tolist() == given["input_ids"][0].tolist()
    right, _ = oracle.model(folder).model.get_rope_index(**given)
    assert prompt.positions.tolist() == right[:, 0].T.tolist()
    pixels = np.empty(given["pixel_values_videos"].shape, np.float32)
    patches = np.concatenate([view.patches for view in views(prompt)])
    normalize(patches, prompts.deployment.architecture.vision, pixels)
    np.testing.assert_allclose(pixels, given["pixel_values_videos"], atol=1e-5)


def test_a_part_of_a_video_is_timed_by_its_own_length(folder):
    chat, _ = video_case(folder, 60, 10)
    prompt = Prompts(folder).build(chat, media_options=ProcessorOptions(video_start=2, video_end=5))
    times = [prompt.positions[span.offset, 0] for span in prompt.spans]
    assert np.diff(times).tolist() == [3, 3]


def test_another_frame_rate_reuses_the_features_but_not_the_pages(folder):
    def answer(rig, fps):
        chat = listed(6)
        chat[0]["content"][0]["fps"] = fps
        return rig.answer(chat)

    rig = Rig(folder)
    first, other = answer(rig, 2), answer(rig, 0.5)
    assert not any(plan.encode for plan in rig.plans)
    assert other != first
    assert other == answer(Rig(folder), 0.5)
    assert answer(rig, 2) == first
    assert rig.chunks[0].start >= 3 * 16


def test_frames_too_far_apart_for_their_positions_are_refused(folder):
    with pytest.raises(RequestError, match="its frames span more than 1,398,101 seconds"):
        Prompts(folder).build(listed(4), media_options=ProcessorOptions(fps=1e-6))


@pytest.mark.parametrize(
    ("tower", "decoder"), [("visual.", "model."), ("model.visual.", "model.language_model.")]
)
def test_old_and_new_weight_names(copy, tower, decoder, caplog):
    def renamed(name):
        name = re.sub(r"^model\.(?!visual)(language_model\.)?", decoder, name)
        return re.sub(r"^(model\.)?visual\.", tower, name)

    file = copy({}) / "model.safetensors"
    save_file({renamed(name): x.clone() for name, x in load_file(file).items()}, file)
    assert worst_gap(Rig(file.parent, dtype="float32"), ONE_IMAGE) < FLOAT32
    assert "unused" not in caplog.text


def test_a_flat_config_in_the_published_spelling(folder, copy):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    flat = {key: text[key] for key in text.keys() - {"model_type", "layer_types"}}
    flat |= {"text_config": GONE, "rope_theta": rope["rope_theta"], "sliding_window": 8}
    flat |= {"rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    assert deploy(edit := copy(flat)).architecture == deploy(folder).architecture
    assert worst_gap(Rig(edit, dtype="float32"), ONE_IMAGE) < FLOAT32


def test_a_tie_in_text_config_counts_whatever_the_top_level_says(copy):
    file = copy({"text_config.tie_word_embeddings": True}) / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if "head" not in name}, file)
    assert worst_gap(Rig(file.parent, dtype="float32"), ONE_IMAGE) < FLOAT32


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "vision_config.window_size", 90),
        ("config.json", "vision_config.fullatt_block_indexes", [0, 2, 31]),
        ("config.json", "vision_config.rope_parameters.rope_theta", 30),
        ("config.json", "text_config.rope_parameters.mrope_section", [9, 2, 5]),
        ("config.json", "text_config.rms_norm_eps", 0.1),
        (IMAGES, "image_mean", [0.1, 0.5, 0.9]),
        (IMAGES, "max_pixels", 20_000),
    ],
)
def test_a_key_that_changes_the_result_is_followed(folder, copy, file, key, value):
    answer = Rig(edit := copy({key: value}, file), dtype="float32").answer(ONE_IMAGE)
    assert oracle.gap(edit, ONE_IMAGE, answer) < FLOAT32
    assert oracle.gap(folder, ONE_IMAGE, answer) > 10 * FLOAT32


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "vision_config.hidden_act", "gelu"),
        ("config.json", "vision_config.in_channels", 1),
        ("config.json", "vision_config.temporal_patch_size", 4),
        ("config.json", "vision_config.head_dim", 64),
        ("config.json", "vision_config.window_size", 14),
        ("config.json", "vision_config.tokens_per_second", -1),
        ("config.json", "text_config.use_sliding_window", True),
        (IMAGES, "resample", 2),
        (VIDEOS, "merge_size", 1),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused(copy, file, key, value):
    with pytest.raises(StartError, match=key.rpartition(".")[2]):
        deploy(copy({key: value}, file))


def test_a_saved_video_processor_gives_its_sizes_and_leaves_sampling_on(copy):
    size = {"shortest_edge": 28 * 28, "longest_edge": 4 * 28 * 28}
    edit = copy({"do_sample_frames": False, "fps": None, "size": size}, VIDEOS)
    chat, given = video_case(edit, 30, 10)
    assert given["video_grid_thw"].tolist() == [[3, 2, 6]]
    assert Prompts(edit).build(chat).token_ids.tolist() == given["input_ids"][0].tolist()


def test_low_detail_does_not_enlarge_the_frames_of_a_checkpoint_with_small_ones(copy):
    prompts = Prompts(copy({"min_pixels": 28 * 28, "max_pixels": 56 * 56}, VIDEOS))
    chat = listed(2)
    chat[0]["content"][0]["detail"] = "low"
    assert prompts.tokenize(chat).media_items[0].layout.size == (56, 56)


@pytest.mark.slow
def test_logits_on_the_cuda_back_end(folder, monkeypatch):
    small = {"max_model_len": 128, "vision_buckets": [96], "prefill_buckets": [64]}
    ops = CudaBackend(torch.float32, open_gpu(monkeypatch), list)
    chat = [user(picture(168, 56), picture(56, 140), "And?")]
    answer = Rig(folder, ops, dtype="float32", max_num_seqs=1, **small).answer(chat)
    assert oracle.gap(folder, chat, answer) < FLOAT32


@pytest.mark.slow
def test_logits_on_the_neuron_back_end(folder, tmp_path, monkeypatch):
    trainium.use_fake_sdk(monkeypatch)
    with LLM(folder, compiled_artifacts=str(tmp_path), **trainium.FEW_GRAPHS) as llm:
        (output,) = llm.chat(ONE_IMAGE, GREEDY, use_tqdm=False)
    assert oracle.gap(folder, ONE_IMAGE, oracle.tokens_of(output)) < BFLOAT16


def test_the_published_max_pixels_does_not_raise_the_largest_bucket(copy, caplog):
    edit = copy({"max_pixels": 12_845_056}, IMAGES)
    edited(edit, "config.json", {"text_config.max_position_embeddings": 32_768})
    assert deploy(edit, max_model_len=32_768).buckets.vision[-1] == 16_384
    assert "max_pixels" not in caplog.text
