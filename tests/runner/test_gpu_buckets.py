"""How a step's prompts and pictures reach a GPU's graphs."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpu import FakeGpu
from rig import deploy
from vlm_server.encoders.geometry import Grid
from vlm_server.kernels.cuda.backend import CudaBackend
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.planning.memory import rank_memory
from vlm_server.runner import loading
from vlm_server.runner.pixels import DevicePixels, HostPixels
from vlm_server.runner.prefill_packing import PrefillPacker
from vlm_server.settings import hardware
from vlm_server.settings.buckets import fine_buckets
from vlm_server.types.errors import StartError
from vlm_server.types.step import Chunk, View


@pytest.fixture
def on_gpu(qwen, monkeypatch):
    monkeypatch.setattr(hardware, "require", lambda *_: None)
    return deploy(qwen, device="cuda", max_model_len=4096)


@pytest.mark.parametrize(("first", "last"), [(32, 2048), (32, 1100), (630, 10_080), (256, 100)])
def test_padding_is_at_most_an_eighth_or_the_first_bucket(first, last):
    sizes = fine_buckets(first, last, 8)
    assert sizes[-1] == last
    assert all(size % first == 0 for size in sizes[:-1])
    assert all(0 < b - a <= max(first, a / 8) for a, b in pairwise(sizes))


@pytest.mark.parametrize("prompts", [[1024], [128] * 15, [1100, 33, 600]])
def test_a_steps_prompts_and_decodes_share_one_graph(on_gpu, prompts):
    def chunk(length, is_decode=False):
        return Chunk(0, 0, np.zeros(length), np.zeros((length, 3)), (), [], [], is_decode)

    traits = {"pads_context": False, "skips_padding_rows": False, "max_prefill_seqs": None}
    packer = PrefillPacker(SimpleNamespace(is_gpu=True, **traits), on_gpu.buckets, on_gpu.limits)
    chunks = [chunk(1, is_decode=True)] * 17 + list(map(chunk, prompts))
    assert list(map(len, packer.pack(chunks))) == [len(chunks)]


def test_a_stages_buckets_share_static_buffers_and_no_results():
    ops = CudaBackend(torch.float32, gpu := FakeGpu(), list)
    large, small = (ops.compile(torch.neg, torch.ones(n, device="meta")) for n in (3, 2))
    results = large(torch.tensor([1.0, 2, 3])), small(torch.tensor([4.0, 5]))
    assert [result.tolist() for result in results] == [[-1, -2, -3], [-4, -5]]
    assert [buffer.tolist() for buffer in gpu.static_buffers.values()] == [[4, 5, 3], [-4, -5, -3]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_pixels_get_the_same_bits_on_the_device(on_gpu, dtype):
    config, rng = on_gpu.architecture.vision, np.random.default_rng(0)
    encoder = SimpleNamespace(config=config, ops=ReferenceBackend(dtype))
    encoder.reorder_patches = lambda grid, patches: patches[::-1].copy()
    still_and_video = (rng.integers(0, 256, (8, 3, n * 256), np.uint8) for n in (1, 2))
    views = [View(b"", Grid(2, 4, 2), patches) for patches in still_and_video]
    assert torch.equal(DevicePixels(encoder)(views, 20), HostPixels(encoder, 32)(views, 20))


@pytest.mark.parametrize(("dtype", "itemsize"), [("bfloat16", 2), ("float32", 4)])
def test_the_plan_counts_each_prefill_graphs_result_in_its_type(qwen, on_gpu, dtype, itemsize):
    one, two = (
        rank_memory(deploy(qwen, device="cuda", dtype=dtype, prefill_buckets=sizes), 0).activations
        for sizes in ([64], [32, 64])
    )
    assert two - one == 32 * on_gpu.architecture.decoder.hidden_size * itemsize


def test_a_gpu_that_others_have_filled_is_refused_before_the_weights_load(on_gpu, monkeypatch):
    needed = sum(rank_memory(on_gpu, 0))

    def load(free):
        gpu = SimpleNamespace(device=torch.device("cpu"), free_bytes=lambda: free)
        monkeypatch.setattr("vlm_server.kernels.cuda.gpu.Gpu", lambda *_: gpu)
        return loading._on_cuda(on_gpu, 0, "", lambda *_: "loaded")

    assert load(needed) == "loaded"
    with pytest.raises(StartError, match=r"GPU 0 has .* GiB free.*gpu_memory_utilization"):
        load(needed - 1)
