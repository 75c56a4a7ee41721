"""Gemma 4's vision tower against transformers'."""

import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from chats import picture
from gemma4_models import write_gemma4
from rig import finished
from towers import assert_matches_spec
from vlm_server.encoders import patches
from vlm_server.encoders.encoder import Pack
from vlm_server.encoders.gemma4 import Gemma4Encoder
from vlm_server.families import registry
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.kernels.cpu.backend import CpuBackend
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.weights import WeightReader
from vlm_server.types.errors import StartError

# Multiples of 48, so that they need no resizing and stay small: 15, 7 and 6 tokens.
IMAGES = [picture(240, 144), picture(48, 336), picture(96, 144)]
BUCKET = 315
# The published head sizes, and MLPs that two ranks cannot split evenly.
TOWERS = {
    "dense": {"intermediate_size": 171},
    "e": {"hidden_size": 128, "head_dim": 64, "intermediate_size": 171},
}


@pytest.fixture(scope="module", params=TOWERS)
def folder(request, tmp_path_factory):
    shape = request.param
    return write_gemma4(tmp_path_factory.mktemp(shape), shape, vision=TOWERS[shape])


@cache
@torch.no_grad()
def expected(folder):
    """Returns transformers' features of IMAGES, one after another."""
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).model
    processor = hf.Gemma4ImageProcessorPil(max_soft_tokens=70, do_resize=False)
    given = processor(IMAGES, return_tensors="pt")
    features = model.get_image_features(given["pixel_values"], given["image_position_ids"])
    return torch.cat(features.pooler_output)


def encoding(folder, ops, images=IMAGES, shard=Shard(), weight_format="w16a16"):  # noqa: B008
    """Returns the resumable encoding of these images as one pack, and their number of tokens."""
    checkpoint = Checkpoint(folder)
    model = registry.describe(checkpoint)
    config, geometry = model.vision, model.geometry.with_request_options({"do_resize": False})
    encoder = Gemma4Encoder(
        config, WeightReader(checkpoint.weight_files(), ops, shard, weight_format)
    )
    grids = [geometry.layout(*image.size).grids[0] for image in images]
    views = zip(images, grids, strict=True)
    cut = np.concatenate([patches.cut([image], grid, config.patch_size) for image, grid in views])
    pixels = torch.zeros(BUCKET, config.values_per_patch)
    patches.normalize(cut, config, pixels.numpy()[: len(cut)])
    pack = Pack(grids, pixels.to(ops.activation_dtype))
    return encoder.forward(encoder.compile(BUCKET), pack), sum(grid.tokens for grid in grids)


def features(*arguments, **keywords):
    work, tokens = encoding(*arguments, **keywords)
    return finished(work)[0][:tokens].float().clone()


def error(folder, ours):
    """Returns the worst token's relative error."""
    right = expected(folder)
    return float(((ours - right).norm(dim=1) / right.norm(dim=1)).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_packed_oblong_views(folder, dtype, tolerance):
    assert error(folder, features(folder, ReferenceBackend(dtype))) < tolerance


def test_two_ranks(folder):
    parts, barrier = {}, threading.Barrier(2, timeout=30)

    class Threaded(ReferenceBackend):
        def all_reduce(self, x, shard):
            parts[shard.tp_rank] = x
            barrier.wait()
            total = parts[0] + parts[1]
            barrier.wait()
            return total

    def on_rank(rank):
        return features(folder, Threaded(torch.float32), shard=Shard(rank, 2))

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(on_rank, range(2)))
    assert all(error(folder, result) < 1e-5 for result in results)


@pytest.mark.slow
def test_every_stage_traces_whole(folder):
    class Traced(ReferenceBackend):
        def compile(self, function, *examples):
            traced = torch.compile(function, fullgraph=True, dynamic=False, backend="eager")
            return super().compile(traced, *examples)

    assert error(folder, features(folder, Traced(torch.float32))) < 1e-5


@pytest.mark.parametrize(("weight_format", "tolerance"), [("w16a16", 0.015), ("w8a8", 0.06)])
def test_cpu_kernels(folder, variant, weight_format, tolerance):
    ops = CpuBackend(variant, 2)
    packed = features(folder, ops, weight_format=weight_format)
    assert error(folder, packed) < tolerance
    alone = features(folder, ops, IMAGES[-1:], weight_format=weight_format)
    assert torch.equal(alone, packed[-len(alone) :])


def test_encoding_pauses_inside_each_block(folder, variant):
    progress = list(encoding(folder, CpuBackend(variant, 1))[0])
    assert progress == sorted(progress)
    assert progress[-1] == pytest.approx(1)
    pauses = Counter(int(fraction * 2 - 1e-9) for fraction in progress)
    assert min(pauses[0], pauses[1]) > 1


@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_spec_lists_what_the_encoder_reads_and_compiles(folder, tp_size):
    assert_matches_spec(folder, tp_size)


def test_a_position_table_that_is_shorter_than_the_config_says_is_refused(folder, tmp_path):
    name = "model.vision_tower.patch_embedder.position_embedding_table"
    tensors, copy = load_file(folder / "model.safetensors"), shutil.copytree(folder, tmp_path / "m")
    save_file(tensors | {name: tensors[name][:, :9].contiguous()}, copy / "model.safetensors")
    with pytest.raises(ValueError, match=rf"{name} is \[2, 9, "):
        encoding(copy, ReferenceBackend(torch.float32))


@pytest.mark.parametrize(
    ("file", "section", "key", "value"),
    [
        ("config", "vision_config", "num_key_value_heads", 1),
        ("config", "vision_config", "head_dim", 16),
        ("config", "vision_config", "hidden_activation", "silu"),
        ("processor_config", "image_processor", "pooling_kernel_size", 2),
        ("processor_config", "image_processor", "max_soft_tokens", 100),
        ("processor_config", "video_processor", "resample", 2),
        ("processor_config", "video_processor", "image_mean", [0.5] * 3),
    ],
)
def test_a_config_that_would_not_be_followed_is_refused(
    folder, tmp_path, file, section, key, value
):
    for config in folder.glob("*config.json"):
        saved = json.loads(config.read_text())
        if config.stem == file:
            saved[section][key] = value
        (tmp_path / config.name).write_text(json.dumps(saved))
    with pytest.raises(StartError, match=key):
        registry.describe(Checkpoint(tmp_path))
