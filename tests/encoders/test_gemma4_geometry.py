"""Gemma 4's sizes, pixels and token ids against transformers' processors, and its options."""

import operator
import random
from dataclasses import replace

import numpy as np
import pytest
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

import gemma4_models
from chats import document, part, picture, user, video
from files import pdf, video_file
from rig import Prompts, deploy
from vlm_server.encoders.gemma4_geometry import SOFT_TOKENS, Gemma4Geometry
from vlm_server.prompt.media.pdf import pages
from vlm_server.settings.media import ProcessorOptions
from vlm_server.tools.accounting import layout_cost
from vlm_server.tools.verify import inputs, trace
from vlm_server.types.errors import RequestError, StartError

PUBLISHED = Gemma4Geometry.parse({}, {}, 16, 3, 10_240)
PHOTO = picture(64, 48)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """E2B's configs, which give an image 280 tokens and a video 32 frames."""
    return gemma4_models.write_published_sizes(tmp_path_factory.mktemp("gemma4"), "E2B")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A model that gives an image 70 tokens and a video 4 frames."""
    return gemma4_models.write_gemma4(tmp_path_factory.mktemp("small"), "e")


@pytest.fixture(scope="module")
def prompts(small):
    return Prompts(small, max_model_len=4096)


def assert_same_inputs(prompts, prompt, given):
    model, checkpoint = prompts.deployment.architecture, prompts.deployment.checkpoint
    ours = inputs.ours(prompt, model.vision)
    theirs = inputs.theirs(given, trace.reference_of(model, checkpoint), inputs.grids_of(prompt))
    assert ours[trace.TOKEN_IDS].tolist() == theirs[trace.TOKEN_IDS].tolist()
    assert np.abs(ours[trace.PIXELS] - theirs[trace.PIXELS]).max() < 1e-6


def span_tokens(prompts, *things, **options):
    tokenized = prompts.tokenize([user(*things)], media_options=ProcessorOptions(**options))
    return [grid.tokens for item in tokenized.media_items for grid in item.layout.grids]


@pytest.mark.parametrize("budget", SOFT_TOKENS)
def test_sizes(budget):
    rng = random.Random(budget)
    geometry = PUBLISHED.with_request_options({"max_soft_tokens": budget})
    sizes = [[round(2 ** rng.uniform(0, 16)) for _ in range(2)] for _ in range(3000)]
    # These shapes fill the budget exactly, so the last bit of a float decides their size.
    exact = [(n, budget // n) for n in range(1, budget + 1) if budget % n == 0]
    sizes += [(width * scale, height * scale) for width, height in exact for scale in range(1, 60)]
    for width, height in sizes:
        layout = geometry.layout(width, height)
        assert layout.size[::-1] == get_aspect_ratio_preserving_size(
            height, width, 16, 9 * budget, 3
        )
        assert 0 < layout.grids[0].tokens <= budget


@pytest.mark.parametrize(
    ("sizes", "budget"),
    [
        ([(1, 1), (3, 2), (4000, 3), (5, 900), (480, 336)], 70),
        ([(1100, 900), (130, 500)], 140),
        ([(640, 480)], 1120),
    ],
    ids=str,
)
def test_images(small, prompts, sizes, budget):
    chat = [user("Compare", *(picture(*size) for size in sizes), "please.")]
    prompt = prompts.build(chat, media_options=ProcessorOptions(max_soft_tokens=budget))
    assert_same_inputs(prompts, prompt, gemma4_models.inputs(small, chat, max_soft_tokens=budget))


@pytest.mark.parametrize(("count", "rate"), [(4, 1), (11, 3), (30, 7), (83, 1)])
def test_a_video(small, prompts, count, rate):
    chat, given = gemma4_models.video_case(small, count, rate)
    assert_same_inputs(prompts, prompts.build(chat), given)


@pytest.mark.parametrize(
    ("count", "options", "stamps"),
    [
        (3, {}, "00:00 00:01 00:02"),  # transformers refuses a video of too few frames
        (1, {}, "00:00"),
        (130, {"fps": 0.025}, "00:00 00:43 01:26"),
        (20, {"num_frames": 2, "video_start": 10}, "00:10 00:15"),
    ],
    ids=str,
)
def test_the_frames_that_are_shown(prompts, count, options, stamps):
    data = video_file([PHOTO] * count, 1, "matroska", "ffv1")
    tokenized = prompts.tokenize([user(video(data))], media_options=ProcessorOptions(**options))
    assert tokenized.media_items[0].layout.markup.split()[::2] == stamps.split()


def test_a_video_gets_fewer_frames_in_a_short_context(folder):
    data = video(video_file([PHOTO] * 40, 10, "matroska", "ffv1"))
    assert span_tokens(Prompts(folder, max_model_len=8192), data) == [63] * 32
    short = Prompts(folder, max_model_len=1024)
    assert span_tokens(short, data) == [63] * 8
    with pytest.raises(RequestError, match="num_frames asks for 32 frames"):
        span_tokens(short, data, num_frames=32)


def test_the_budget_at_each_level(folder):
    prompts = Prompts(folder, max_model_len=4096, mm_processor_kwargs={"max_soft_tokens": 560})
    frames = {"type": "video", "video": [PHOTO]}
    own, low = part(PHOTO) | {"max_soft_tokens": 280}, part(PHOTO) | {"detail": "low"}
    assert span_tokens(prompts, PHOTO, own, low, frames) == [540, 266, 63, 540]
    assert span_tokens(prompts, PHOTO, own, frames, max_soft_tokens=140) == [130, 266, 130]
    assert span_tokens(prompts, PHOTO, frames, videos_kwargs={"max_soft_tokens": 70}) == [540, 63]
    with pytest.raises(RequestError, match="1120 is above the server's limit, 560"):
        span_tokens(prompts, PHOTO, max_soft_tokens=1120)


@pytest.mark.parametrize(
    ("settings", "largest"),
    [
        ({}, 10_080),
        ({"max_model_len": 1200}, 5040),
        ({"max_model_len": 400}, 2520),
        ({"max_image_patches": 4096}, 2520),
        ({"mm_processor_kwargs": {"max_soft_tokens": 140}}, 1260),
        ({"mm_processor_kwargs": {"max_soft_tokens": 1120}, "max_model_len": 1200}, 10_080),
    ],
    ids=str,
)
def test_the_largest_view_that_a_request_may_ask_for(folder, settings, largest):
    deployment = deploy(folder, **{"max_model_len": 4096} | settings)
    assert deployment.architecture.geometry.view_patch_range[1] == largest
    assert largest in deployment.buckets.vision


def test_a_photo_nearly_fills_its_bucket(folder):
    deployment = deploy(folder)
    cost = layout_cost(deployment, deployment.architecture.geometry.layout(640, 480))
    assert (cost["tokens"], cost["vision_buckets"]) == (266, [2520])


@pytest.mark.parametrize("limit", [{"max_image_patches": 2048}, {"max_model_len": 256}], ids=str)
def test_a_budget_that_another_flag_would_cut_stops_the_start(folder, limit):
    with pytest.raises(StartError, match="max_soft_tokens is 280"):
        deploy(folder, **limit)


@pytest.mark.parametrize(
    ("thing", "options", "cause"),
    [
        (PHOTO, {"max_soft_tokens": 100}, "must be one of 70, 140, 280, 560, 1120"),
        (PHOTO, {"size": {"longest_edge": 64}}, "longest_edge is not supported"),
        (PHOTO, {"do_resize": False}, "needs multiples of 48"),
        (picture(480, 480), {"do_resize": False}, "100 tokens, and max_soft_tokens is 70"),
        (part(PHOTO) | {"max_pixels": 4096}, {}, "max_pixels is not supported by this model"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, {}, "'input_audio' is not"),
        ({"type": "audio_url", "audio_url": {"url": "data:,"}}, {}, "'audio_url' is not"),
    ],
    ids=range(7),
)
def test_what_the_model_cannot_obey_is_refused_by_name(prompts, thing, options, cause):
    with pytest.raises(RequestError, match=cause):
        span_tokens(prompts, thing, **options)


def test_no_patch_lies_beyond_the_position_table():
    geometry = replace(PUBLISHED, max_side_patches=60)
    assert geometry.layout(640, 480).grids[0].columns == 57
    with pytest.raises(ValueError, match="66 patches on a side"):
        geometry.layout(1920, 1080)


def test_another_family_refuses_max_soft_tokens_on_a_part(qwen):
    prompts = Prompts(qwen)
    with pytest.raises(RequestError, match="max_soft_tokens is not supported by this model"):
        span_tokens(prompts, part(PHOTO) | {"max_soft_tokens": 70})
    nested = span_tokens(prompts, PHOTO, images_kwargs={"max_soft_tokens": 70})
    assert nested == span_tokens(prompts, PHOTO)


def test_a_small_page_is_drawn_at_its_budgets_size(prompts):
    def blurred(view):
        return np.mean((np.asarray(view) > 32) & (np.asarray(view) < 224))

    data = pdf("A", size=(150, 150))
    options = ProcessorOptions(max_soft_tokens=560)
    (item,) = prompts.tokenize([user(document(data))], media_options=options).media_items
    ((view,),), (page,) = item.views(), pages(data, 1, operator.call)
    assert view.size == (1104, 1104)
    assert 0 < blurred(view) < blurred(page.pixels().resize(view.size)) / 2


def test_a_long_page_is_cut_to_keep_its_text_legible(prompts):
    counts = [
        len(span_tokens(prompts, document(pdf("A", size=size)), max_soft_tokens=budget))
        for size, budget in (((612, 792), 280), ((612, 6000), 280), ((612, 6000), 1120))
    ]
    assert counts == [1, 5, 2]
