"""Measures the accuracy cost of int8, int4 and an fp8 cache on SmolVLM-256M. `-s` shows it."""

import io
import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from chats import picture, user
from checkpoints import SMOLVLM
from rig import Rig
from vlm_server.text_decoder.positions import text_positions
from vlm_server.types.request import Request
from vlm_server.types.sampling import SamplingParams

pytestmark = pytest.mark.slow
ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}
COLOURS = ["red", "navy", "gold", "green", "black", "orange", "purple"]
QUESTIONS = ["Describe this image in detail.", "What do you see? Explain at length."]


def shapes(seed):
    rng, image = random.Random(seed), Image.new("RGB", (512, 384), "white")
    pen = ImageDraw.Draw(image)
    for draw in rng.choices([pen.ellipse, pen.rectangle], k=3):
        left, top = rng.randrange(350), rng.randrange(220)
        draw((left, top, left + rng.randint(60, 160), top + 140), rng.choice(COLOURS))
    pen.text((20, 330), rng.choice(["Harbour 12", "EXIT", "Open daily"]), "black", font_size=40)
    return image


def chart(seed):
    from matplotlib.figure import Figure

    figure, file = Figure(), io.BytesIO()
    axes = figure.subplots()
    draw = axes.bar if seed % 2 else axes.plot
    draw(["Spring", "Summer", "Autumn", "Winter"], np.random.default_rng(seed).integers(5, 90, 4))
    axes.set_title("Visitors by season")
    figure.savefig(file, format="png")
    return file.getvalue()


def pictures():
    fractal = Image.effect_mandelbrot((500, 400), (-2, -1, 1, 1), 60)
    return [*map(shapes, range(8)), *map(chart, range(6)), picture(500, 400), fractal]


def answered(images):
    rig, long = Rig(SMOLVLM, **ONE_TILE), SamplingParams(temperature=0, max_tokens=40, logprobs=0)
    chats = [[user(image, QUESTIONS[n % 2])] for n, image in enumerate(images)]
    return list(zip(chats, rig.answers(*chats, sampling=long), strict=True))


def compare(answers, **settings):
    """Returns the teacher-forced fraction of equal top tokens, and their mean logprob change."""
    rig, scoring = Rig(SMOLVLM, **ONE_TILE, **settings), SamplingParams(prompt_logprobs=1)
    same, changes = [], []
    for chat, answer in answers:
        prompt = rig.prompts.build(chat)
        ids = np.array([*prompt.token_ids, *(each.token_id for each in answer)], np.int32)
        prompt = replace(prompt, token_ids=ids, positions=text_positions(0, len(ids)))
        rig.engine.scheduler.add(Request(0, prompt, scoring, 1, frozenset()))
        while not (outputs := rig.engine.step()):
            pass
        for right, ours in zip(answer, outputs[0].prompt_logprobs[-len(answer) :], strict=True):
            same.append(ours.logprobs[1][0] == right.token_id)
            changes.append(abs(ours.logprobs[0][1] - right.logprobs[0][1]))
    print(f"\n{settings}: {np.mean(same):.1%} of {len(same)}, logprobs by {np.mean(changes):.3f}")
    return np.mean(same), np.mean(changes)


@pytest.fixture(scope="module")
def answers():
    return answered(pictures())


def test_the_comparison_itself_loses_nothing(answers):
    assert compare(answers) == (1, 0)


@pytest.mark.parametrize(
    ("settings", "least"),
    [
        ({"quantization": "int8"}, 0.95),
        ({"quantization": "int4"}, 0.8),
        ({"kv_cache_dtype": "fp8_e4m3"}, 0.9),
    ],
)
def test_the_top_token_mostly_stays(answers, settings, least):
    same, change = compare(answers, **settings)
    assert same >= least
    assert change > 0
