"""The CUDA back end as a whole. Without a GPU, Triton interprets and a capture is run again."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import oracle
from chats import picture, user
from checkpoints import write_qwen
from gpu import FakeGpu, open_gpu
from rig import GREEDY, Rig
from vlm_server.kernels import cuda
from vlm_server.kernels.cuda.backend import CudaBackend

SHALLOW = {"depth": 2, "deepstack_visual_indexes": [0]}
SMALL = {"max_model_len": 128, "vision_buckets": [32], "prefill_buckets": [32], "max_num_seqs": 2}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:All-NaN slice")  # attention leaves padding rows unwritten
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.12)])
def test_an_async_batch_agrees_with_transformers(tmp_path, monkeypatch, dtype, tolerance):
    model = write_qwen(tmp_path, text={"num_hidden_layers": 2}, vision=SHALLOW)
    ops = CudaBackend(getattr(torch, dtype), open_gpu(monkeypatch), list)
    rig = Rig(model, ops, ahead=True, dtype=dtype, **SMALL)
    chats = [[user(picture(64, 64), picture(70, 60, 1), "And?")], [user("Hi")]]
    sampling = replace(GREEDY, max_tokens=4, logit_bias={40: -5})
    for chat, answer in zip(chats, rig.answers(*chats, sampling=sampling), strict=True):
        assert oracle.gap(model, chat, answer) < tolerance
    assert {chunk.source_chunk for chunk in rig.chunks} == {None, 0, 1}


def test_each_set_of_weights_is_captured_once_and_results_are_the_callers():
    gpu = FakeGpu()
    twice, thrice = torch.tensor(2.0), torch.tensor(3.0)
    graph = CudaBackend(torch.float32, gpu, list).compile(
        torch.mul, twice, torch.ones(2, device="meta")
    )
    graph.prepare_for(thrice, torch.ones(2, device="meta"))
    results = [
        graph(weight, torch.tensor([1.0, n])) for n, weight in enumerate([twice, thrice] * 2)
    ]
    assert [result.tolist() for result in results] == [[2, 0], [3, 3], [2, 4], [3, 9]]
    assert gpu.captures == 2


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90(tmp_path):
    program = Path(__file__).parents[1] / "kernels/compile_for_sm90.py"
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    shared = json.loads(subprocess.check_output([sys.executable, program], env=variables))
    launched = {
        f"{file.stem}.{name}"
        for file in Path(cuda.__file__).parent.glob("*.py")
        for name in re.findall(r"^ +(_\w+)\[\(", file.read_text(), re.MULTILINE)
    }
    assert shared.keys() == launched
    assert max(shared.values()) <= 99 << 10  # what the smallest GPUs since Ampere have
