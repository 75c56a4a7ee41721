"""An image that was seen before is decoded again only if the engine needs its pixels."""

import asyncio

import numpy as np
import pytest

from chats import picture, saved, user
from live import serving
from rig import Prompts, kv_bytes
from vlm_server.prompt.budget import RequestBudget
from vlm_server.settings.limits import Limits
from vlm_server.types.errors import RequestError

FILE = saved(picture(200, 120))


def finished(prompts, chat, *arguments, **options):
    tokenized = prompts.tokenize(chat, *arguments, **options)
    return asyncio.run(prompts.builder.finish(tokenized, "messages", RequestBudget.unlimited()))


def test_it_is_decoded_again_only_on_demand(model):
    prompts = Prompts(model)
    first, second = (finished(prompts, [user(FILE, text)]) for text in ("One", "Two"))
    assert second.spans == first.spans
    assert not second.patches
    np.testing.assert_equal(second.other_patches(), first.patches)
    assert finished(prompts, [user(FILE)], "another salt").patches


def test_a_refused_request_is_not_remembered(qwen):
    prompts = Prompts(qwen)
    with pytest.raises(RequestError):
        finished(prompts, [user(FILE, saved(picture(90, 90))[:-3000])])
    assert finished(prompts, [user(FILE)]).patches


def test_an_engine_that_has_lost_its_features_gets_the_pixels(qwen):
    flags = "--max-model-len", 1024, "--kv-cache-memory-bytes", kv_bytes(qwen, 1024)
    with serving(qwen, *flags) as server:
        first = server.chat([user(FILE)], logprobs=True).choices
        tokens = 0
        while tokens < Limits.encoder_cache_tokens:
            usage = server.chat([user(picture(512, 512, tokens))], max_tokens=1).usage
            tokens += usage.prompt_tokens_details.image_tokens
        hits = server.metric("vllm:mm_cache_hits_total")
        assert server.chat([user(FILE)], logprobs=True).choices == first
        assert server.metric("vllm:mm_cache_hits_total") == hits
