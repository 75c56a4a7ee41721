import importlib.util

import numpy as np
import pytest
import torch
import transformers as hf

import oracle
from chats import picture, user, video
from files import frame_number, numbered_frame, video_file
from rig import Prompts, Rig
from vlm_server.prompt.media.video import Video
from vlm_server.settings.media import ProcessorOptions
from vlm_server.types.errors import RequestError

SHORT = video_file([numbered_frame(0)] * 9)
KINDS = [
    ("mp4", "libx264", {}),
    ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    ("mov", "libx265", {}),
    ("webm", "libvpx-vp9", {}),
    ("webm", "libvpx", {"live": "1"}),  # as a browser records it: no index and no duration
    ("avi", "mpeg4", {}),
    ("gif", "gif", {}),
]


@pytest.mark.parametrize(("container", "codec", "muxing"), KINDS)
def test_the_sampled_frames_are_the_right_ones(container, codec, muxing):
    ours = Video(
        video_file(map(numbered_frame, range(120)), 10, container, codec, muxing=muxing, g="12")
    )
    indices = ours.sample(7)
    assert indices.tolist() == [0, 20, 40, 60, 79, 99, 119]
    assert (ours.size, round(ours.seconds, 1)) == ((96, 64), 12)
    assert ours.times(indices) == pytest.approx(indices / 10, abs=0.002)
    assert list(map(frame_number, ours.frames(indices))) == indices.tolist()


@pytest.mark.parametrize(("count", "picked"), [(25, [0, 6, 12, 18, 24]), (3, [0, 1, 2]), (1, [0])])
@torch.no_grad()
def test_qwen_agrees_with_transformers_on_the_same_frames(qwen, count, picked):
    frames = [picture(96, 64, seed) for seed in range(count)]
    chat = [
        user(picture(64, 64), video(video_file(frames, 10, "matroska", "ffv1")), "What happens?")
    ]
    (token, *_) = Rig(qwen, dtype="float32").answer(chat)

    picked = picked + picked[-1:] * (len(picked) % 2)
    pixels = torch.tensor(np.array([frames[index] for index in picked])) / 127.5 - 1
    # pair, frame, (square, patch, pixel) down, (square, patch, pixel) across, channel
    patches = pixels.view(-1, 2, 2, 2, 16, 3, 2, 16, 3).permute(0, 2, 5, 3, 6, 8, 1, 4, 7)
    times = [
        (first / 10 + second / 10) / 2
        for first, second in zip(picked[::2], picked[1::2], strict=True)
    ]
    markup = "".join(
        f"<{t:.1f} seconds><|vision_start|>{'<|video_pad|>' * 6}<|vision_end|>" for t in times
    )
    given = oracle.inputs(qwen, [user(picture(64, 64), markup, "What happens?")])
    is_video = given["input_ids"] == hf.AutoConfig.from_pretrained(qwen).video_token_id
    given["mm_token_type_ids"] += 2 * is_video
    given |= {
        "pixel_values_videos": patches.reshape(-1, 1536),
        "video_grid_thw": torch.tensor([[len(times), 4, 6]]),
    }
    right = oracle.model(qwen)(**given).logits[0, -1].log_softmax(-1)
    assert max(abs(right[token_id] - value) for token_id, value in token.logprobs) < 2e-4


def test_smolvlm_gets_the_frames_as_images(smolvlm):
    frames = [picture(96, 64, seed) for seed in range(9)]
    prompts = Prompts(smolvlm)
    ours = prompts.build([user(video(video_file(frames, 3, "matroska", "ffv1")))])
    whole = ProcessorOptions(do_image_splitting=False)
    right = prompts.build([user(*frames[::4])], media_options=whole)
    assert (ours.token_ids.tolist(), ours.spans) == (right.token_ids.tolist(), right.spans)


def test_a_long_video_takes_about_half_of_the_context(model):
    data = video_file((numbered_frame(n, (320, 240)) for n in range(600)), 1, preset="ultrafast")
    assert 256 < Prompts(model).build([user(video(data))]).image_tokens <= 512


def test_a_request_chooses_its_frames(qwen):
    chat, prompts = [user(video(video_file(map(numbered_frame, range(40)))))], Prompts(qwen)
    for options, pairs in ({}, 4), ({"fps": 5}, 10), ({"num_frames": 2}, 1):
        assert len(prompts.build(chat, media_options=ProcessorOptions(**options)).spans) == pairs


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"nothing", "not a whole MP4"),
        (b"ffconcat version 1.0\nfile a.mp4\n", "not a whole MP4"),
        (SHORT[: SHORT.index(b"moov") - 4], "not a whole MP4"),
        (SHORT[: SHORT.index(b"moov") + 20], "cut short"),
    ],
    ids=["text", "a playlist", "no index", "part of an index"],
)
def test_what_is_no_video_is_refused(qwen, data, cause):
    with pytest.raises(RequestError, match=rf"content\[0\]: .*{cause}"):
        Prompts(qwen).tokenize([user(video(data))])


def test_a_missing_extra_is_named(qwen, monkeypatch):
    prompts = Prompts(qwen)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for part, extra in (video(b"any"), "video"), (b"%PDF-1.4", "pdf"):
        with pytest.raises(RequestError, match=f"needs vlm-server's '{extra}' extra"):
            prompts.tokenize([user(part)])
