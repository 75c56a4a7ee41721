"""Data URLs, and videos in every kind of part."""

import base64
import random
import shutil
import tracemalloc
from urllib.parse import quote

import pytest

from chats import data_url, document, picture, saved, user, video
from files import numbered_frame, video_file
from rig import Prompts
from vlm_server.prompt.media import inline
from vlm_server.types.errors import RequestError

FRAMES = [numbered_frame(number) for number in range(4)]


@pytest.fixture(scope="module")
def prompts(qwen):
    return Prompts(qwen)


def test_a_data_url_is_the_same_wherever_it_is_sliced(monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(inline, "SLICE_CHARACTERS", rng.randint(3, 20))
        data = rng.randbytes(rng.randint(1, 90))
        text = base64.encodebytes(data).decode()
        for rest in f";base64,{text}", f";base64,{quote(text, safe='')}", f",{quote(data)}":
            assert inline.from_data_url(f"data:{rest}") == data


@pytest.mark.parametrize("data", ["%" * 1_000_000, "%41" * 400_000, "A" * 8_000_000], ids=range(3))
def test_decoding_takes_no_more_than_the_data_and_a_slice(data):
    url = ("data:;base64," if data[0] == "A" else "data:,") + data
    tracemalloc.start()
    inline.from_data_url(url)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(data) + (4 << 20)


def test_a_video_is_the_same_in_any_kind_of_part(prompts):
    data = video_file(FRAMES)
    text = base64.b64encode(data).decode()
    parts = [
        data,
        document(data),
        {"type": "input_video", "input_video": {"data": text, "format": "mp4"}},
        {"video_url": f"data:video/webm;codecs=vp8,opus;base64,{text}"},
        {"video_url": f'data:video/mp4; codecs="avc1.42E01E, mp4a.40.2";base64,{text}'},
    ]
    for part in parts:
        assert prompts.build([user(part)]).spans == prompts.build([user(video(data))]).spans


def test_a_video_in_an_image_part_counts_as_a_video(qwen):
    with pytest.raises(RequestError, match="1 videos, and this server takes at most 0"):
        Prompts(qwen, limit_mm_per_prompt={"video": 0}).tokenize([user(video_file(FRAMES))])


def test_an_animation_in_an_image_part_keeps_its_frames(prompts):
    data = saved(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:], duration=500)
    assert prompts.build([user(data)]).spans == prompts.build([user(video(data))]).spans


def test_frames_are_the_same_video_in_either_spelling(prompts):
    files = [saved(picture(64, 64, seed), "JPEG") for seed in range(4)]
    joined = "data:video/jpeg;base64," + ",".join(base64.b64encode(f).decode() for f in files)
    listed = {"type": "video", "video": list(map(data_url, files))}
    spans = prompts.build([user(listed)]).spans
    assert len({span.digest for span in spans}) == 2
    assert prompts.build([user({"video_url": {"url": joined}})]).spans == spans


def test_a_saved_processors_default_does_not_thin_out_a_list(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "model")
    (folder / "video_preprocessor_config.json").write_text('{"do_sample_frames": true}')
    listed = {"type": "video", "video": [numbered_frame(n) for n in range(16)], "raw_fps": 30}
    assert len(Prompts(folder).tokenize([user(listed)]).offsets) == 8
