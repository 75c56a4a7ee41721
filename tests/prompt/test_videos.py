"""Which frames of a video a model is shown, at what size, and with what text."""

import re

import numpy as np
import pytest
import transformers as hf
from PIL import Image
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE
from transformers.video_utils import VideoMetadata

from chats import data_url, picture, saved, user, video
from files import frame_number, numbered_frame, video_file
from processors import as_smolvlm2, with_processors
from rig import Prompts, views
from vlm_server.encoders.smolvlm_video import number_to_words
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.settings.media import ProcessorOptions
from vlm_server.tools.verify.processors import video_processor_class
from vlm_server.types.errors import RequestError, StartError

FOUR_SECONDS = video(video_file(map(numbered_frame, range(40))))
LARGE = video(video_file((numbered_frame(n, (640, 480)) for n in range(8)), 2, preset="ultrafast"))
WHOLE = "<fake_token_around_image><global-img><image><fake_token_around_image>"


@pytest.fixture(scope="module")
def prompts(qwen):
    return Prompts(qwen, max_model_len=4096)


def layout(prompts, part, **options):
    (item,) = prompts.tokenize([user(part)], media_options=ProcessorOptions(**options)).media_items
    return item.layout


def times(prompts, part, **options):
    return list(
        map(float, re.findall(r"([\d.]+) seconds", layout(prompts, part, **options).markup))
    )


def frame_list(*frames):
    return {"type": "video", "video": [data_url(saved(frame)) for frame in frames]}


@pytest.mark.parametrize(
    "given",
    [{"fps": 5}, {"min_frames": 12}, {"max_frames": 6}, {"fps": None, "num_frames": 10}],
    ids=str,
)
def test_frame_counts_agree_with_transformers(qwen, prompts, tmp_path, given):
    right = video_processor_class("qwen3_vl")(**given).sample_frames(
        VideoMetadata(40, 10), given.get("num_frames")
    )
    right = pytest.approx(right.reshape(-1, 2).mean(1) / 10, abs=0.051)
    assert times(Prompts(with_processors(qwen, tmp_path, video=given)), FOUR_SECONDS) == right
    assert times(prompts, FOUR_SECONDS, **given) == right


def test_a_requests_rate_wins_over_the_servers_count(qwen):
    prompts = Prompts(qwen, mm_processor_kwargs={"num_frames": 2})
    assert [len(times(prompts, FOUR_SECONDS, **x)) for x in ({}, {"fps": 3})] == [1, 6]


@pytest.mark.parametrize("edges", [(4096, 400_000), (4096, 10**8), (3_000_000, 10**7)])
def test_size_is_the_budget_of_the_whole_video(prompts, edges):
    size = dict(zip(("shortest_edge", "longest_edge"), edges, strict=True))
    given = video_processor_class("qwen3_vl")(size=size)(
        np.zeros((8, 480, 640, 3), np.uint8), do_sample_frames=False
    )
    grids = layout(prompts, LARGE, size=size).grids
    assert [len(grids), *grids[0][:2]] == given["video_grid_thw"][0].tolist()


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"max_pixels": 320 * 240}, (320, 224)),
        ({"total_pixels": 4 * 320 * 240}, (320, 224)),
        ({"max_video_tokens": 75}, (320, 224)),
        ({"videos_kwargs": {"min_pixels": 800 * 600}}, (800, 608)),
        ({"resized_width": 100, "resized_height": 60}, (96, 64)),
        ({"images_kwargs": {"max_pixels": 4096}}, (640, 480)),
    ],
    ids=str,
)
def test_a_frames_size(prompts, options, size):
    assert layout(prompts, LARGE, **options).size == size


def test_a_size_that_does_not_fit_the_context_is_refused(qwen):
    with pytest.raises(RequestError, match=r"with size, its 8 frames take 1200 .* is 1024"):
        layout(Prompts(qwen), LARGE, size={"longest_edge": 10**8})


def test_only_the_part_between_video_start_and_video_end_is_shown(prompts):
    options = ProcessorOptions(video_start=1, video_end=2.5)
    (item,) = prompts.tokenize([user(FOUR_SECONDS)], media_options=options).media_items
    assert [frame_number(x) for pair in item.views() for x in pair] == [10, 15, 20, 25]
    assert len(times(prompts, FOUR_SECONDS, video_start=3.4, do_sample_frames=False)) == 3
    with pytest.raises(RequestError, match="video_start and video_end select none"):
        layout(prompts, FOUR_SECONDS, video_start=5)


def test_every_frame_is_shown_without_sampling(prompts):
    assert len(times(prompts, FOUR_SECONDS, do_sample_frames=False)) == 20


@pytest.mark.parametrize(
    ("part", "options", "cause"),
    [
        (FOUR_SECONDS, {"do_sample_frames": False}, "do_sample_frames: false asks for 40 frames"),
        (FOUR_SECONDS, {"num_frames": 36}, "num_frames asks for 36 frames"),
        (FOUR_SECONDS, {"fps": 9}, "fps asks for 36 frames"),
        (FOUR_SECONDS, {"resized_width": 320, "resized_height": 320}, "resized_w"),
        (frame_list(*[numbered_frame(0)] * 40), {}, "the list asks for 40 frames"),
    ],
    ids=["do_sample_frames", "num_frames", "fps", "resized_width", "a list"],
)
def test_an_explicit_option_that_does_not_fit_is_refused(qwen, part, options, cause):
    with pytest.raises(RequestError, match=cause):
        layout(Prompts(qwen, max_model_len=96), part, **options)


def test_a_list_of_frames_reads_as_the_same_video_in_a_file(prompts):
    frames = [picture(96, 64, seed) for seed in range(7)]
    ours = prompts.build([user(frame_list(*frames))])
    file = video(video_file(frames, 2, "matroska", "ffv1"))
    right = prompts.build([user(file)], media_options=ProcessorOptions(do_sample_frames=False))
    assert (ours.token_ids.tolist(), ours.spans) == (right.token_ids.tolist(), right.spans)
    other = prompts.build([user(frame_list(*frames[:6], frames[0]))])
    assert other.spans[:3] == ours.spans[:3]
    assert other.spans[3] != ours.spans[3]


@pytest.mark.parametrize(
    ("options", "right"),
    [
        ({"fps": 0.5}, [1, 5]),
        ({"sample_fps": 0.25}, [2, 10]),
        ({"fps": 10, "frames_indices": [0, 20, 100, 300]}, [1, 20]),
        ({"fps": 1, "num_frames": 2}, [1.5]),
    ],
    ids=str,
)
def test_the_times_of_a_list(prompts, options, right):
    assert times(prompts, frame_list(*map(numbered_frame, range(4))), **options) == right


def test_frames_of_other_shapes_get_bars_and_are_not_stretched(prompts):
    frames = (Image.new("RGB", size, "white") for size in [(32, 32), (128, 64), (64, 32)])
    (item,) = prompts.tokenize([user(frame_list(*frames))]).media_items
    (square, wide), (small, _) = item.views()
    assert [x.getbbox() for x in (square, wide, small)] == [(32, 0, 96, 64), *[(0, 0, 128, 64)] * 2]


@pytest.mark.parametrize(
    ("frames", "options", "cause"),
    [
        ([saved(picture(8, 8)), b"no picture"], {}, "frame 1: "),
        ([saved(picture(8, 8))] * 2, {"frames_indices": [0]}, "1 numbers for 2 frames"),
        ([saved(Image.new("1", (8000, 8000)))] * 32, {}, "2,000,000,000 pixels"),
    ],
    ids=["no picture", "indices", "pixels"],
)
def test_a_bad_list_is_refused(prompts, frames, options, cause):
    with pytest.raises(RequestError, match=cause):
        layout(prompts, {"type": "video", "video": list(map(data_url, frames))}, **options)


def test_smolvlm2_is_told_the_count_the_length_and_each_time(smolvlm, tmp_path):
    prompts = Prompts(as_smolvlm2(smolvlm, tmp_path, fps=0.04))
    part = video(video_file(map(numbered_frame, range(75)), 1))
    prompt = prompts.build([user("Is <video> a tag?", part, picture(8, 8))])
    text = load_tokenizer(prompts.deployment.checkpoint).decode(prompt.token_ids, False)
    assert re.sub("(<image>)+", "<image>", text).startswith(
        "<s>user: Is <video> a tag?"
        "You are provided the following series of three frames from a 0:01:15 [H:MM:SS] video.\n"
        f"\nFrame from 00:01:{WHOLE}\nFrame from 00:37:{WHOLE}\nFrame from 01:14:{WHOLE}\n\n"
        "<fake_token_around_image><row_1_col_1>"
    )
    assert len(views(prompt)) == 3 + 10


@pytest.mark.parametrize(("count", "max_frames"), [(3, 64), (25, 64), (57, 64), (130, 6)])
def test_smolvlm2_is_shown_the_frames_that_transformers_picks(smolvlm, tmp_path, count, max_frames):
    prompts = Prompts(as_smolvlm2(smolvlm, tmp_path, max_frames=max_frames))
    frames = [Image.new("RGB", (32, 32), (number, 0, 0)) for number in range(count)]
    prompt = prompts.build([user(video(video_file(frames, 10, "matroska", "ffv1")))])
    metadata = VideoMetadata(count, 10, duration=count / 10)
    right = video_processor_class("smolvlm")().sample_frames(metadata, max_frames, fps=1)
    assert [view.patches.max() for view in views(prompt)] == right.tolist()


@pytest.mark.slow
def test_the_published_smolvlm2_gets_the_text_of_transformers_video_template():
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    try:
        prompts = Prompts(str(Checkpoint.find(name, weights=False).folder))
    except StartError as error:  # not every mirror of the hub has it
        pytest.skip(str(error))
    tokenized = prompts.tokenize([user(FOUR_SECONDS, "What happens?")])
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    chat = [user({"type": "video"}, "What happens?")]
    text = tokenizer.apply_chat_template(
        chat, chat_template=DEFAULT_CHAT_TEMPLATE, tokenize=False, add_generation_prompt=True
    )
    markup = tokenized.media_items[0].layout.markup.replace("<image>", "<image>" * 64)
    assert "series of four frames from a 0:00:04" in markup
    assert tokenized.token_ids == tokenizer.encode(text.replace("<video>", markup))


def test_numbers_in_words():
    assert list(map(number_to_words, [1, 13, 40, 64, 100, 768, 1005, 1234])) == [
        *("one", "thirteen", "forty", "sixty-four", "one hundred"),
        "seven hundred and sixty-eight",
        "one thousand and five",
        "one thousand, two hundred and thirty-four",
    ]


def test_lists_of_frames_count_towards_the_requests_pixels(qwen):
    part = {"type": "video", "video": [data_url(saved(Image.new("1", (8000, 8000))))] * 31}
    prompts = Prompts(qwen, limit_mm_per_prompt={"video": 4}, max_model_len=4096)
    assert len(prompts.tokenize([user(*[part] * 3)]).media_items) == 3
    with pytest.raises(RequestError, match="more than 6,000,000,000 pixels together"):
        prompts.tokenize([user(*[part] * 4)])
