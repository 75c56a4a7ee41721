"""mm_processor_kwargs for pictures: each key is obeyed, or refused by name."""

import numpy as np
import pytest
from pydantic import ValidationError

import oracle
from chats import picture, user
from processors import with_processors
from rig import Prompts, deploy, views
from vlm_server.settings.media import OPTION_NAMES, ProcessorOptions
from vlm_server.types.errors import StartError

LONG = {"max_model_len": 32_768}


@pytest.fixture(scope="module")
def published(qwen, tmp_path_factory):
    """With the pixel budget and the context of the published models."""
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    folder = with_processors(qwen, tmp_path_factory.mktemp("published"), {"size": size})
    config = folder / "config.json"
    config.write_text(config.read_text().replace('embeddings": 4096', 'embeddings": 32768'))
    return folder


def geometry_of(model, *levels, **settings):
    geometry = deploy(model, **settings).architecture.geometry
    for level in levels:
        given = ProcessorOptions(**level).model_dump(include={*geometry.options}, exclude_none=True)
        geometry = geometry.with_request_options(given)
    return geometry


@pytest.mark.parametrize(
    "options",
    [
        {"max_pixels": 4096**2},
        {"size": {"longest_edge": 4096**2}},
        {"images_kwargs": {"max_pixels": 4096**2}},
    ],
    ids=str,
)
def test_the_servers_max_pixels_raises_the_largest_bucket(published, options):
    assert geometry_of(published, **LONG).layout(4032, 3024).size == (2336, 1760)
    deployment = deploy(published, mm_processor_kwargs=options, **LONG)
    layout = deployment.architecture.geometry.layout(4032, 3024)
    assert layout.size == (4032, 3008)
    assert layout.grids[0].patches <= deployment.buckets.vision[-1]


def test_a_checkpoints_max_pixels_does_too_or_the_log_says_why_not(published, tmp_path, caplog):
    model = with_processors(published, tmp_path, {"max_pixels": 4096**2})
    assert geometry_of(model, **LONG).layout(4032, 3024).size == (4032, 3008)
    assert "max_pixels" not in caplog.text
    geometry_of(model, max_image_patches=1024, **LONG)
    assert "max_pixels is lowered to 262144" in caplog.text


@pytest.mark.parametrize(
    "limit", [{"max_image_patches": 16_384}, {"vision_buckets": [4096]}, {"max_model_len": 4096}]
)
def test_a_max_pixels_that_another_flag_would_cut_stops_the_start(published, limit):
    with pytest.raises(StartError, match="max_pixels 8388608 makes 32768 patches"):
        deploy(published, mm_processor_kwargs={"max_pixels": 2**23}, **LONG | limit)


def test_a_requests_max_pixels_is_refused_only_for_a_picture_that_would_be_cut(published):
    geometry = geometry_of(published, {"max_pixels": 2**30}, **LONG)
    assert geometry.layout(640, 480).size == (640, 480)
    assert geometry.layout(2048, 2048).size == (2048, 2048)
    with pytest.raises(ValueError, match=r"max_pixels.* 4194304, set by --max-image-patches"):
        geometry.layout(4032, 3024)
    assert geometry.low_detail().layout(4096, 4096).size == (512, 512)
    capped = geometry_of(
        published, {"max_pixels": 2**30}, mm_processor_kwargs={"max_pixels": 2**17}
    )
    with pytest.raises(ValueError, match="131072, set by max_pixels in --mm-processor-kwargs"):
        capped.layout(640, 480)


@pytest.mark.parametrize(
    ("levels", "size"),
    [
        ([{"max_pixels": 128**2}, {"max_pixels": 512**2}], (512, 512)),  # above the checkpoint's
        ([{"max_pixels": 512**2}, {"size": {"longest_edge": 128**2}}], (128, 128)),
        ([{"max_pixels": 64**2}, {"min_pixels": 256**2}], (256, 256)),
        ([{"max_pixels": 64**2, "images_kwargs": {"max_pixels": 256**2}}], (256, 256)),
        ([{"videos_kwargs": {"max_pixels": 64**2}}], (384, 384)),
        ([{"resized_width": 420, "resized_height": 280}], (416, 288)),
        ([{"resized_width": 420, "resized_height": 280}, {"max_pixels": 64**2}], (64, 64)),
        ([{"do_resize": False}], (640, 640)),
    ],
    ids=str,
)
def test_a_later_level_wins_within_the_budget(qwen, levels, size):
    assert geometry_of(qwen, *levels).layout(640, 640).size == size


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen", {"do_resize": False}, "do_resize: false needs multiples of 32"),
        ("qwen", {"resized_width": 4000, "resized_height": 4000}, "with resized_width"),
        ("qwen", {"max_image_size": {"longest_edge": 64}}, "max_image_size is not supported"),
        ("smolvlm", {"max_image_size": {"longest_edge": 32}}, "max_image_size is not supported"),
        ("smolvlm", {"size": {"longest_edge": 256}}, "with size .* budget is 192"),
        ("smolvlm", {"do_resize": False}, "with do_resize: false"),
        ("smolvlm", {"total_pixels": 10_000}, "total_pixels is not supported"),
    ],
    ids=str,
)
def test_what_the_model_cannot_obey_is_refused_by_name(request, family, options, cause):
    with pytest.raises(ValueError, match=cause):
        geometry_of(request.getfixturevalue(family), options).layout(500, 300)


@pytest.mark.parametrize(
    "options",
    [{"image_mean": [0, 0, 0]}, {"do_normalize": False}, {"size": {"height": 8, "width": 8}}],
    ids=str,
)
def test_a_documented_key_is_never_called_unknown(options):
    assert options.keys() <= OPTION_NAMES
    for given in options, {"videos_kwargs": options}:
        with pytest.raises(ValidationError, match="is not supported"):
            ProcessorOptions(**given)
    assert ProcessorOptions(do_normalize=True, nframes=4) == ProcessorOptions(num_frames=4)


def tile_pixels(prompts, chat, **options):
    prompt = prompts.build(chat, media_options=ProcessorOptions(**options))
    return np.sort(np.concatenate([view.patches.ravel() for view in views(prompt)]))


@pytest.mark.parametrize(
    "options", [{"size": {"longest_edge": 150}}, {"do_resize": False}], ids=str
)
def test_smolvlms_sizes_agree_with_transformers(smolvlm, options):
    chat, prompts = [user(picture(170, 150))], Prompts(smolvlm)
    right = (oracle.inputs(smolvlm, chat, **options)["pixel_values"] + 1) * 127.5
    right = np.sort(right.round().numpy().ravel())
    # The default has the same tiles, so the cache must not take one for the other.
    assert tile_pixels(prompts, chat).shape == right.shape
    assert np.array_equal(tile_pixels(prompts, chat, **options), right)
