import asyncio
import math

import pytest
from PIL import Image, ImageDraw
from transformers import PreTrainedTokenizerFast

import oracle
from chats import picture, user
from checkpoints import SMOLVLM
from live import serving
from vlm_server import AsyncClient, Client

COLOUR = "What colour is the picture? Answer with one word."
RED = Image.new("RGB", (64, 64), "red")


@pytest.fixture(scope="module")
def real():
    flags = "--mm-processor-kwargs", '{"do_image_splitting": false}', "--max-model-len", 512
    with serving(*flags) as server, Client(server.url) as client:
        yield client


def test_both_clients_agree_and_encode_the_picture_once(server):
    labels, photo = ["left", "right", "Left", "left side", "橋"], picture(96, 64, seed=27)

    def encoded():
        queries, hits = (server.total(f"vllm:mm_cache_{n}_total") for n in ("queries", "hits"))
        return queries - hits

    async def classified():
        async with AsyncClient(server.url) as client:
            return await client.classify(reversed(labels), "Which?", photo)

    before = encoded()
    with Client(server.url) as client:
        found = client.classify(labels, "Which?", photo, max_tokens=1, stop="e", temperature=2)
    assert encoded() == before + 1
    assert list(found) == labels
    assert sum(found.values()) == pytest.approx(1)
    assert all(found.values())
    assert asyncio.run(classified()) == pytest.approx(found, rel=1e-9, abs=0)


def test_a_reasoning_model_is_asked_without_reasoning(thinker):
    with Client(thinker.url) as client:
        found = client.classify(["a", "b"], "Which?")
    assert all(0 < probability < 1 for probability in found.values())


@pytest.mark.parametrize(
    ("labels", "error"),
    [("ab", TypeError), ([1], TypeError), *((x, ValueError) for x in ([], [" "], ["a", "a"]))],
)
def test_bad_labels_are_refused(server, labels, error):
    with Client(server.url) as client, pytest.raises(error, match="label"):
        client.classify(labels, "Which?")


@pytest.mark.slow
def test_real_weights_give_the_right_label_however_it_is_typed(real):
    found = real.classify(["blue", "red", "green"], COLOUR, RED)
    assert found["red"] > 0.9
    retyped = real.classify([" Blue", "RED", "Green "], COLOUR, RED)
    assert list(retyped.values()) == pytest.approx(list(found.values()), abs=0.01)
    # The model writes " Red", which counts for the label that is nearest to it.
    assert real.classify(["red", "Red"], COLOUR, RED)["Red"] > 0.9
    assert real.classify(["Red", " Red"], COLOUR, RED)[" Red"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("shown", ["New York", "New Delhi", "Sunflower", "Sun"])
def test_real_weights_tell_labels_apart_that_share_tokens(real, shown):
    sign = Image.new("RGB", (400, 300), "navy")
    ImageDraw.Draw(sign).text((200, 150), shown, "white", anchor="mm", font_size=70)
    labels = ["New", "New York", "New Delhi", "Sun", "Sunflower"]
    found = real.classify(labels, "What does the sign say? Answer briefly.", sign)
    assert found[shown] > 0.8


@pytest.mark.slow
def test_real_weights_agree_with_transformers(real):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOLVLM)
    teal, labels = Image.new("RGB", (64, 64), "teal"), ["blue", "green", "teal"]

    def probability(text):
        ids = tokenizer.encode(f"{text}.", add_special_tokens=False)[:-1]
        rows = oracle.logprobs(SMOLVLM, [user(teal, COLOUR)], ids, do_image_splitting=False)
        return math.exp(sum(rows[n, token] for n, token in enumerate(ids)))

    # The other spellings are too unlikely to matter.
    weights = [probability(f" {label.title()}") for label in labels]
    expected = [weight / sum(weights) for weight in weights]
    assert sorted(expected)[-2] > 0.05
    assert list(real.classify(labels, COLOUR, teal).values()) == pytest.approx(expected, abs=0.04)
