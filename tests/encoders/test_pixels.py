"""Geometry and pixels against transformers' PIL processors."""

import random

import numpy as np
import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import oracle
from chats import picture, user
from rig import Prompts, views
from vlm_server.encoders import patches
from vlm_server.encoders.qwen3_vl_geometry import Qwen3VLGeometry

SIZES = [(1, 1), (64, 64), (65, 63), (48, 80), (720, 208), (130, 500), (997, 13), (9, 400)]


def pixels(model, chat, **options):
    prompts = Prompts(model, mm_processor_kwargs=options)
    prompt, vision = prompts.build(chat), prompts.deployment.architecture.vision
    rows = [np.empty((span.grid.patches, vision.values_per_patch), "f4") for span in prompt.spans]
    for view, own in zip(views(prompt), rows, strict=True):
        patches.normalize(view.patches, vision, own)
    return np.concatenate(rows), prompt.spans


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("options", [{}, {"min_pixels": 20_000, "max_pixels": 50_000}], ids=str)
def test_qwen(qwen, size, options):
    chat = [user(picture(*size))]
    ours, (span,) = pixels(qwen, chat, **options)
    size = dict(zip(("shortest_edge", "longest_edge"), options.values(), strict=False))
    right = oracle.inputs(qwen, chat, **({"size": size} if size else {}))
    assert [1, span.grid.rows, span.grid.columns] == right["image_grid_thw"][0].tolist()
    np.testing.assert_allclose(ours, right["pixel_values"], atol=1e-6)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("split", [True, False])
def test_smolvlm(smolvlm, size, split):
    chat = [user(picture(*size))]
    ours, _ = pixels(smolvlm, chat, do_image_splitting=split)
    tiles = oracle.inputs(smolvlm, chat, do_image_splitting=split)["pixel_values"][0]
    # tile, channel, (square, patch, pixel) down, (square, patch, pixel) across
    right = tiles.view(-1, 3, 4, 2, 8, 4, 2, 8).permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, 192)
    np.testing.assert_allclose(ours, right, atol=1e-6)


def random_sizes():
    rng = random.Random(0)
    sizes = ((round(2 ** rng.uniform(0, 13)), 8 * rng.randint(1, 600)) for _ in range(3000))
    return [size for size in sizes if max(size) <= 200 * min(size)]


def test_qwen_sizes_with_the_published_budget():
    geometry = Qwen3VLGeometry(16, 2, 65_536, 16_777_216)
    for width, height in random_sizes():
        right = smart_resize(height, width, 32, 65_536, 16_777_216)
        assert geometry.layout(width, height).size == right[::-1]


@pytest.mark.parametrize("max_patches", [4, 100, 1024])
def test_a_qwen_image_always_fits_the_largest_bucket(max_patches):
    geometry = Qwen3VLGeometry(16, 2, 65_536, 16_777_216).with_server_options({}, max_patches)
    for size in random_sizes():
        assert 0 < geometry.layout(*size).grids[0].patches <= max_patches
