"""Compares tensor-parallel runs on real rank processes with transformers."""

import json
import os
import shutil
import subprocess

import psutil
import pytest

import oracle
from chats import CHATS, picture, user
from checkpoints import write_qwen
from live import COMMAND, ranks_of, running, serving, wait_for
from neuron_configs import nxdi
from rig import GREEDY
from vlm_server import LLM

TOLERANCES = {"float32": 2e-4, "bfloat16": 0.12}
BATCH = [*CHATS.values(), [user(*(picture(40 + 9 * n, 70, n) for n in range(20)), "Compare.")]]


def gap_of_llm(model, chats, **settings):
    with LLM(model, max_model_len=1024, max_num_batched_tokens=100, **settings) as llm:
        outputs = llm.chat(chats, GREEDY, use_tqdm=False)
    return oracle.largest_gap(model, chats, map(oracle.tokens_of, outputs))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("text", "vision"), [(2, 1), (1, 2), (2, 2), (4, 2)])
def test_qwen(qwen, text, vision, dtype):
    tp_sizes = {"tensor_parallel_size": text, "vision_tensor_parallel_size": vision}
    assert gap_of_llm(qwen, BATCH, dtype=dtype, **tp_sizes) < TOLERANCES[dtype]


def test_smolvlm_in_a_larger_world_with_a_type_for_each_tower(smolvlm):
    tp_sizes = {"tensor_parallel_size": 2, "vision_tensor_parallel_size": 2, "world_size": 4}
    assert (
        gap_of_llm(smolvlm, BATCH[:3], vision_dtype="float32", **tp_sizes) < TOLERANCES["bfloat16"]
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_widths_that_the_tp_sizes_do_not_divide(tmp_path, dtype):
    text = {"num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 401}
    model = write_qwen(tmp_path, tied=True, text=text, vision={"intermediate_size": 171})
    tp_sizes = {"tensor_parallel_size": 3, "vision_tensor_parallel_size": 2}
    assert gap_of_llm(model, BATCH[:3], dtype=dtype, **tp_sizes) < TOLERANCES[dtype]


def test_quantization_and_speculation_on_two_ranks_give_what_they_do_on_one(tmp_path):
    model = write_qwen(tmp_path, vision={"intermediate_size": 127})
    options = {"quantization": "int8", "speculative_config": {"num_speculative_tokens": 3}}
    chosen = []
    for tp_size in 1, 2:
        tp_sizes = {"tensor_parallel_size": tp_size, "vision_tensor_parallel_size": tp_size}
        with LLM(model, max_model_len=1024, kv_cache_dtype="fp8", **options, **tp_sizes) as llm:
            (output,) = llm.chat(CHATS["one image"], GREEDY, use_tqdm=False)
        chosen.append(oracle.tokens_of(output)[0].logprobs[0][1])
    assert chosen[1] == pytest.approx(chosen[0], abs=TOLERANCES["bfloat16"])


def test_the_tutorials_launch_line_with_its_big_buckets(tmp_path):
    model = write_qwen(tmp_path / "model", thinking=True, text={"max_position_embeddings": 32768})
    config = nxdi(2, 32768, 16384, text={"batch_size": 2, "tkg_batch_size": 2})
    flags = [
        *("--model=~/model/", "--tokenizer=~/model/", "--trust-remote-code", "--dtype=bfloat16"),
        *("--tensor-parallel-size=2", "--max-num-seqs=2", "--max-model-len=32768"),
        *(f"--additional-config={json.dumps(config)}", '--limit_mm_per_prompt={"image": 20}'),
        *("--no-enable-chunked-prefill", "--no-enable-prefix-caching"),
    ]
    with serving(*flags, env=os.environ | {"HOME": str(tmp_path)}) as server:
        assert server.client.models.list().data[0].id == "~/model/"
        options = {"temperature": 1, "logprobs": True, "max_tokens": 1, "extra_body": {"top_k": 1}}
        (row,) = server.chat(BATCH[-1], **options).choices[0].logprobs.content
        right = oracle.logprobs(model, BATCH[-1], [0]).max().item()
        assert row.logprob == pytest.approx(right, abs=0.12)
        assert "32768x32768" in server.log


def test_a_rank_that_cannot_load_ends_them_all(qwen, tmp_path):
    # Rank 1 holds only the vision tower here, and loads it well.
    model = shutil.copytree(qwen, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["intermediate_size"] += 1
    (model / "config.json").write_text(json.dumps(config))
    cause = failed_start(model, lambda ranks: None)
    assert "rank 0 did not load: model.language_model.layers.0.mlp.gate_proj.weight is" in cause


def test_a_rank_that_is_killed_while_starting_ends_them_all(qwen):
    assert "rank 1 was killed by signal 9" in failed_start(qwen, lambda ranks: ranks[1].kill())


def test_sigterm_ends_the_ranks_before_the_server(qwen):
    with serving(qwen, "--world-size", 2) as server:
        assert server.text(BATCH[0]) is not None
        ranks = server.process.children()
        for rank in ranks:
            rank.suspend()  # so that none can leave by itself
        server.process.terminate()
        server.process.wait(60)
    left = [rank for rank in ranks if rank.is_running()]
    for rank in left:
        rank.kill()
    assert (left, server.process.returncode) == ([], 0)


def failed_start(model, meddle):
    words = [COMMAND, "serve", model, "--port", "0", "--world-size", "2"]
    process = psutil.Popen(words, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: len(ranks_of(process)) == 2)
    meddle(ranks := ranks_of(process))
    (line,) = process.communicate(timeout=120)[1].splitlines()
    assert process.returncode == 1
    assert not any(map(running, ranks))
    return line
