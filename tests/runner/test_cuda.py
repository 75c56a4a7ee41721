"""The CUDA back end as a whole. Without a GPU, Triton interprets and a capture is run again."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import gemma4_models
import oracle
from chats import picture, user
from checkpoints import write_qwen, write_qwen3
from gpu import FakeGpu, open_gpu
from hybrids import SMALL_IMAGES
from quantized import write_quantized
from qwen3_5_models import FULL, LINEAR, write_qwen3_5
from rig import GREEDY, Rig
from vlm_server.kernels import cuda
from vlm_server.kernels.cuda.backend import CudaBackend
from vlm_server.types.request import DraftText

SHALLOW = {"depth": 2, "deepstack_visual_indexes": [0]}
SMALL = {"max_model_len": 128, "vision_buckets": [32], "prefill_buckets": [32], "max_num_seqs": 2}
TEXTS = [[user("This prompt takes two chunks, and is longer than a window.")], [user("Hi")]]

# Kernels leave padding rows unwritten, so the interpreter's numpy meets NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.12)])
def test_an_async_batch_agrees_with_transformers(tmp_path, monkeypatch, dtype, tolerance):
    model = write_qwen(tmp_path, text={"num_hidden_layers": 2}, vision=SHALLOW)
    ops = CudaBackend(getattr(torch, dtype), open_gpu(monkeypatch), list)
    rig = Rig(model, ops, async_scheduling=True, dtype=dtype, **SMALL)
    chats = [[user(picture(64, 64), picture(70, 60, 1), "And?")], [user("Hi")]]
    sampling = replace(GREEDY, max_tokens=4, logit_bias={40: -5})
    for chat, answer in zip(chats, rig.answers(*chats, sampling=sampling), strict=True):
        assert oracle.gap(model, chat, answer) < tolerance
    assert {chunk.source_chunk for chunk in rig.chunks} == {None, 0, 1}


@pytest.fixture
def gap(monkeypatch):
    """Gives a function that answers chats on the CUDA back end, and returns the worst error."""

    def measure(model, chats, reference=None, inputs=oracle.inputs, **settings):
        ops = CudaBackend(torch.float32, open_gpu(monkeypatch), list)
        rig = Rig(model, ops, dtype="float32", **SMALL | {"decode_buckets": [2]} | settings)
        answers = rig.answers(*chats, sampling=replace(GREEDY, max_tokens=3))
        pairs = zip(chats, answers, strict=True)
        reference = reference or model
        return max(oracle.gap_after(reference, inputs(reference, c), a) for c, a in pairs)

    return measure


@pytest.mark.slow
def test_qwen3_vl_moe_agrees_with_transformers(tmp_path, gap):
    text = {"num_hidden_layers": 2, "num_experts_per_tok": 2}
    model = write_qwen(tmp_path, moe=True, text=text, vision=SHALLOW)
    assert gap(model, TEXTS) < 2e-4


@pytest.mark.slow
def test_qwen3_5_agrees_with_transformers(tmp_path, gap):
    text = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    assert gap(write_qwen3_5(tmp_path, text=text, text_only=True), TEXTS) < 2e-4


@pytest.mark.slow
def test_verify_graphs_agree_with_the_reference_on_states_and_penalties(tmp_path, monkeypatch):
    text = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = write_qwen3_5(tmp_path, text=text, text_only=True)
    settings = SMALL | {"dtype": "float32", "max_num_seqs": 4, "decode_buckets": [4]}
    sampling = replace(GREEDY, max_tokens=12, frequency_penalty=1)
    right = Rig(model, **settings).answer(TEXTS[1], sampling=sampling)
    ops = CudaBackend(torch.float32, open_gpu(monkeypatch), list)
    rig = Rig(model, ops, async_scheduling=True, **settings)
    drafts = DraftText(np.array([token.token_id for token in right], np.int32))
    prompt = replace(rig.prompts.build(TEXTS[1]), draft_text=drafts)
    monkeypatch.setattr(rig.prompts, "build", lambda *_, **__: prompt)
    for got, expected in zip(rig.answer(TEXTS[1], sampling=sampling), right, strict=True):
        assert got.token_id == expected.token_id
        assert got.logprobs[0] == pytest.approx(expected.logprobs[0], abs=2e-4)
    assert rig.engine.scheduler.totals["accepted_tokens"] > 4


@pytest.mark.slow
def test_gemma4_with_shared_kv_agrees_with_transformers(tmp_path, gap):
    text = {"num_hidden_layers": 3, "num_kv_shared_layers": 1}
    text["layer_types"] = [gemma4_models.SLIDING, gemma4_models.GLOBAL, gemma4_models.GLOBAL]
    model = gemma4_models.write_gemma4(tmp_path, "e", text, text_only=True)
    assert gap(model, TEXTS, inputs=gemma4_models.inputs) < 2e-4


@pytest.mark.slow
def test_gemma4_with_experts_and_an_image_agrees_with_transformers(tmp_path, gap):
    text = {"num_hidden_layers": 2, "layer_types": [gemma4_models.SLIDING, gemma4_models.GLOBAL]}
    model = gemma4_models.write_gemma4(tmp_path, "moe", text | {"top_k_experts": 2})
    sizes = {"max_model_len": 256, "prefill_buckets": [96], "vision_buckets": [630]} | SMALL_IMAGES
    chats = [[user(picture(64, 48), "And?")]]
    assert gap(model, chats, inputs=gemma4_models.inputs, **sizes) < 2e-4


@pytest.mark.slow
def test_a_quantized_checkpoint_agrees_with_transformers(tmp_path, gap):
    (source := tmp_path / "floats").mkdir()
    write_qwen(source, text={"num_hidden_layers": 1}, vision=SHALLOW)
    given, dequantized = write_quantized(source, tmp_path, "gptq act-order")
    assert gap(given, TEXTS, dequantized) < 2e-4


@pytest.mark.slow
def test_int4_at_load_agrees_with_the_reference_ops(tmp_path, monkeypatch):
    model, sampling = write_qwen3(tmp_path), replace(GREEDY, max_tokens=2)
    settings = {"dtype": "float32", "quantization": "int4"}
    settings |= {"max_model_len": 64, "prefill_buckets": [24], "max_num_seqs": 1}
    ops = CudaBackend(torch.float32, open_gpu(monkeypatch), list)
    ours, right = (
        Rig(model, each, **settings).answer([user("Hi")], sampling=sampling) for each in (ops, None)
    )
    for got, expected in zip(ours, right, strict=True):
        assert dict(got.logprobs) == pytest.approx(dict(expected.logprobs), abs=2e-4)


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
@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 163), (89, 99), (90, 227)])
def test_every_kernel_compiles_within_shared_memory(tmp_path, capability, shared_kib):
    program = Path(__file__).parents[1] / "kernels/compile_for_gpu.py"
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    lines = subprocess.check_output([sys.executable, program, str(capability)], env=variables)
    kernels = [json.loads(line) for line in lines.splitlines()]
    launched = {
        f"{file.stem}.{name}"
        for file in Path(cuda.__file__).parent.glob("*.py")
        for name in re.findall(r"^ +(_\w+)\[\(", file.read_text(), re.MULTILINE)
    }
    assert {kernel["name"] for kernel in kernels} == launched
    assert [kernel for kernel in kernels if kernel["shared"] > shared_kib << 10] == []
