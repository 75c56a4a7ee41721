"""LoRA adapters on the CUDA back end, against PEFT. Without a GPU, Triton interprets."""

from dataclasses import replace

import pytest
import torch

import oracle
from adapters import gap, write_adapter
from chats import picture, user
from checkpoints import write_qwen
from gpu import open_gpu
from rig import GREEDY, Rig
from vlm_server.kernels.cuda.backend import CudaBackend

FLOAT32 = 2e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter meets padding's NaN
def test_adapters_share_an_async_batch_on_the_cuda_back_end(tmp_path, monkeypatch):
    (base := tmp_path / "base").mkdir()
    write_qwen(
        base, text={"num_hidden_layers": 2}, vision={"depth": 1, "deepstack_visual_indexes": [0]}
    )
    folders = [tmp_path / "one", tmp_path / "two"]
    networks = [write_adapter(base, each, seed, r=2 + seed) for seed, each in enumerate(folders)]
    sizes = {
        "max_model_len": 64,
        "vision_buckets": [16],
        "prefill_buckets": [48],
        "max_num_seqs": 3,
    }
    ops = CudaBackend(torch.float32, open_gpu(monkeypatch), list)
    rig = Rig(
        base,
        ops,
        async_scheduling=True,
        lora_modules=[f"{each.name}={each}" for each in folders],
        dtype="float32",
        **sizes,
    )
    chats = [[user("Hi")], [user("Hi")], [user(picture(64, 64), "And?")]]
    answers = rig.answers(*chats, sampling=replace(GREEDY, max_tokens=3), adapters=[0, 1, 2])
    answers.append(rig.answer(chats[0], sampling=replace(GREEDY, max_tokens=2), adapters=[2]))
    rights = oracle.model(base), *networks, networks[1]  # a single row has a kernel of its own
    for network, chat, answer in zip(rights, [*chats, chats[0]], answers, strict=True):
        assert gap(network, oracle.inputs(base, chat), answer) < FLOAT32
    assert gap(rights[0], oracle.inputs(base, chats[0]), answers[1]) > 100 * FLOAT32
