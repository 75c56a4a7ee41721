"""Measures how well granite-docling-258M reads pages in each weight format. `-s` shows it."""

import random
import re
import textwrap

import pytest
from PIL import Image, ImageDraw

from chats import user
from vlm_server import LLM, SamplingParams
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.types.errors import StartError

pytestmark = pytest.mark.slow
MODEL = "ibm-granite/granite-docling-258M"
PLACES = ["Lisbon", "Tromso", "Nagoya", "Valparaiso", "Mombasa", "Halifax", "Gdansk", "Hobart"]
GOODS = ["copper wire", "dried figs", "roof tiles", "printer ink", "oak planks", "wool blankets"]
SENTENCES = [
    "On day {n} the ship left {place} with {m} crates of {goods}.",
    "Invoice {m} lists {n} orders of {goods}, payable in {place}.",
    "The agent in {place} reported that {n} of {m} parcels were late.",
    "Prices for {goods} rose by {n} percent, to {m} a tonne.",
]


def page(seed):
    """Returns a page and its text, whose numbers and names cannot be guessed."""
    rng = random.Random(seed)
    text = " ".join(
        sentence.format(
            n=rng.randrange(2, 99),
            m=rng.randrange(100, 9999),
            place=rng.choice(PLACES),
            goods=rng.choice(GOODS),
        )
        for sentence in rng.choices(SENTENCES, k=7)
    )
    image = Image.new("RGB", (1024, 512), "white")
    lines = textwrap.fill(text, 80)
    ImageDraw.Draw(image).text((70, 70), lines, "black", font_size=15 + seed % 6, spacing=8)
    return image, text


def edit_distance(ours, right):
    row = list(range(len(right) + 1))
    for i, character in enumerate(ours, 1):
        above, row = row, [i]
        for j, wanted in enumerate(right, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (character != wanted)))
    return row[-1]


LOOPS = pytest.mark.xfail(
    reason="at four bits this small model repeats itself", raises=AssertionError
)


@pytest.mark.parametrize("quantization", [None, "int8", pytest.param("int4", marks=LOOPS)])
def test_character_error_rate(quantization):
    try:
        Checkpoint.find(MODEL)
    except StartError as error:
        pytest.skip(str(error))
    images, texts = zip(*map(page, range(10)), strict=True)
    chats = [[user(image, "Convert this page to docling.")] for image in images]
    sizes = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}, "max_model_len": 1024}
    with LLM(MODEL, quantization=quantization, **sizes) as llm:
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=250), use_tqdm=False)
    read = (" ".join(re.sub("<[^>]*>", " ", each.outputs[0].text).split()) for each in outputs)
    errors, total = sum(map(edit_distance, read, texts)), sum(map(len, texts))
    print(f"\n{quantization or 'bfloat16'}: {errors} errors in {total} characters")
    assert errors < 0.02 * total
