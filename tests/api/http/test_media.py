import json
import resource
import struct
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from PIL import Image

from chats import MANY_IMAGES, TEXT, picture, saved, user
from live import serving


def test_tokenize_counts_what_a_chat_would_use(server):
    reply = server.post("/tokenize", messages=MANY_IMAGES, return_token_strs=True)
    usage = server.chat(MANY_IMAGES).usage
    assert reply["count"] == len(reply["tokens"]) == usage.prompt_tokens
    assert reply["token_strs"].count("<|image_pad|>") == usage.prompt_tokens_details.image_tokens
    assert server.post("/tokenize", messages=[user(*[picture(384, 384)] * 8)])["count"] > 1024


def test_detokenize_undoes_tokenize(server):
    text = " The 橋<|im_end|>\n"
    assert server.post("/detokenize", tokens=server.post("/tokenize", prompt=text)["tokens"]) == {
        "prompt": text
    }
    assert server.raw("/detokenize", b'{"tokens": [-1]}')[0] == 400


def test_an_error_is_short_and_holds_no_payload(server):
    for bad in b"SECRET" * 999, {"type": "image_url", "image_url": "SECRET:" * 999}, {"type": 7}:
        body = json.dumps({"messages": [user("Hi"), user("Hi"), user(*[bad] * 90)]}).encode()
        status, reply = server.raw("/v1/chat/completions", body)
        assert (status, len(reply) < 400, b"SECRET" in reply) == (400, True, False)
        assert json.loads(reply)["error"]["param"].startswith("messages[2].content[0]")


def test_a_huge_picture_is_refused_without_a_warning_in_the_log(server):
    header = bytearray(saved(picture(8, 8), "BMP"))
    header[18:26] = struct.pack("<2i", 20_000, 20_000)
    with pytest.raises(openai.BadRequestError, match="more than 256,000,000 pixels"):
        server.chat([user(bytes(header))])
    assert "DecompressionBomb" not in server.log


def test_a_refused_request_leaves_nothing_cached(server):
    good = picture(200, 200, seed=41)
    with pytest.raises(openai.BadRequestError):
        server.chat([user(good, saved(good, "JPEG")[:900])])
    hits = server.metric("vllm:mm_cache_hits_total")
    assert server.chat([user(good)]).usage.prompt_tokens_details.cached_tokens == 0
    assert server.metric("vllm:mm_cache_hits_total") == hits


@pytest.mark.slow
def test_big_pictures_under_a_memory_cap_hold_nobody_up(qwen):
    photo = saved(picture(80, 60).resize((8000, 6000)), "JPEG")
    bomb = saved(Image.new("1", (20_000, 20_000)))
    with serving(qwen) as server, ThreadPoolExecutor(1) as pool:
        server.chat([user(picture(64, 64))])
        held = server.process.memory_info().data
        server.process.rlimit(psutil.RLIMIT_DATA, (held + (380 << 20), resource.RLIM_INFINITY))
        with pytest.raises(openai.BadRequestError, match="more than 256,000,000 pixels"):
            server.chat([user(bomb)])
        pending, beside = pool.submit(server.chat, [user(photo)]), 0
        while not pending.done():
            assert server.raw("/health")[0] == 200
            server.chat(TEXT, max_tokens=1)
            beside += 1
        assert pending.result().usage.prompt_tokens_details.image_tokens == 13 * 10
        assert beside > 5
