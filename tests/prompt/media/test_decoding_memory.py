"""Decoding stays within the memory that it declares, and strips change no pixel."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from chats import picture, saved, user
from rig import Prompts
from vlm_server.prompt.budget import RequestBudget, ServerBudget
from vlm_server.prompt.media.images import Picture
from vlm_server.types.errors import RequestError

MEASURE = """
import operator, re, sys
from pathlib import Path
from vlm_server.prompt.media.images import Picture

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

picture = Picture(sys.stdin.buffer.read(), operator.call)
before = peak()
picture.views(lambda image: [])
print(peak() - before, picture.peak_bytes())
"""
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6


@pytest.mark.parametrize(
    ("mode", "side", "kind", "options"),
    [
        ("P", 9000, "PNG", {"transparency": b"\x80", "compress_level": 1}),
        ("RGBA", 4000, "PNG", {"exif": SIDEWAYS, "compress_level": 1}),
        ("RGB", 3000, "JPEG", {"progressive": True, "subsampling": 0}),
        ("F", 4000, "TIFF", {"compression": "packbits", "strip_size": 1 << 30}),
        ("RGB", 3000, "WEBP", {"method": 0}),
    ],
)
def test_the_peak_is_declared(mode, side, kind, options):
    data = saved(Image.new(mode, (side, side)), kind, **options)
    printed = subprocess.check_output([sys.executable, "-c", MEASURE], input=data)
    measured, declared = map(int, printed.split())
    assert declared / 2 < measured < declared + (8 << 20)


def test_strips_give_the_pixels_of_the_whole():
    layers = picture(1500, 1500)
    layers.putalpha(picture(1500, 1500, 1).convert("L"))
    background = Image.new("RGB", layers.size, "white")
    background.paste(layers, mask=layers)
    assert Picture(layers).pixels().tobytes() == background.tobytes()


def test_a_huge_picture_is_reduced_but_not_below_what_the_model_takes():
    grey = picture(90, 80).convert("L").resize((9001, 7201), Image.NEAREST)
    huge = Picture(grey)
    np.testing.assert_array_equal(huge.pixels().getchannel(0), grey.reduce(2))
    assert huge.decoded_size(needed_pixels=20_000_000) == grey.size


def test_decoding_is_charged_to_the_budget(qwen):
    prompts, data = Prompts(qwen), saved(Image.new("1", (7000, 7000)))
    with pytest.raises(RequestError, match=r"content\[0\] needs .* --max-queued-bytes"):
        prompts.build([user(data)], budget=RequestBudget(ServerBudget(max_bytes=100 << 20)))
    assert prompts.build(
        [user(data)], budget=RequestBudget(server_budget := ServerBudget(max_bytes=512 << 20))
    ).spans
    assert server_budget.working_bytes == 0


def test_a_small_budget_still_takes_a_photo(qwen):
    photo = saved(Image.new("RGB", (4032, 3024)), "JPEG")
    assert (
        Prompts(qwen)
        .build([user(photo)], budget=RequestBudget(ServerBudget(max_bytes=16 << 20)))
        .spans
    )
