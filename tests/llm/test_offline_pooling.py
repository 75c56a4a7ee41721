"""LLM.embed, LLM.score and LLM.classify, and how a model comes to be served for them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from chats import picture, video
from gemma4_models import write_gemma4
from pooling import PAIR_TEMPLATE, VERDICT, content, embedding, gap, instructed, pair, score
from qwen3_5_models import write_qwen3_5
from videos import encoded, numbered
from vlm_server import LLM, PoolingParams
from vlm_server.llm.tasks import refusal
from vlm_server.planning.deployment import Deployment
from vlm_server.planning.memory import rank_memory
from vlm_server.settings.settings import Settings
from vlm_server.types.errors import RequestError, StartError

CAT = picture(150, 100)
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
SMALL = {"max_model_len": 512, "runner": "pooling"}


def raw_prompt(messages):
    turns = (
        (m["role"], m["content"] if isinstance(m["content"], str) else _text(m)) for m in messages
    )
    text = "".join(f"<|im_start|>{role}\n{said}<|im_end|>\n" for role, said in turns)
    return {"prompt": f"{text}<|im_start|>assistant\n", "multi_modal_data": {"image": CAT}}


def _text(message):
    return "".join(part.get("text", MARKER) for part in message["content"])


def resolved(model, **settings):
    return Deployment.resolve(Settings.read({"model": model} | settings), weights=False)


def test_an_embedding_has_the_same_bits_alone_in_a_crowd_and_cached(qwen):
    inputs = [content(CAT, "A cat"), *(content("river " * n) for n in range(1, 90, 8))]
    messages = instructed(CAT, "A cat")
    with LLM(qwen, **SMALL, max_num_batched_tokens=64) as llm:
        alone = llm.embed(raw_prompt(messages) | {"cache_salt": "alone"})[0].outputs.embedding
        crowd, cached = llm.embed(inputs), llm.embed(inputs)
        (short,) = llm.embed(inputs[0], pooling_params=PoolingParams(dimensions=16))
        with pytest.raises(RequestError, match="does not chat"):
            llm.generate("Hi")
        with pytest.raises(RequestError, match="name does not say how it scores"):
            llm.score("a", "b")
    assert alone == crowd[0].outputs.embedding
    assert [each.outputs for each in crowd] == [each.outputs for each in cached]
    assert all(each.num_cached_tokens for each in cached)
    assert gap(alone, embedding(qwen, messages)) < 0.01
    assert gap(short.outputs.embedding, embedding(qwen, messages, 16)) < 0.02


def test_a_reranker_on_two_ranks(qwen):
    right = [score(qwen, pair(["A cat"], [each])) for each in (CAT, "A dog")]
    settings = {"tensor_parallel_size": 2, "dtype": "float32", "hf_overrides": VERDICT}
    with LLM(qwen, **SMALL, **settings) as llm:
        for template in None, PAIR_TEMPLATE:
            outputs = llm.score("A cat", [content(CAT), "A dog"], chat_template=template)
            assert [each.outputs.score for each in outputs] == pytest.approx(right, abs=1e-4)
        query = content(video(encoded(numbered(4))))
        built_in, given = (llm.score(query, "a", chat_template=x)[0] for x in (None, PAIR_TEMPLATE))
        assert built_in.prompt_token_ids == given.prompt_token_ids
        (output,) = llm.classify(raw_prompt(pair(["A cat"], [CAT])))
        assert output.outputs.probs == pytest.approx(right[:1], abs=1e-4)
        with pytest.raises(RequestError, match="would drop"):
            llm.score("a", "b", chat_template='{{ "query" }} {{ "document" }}')


@pytest.mark.slow
@pytest.mark.parametrize("head", ["tied", "score"])
def test_a_rerankers_head_may_be_tied_or_converted(qwen, qwen_thinking, tmp_path, head):
    base = qwen_thinking if head == "tied" else qwen
    folder, overrides = shutil.copytree(base, tmp_path / "model"), VERDICT
    if head == "score":
        tensors = load_file(folder / "model.safetensors")
        no, yes = resolved(qwen, hf_overrides=VERDICT).architecture.pooling.verdict_ids
        rows = tensors.pop("lm_head.weight").float()
        tensors["score.weight"] = (rows[yes] - rows[no])[None]
        save_file(tensors, folder / "model.safetensors")
        overrides = {"architectures": ["Qwen3VLForSequenceClassification"]}
    with LLM(folder, max_model_len=512, dtype="float32", hf_overrides=overrides) as llm:
        (output,) = llm.score("A cat", "A dog")
    assert output.outputs.score == pytest.approx(score(base, pair(["A cat"], ["A dog"])), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_qwen3_5, write_gemma4])
def test_models_with_recurrent_or_tail_layers_embed(write, tmp_path):
    model = write(tmp_path)
    prompts = [np.random.default_rng(n).integers(20, 200, n).tolist() for n in (1, 70, 200)]
    with LLM(model, **SMALL, dtype="float32", max_num_batched_tokens=512) as llm:
        outputs = llm.embed(prompts) + llm.embed(prompts)
    for ids, output in zip(prompts * 2, outputs, strict=True):
        right = embedding(model, {"input_ids": torch.tensor([ids])})
        assert gap(output.outputs.embedding, right) < 2e-5


@pytest.mark.parametrize(
    ("name", "settings", "task"),
    [
        ("Qwen3-VL-Embedding-2B", {}, "embed"),
        ("Qwen3-VL-Embedding/Qwen3-VL-Reranker-2B", {}, "classify"),
        ("models--Qwen--Qwen3-VL-Reranker-2B/snapshots/abc", {}, "classify"),
        ("reranking/model", {}, None),
        ("reranker", {"convert": "embed"}, "embed"),
        ("model", {"convert": "classify", "runner": "auto"}, "classify"),
        ("model", {"pooler_config": {"task": "embed", "pooling_type": "LAST"}}, "embed"),
    ],
)
def test_the_kind_of_model_is_told_by_flags_or_its_name(qwen, tmp_path, name, settings, task):
    folder = shutil.copytree(qwen, tmp_path / name)
    tokenizer = oracle.hf.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["no", "yes"])
    tokenizer.save_pretrained(folder)
    pooling = resolved(folder, **SMALL | settings).architecture.pooling
    assert pooling.task == task
    assert bool(refusal(pooling, "score")) == (task is None)
    verdict = tuple(tokenizer.convert_tokens_to_ids(["no", "yes"]))
    assert pooling.verdict_ids == (verdict if task == "classify" else None)


@pytest.mark.parametrize("device", ["cpu", "neuron"])
def test_a_pooling_model_has_no_lm_head_and_no_decode_graphs(qwen, device):
    chat, pooling = (resolved(qwen, device=device, runner=x) for x in ("auto", "pooling"))
    assert [kind.split()[0] for kind in pooling.graphs(True)] == ["Vision", "Prefill", "Pooling"]
    decoder = chat.architecture.decoder
    saved = rank_memory(chat, 0).weights - rank_memory(pooling, 0).weights
    assert saved == 2 * decoder.vocab_size * decoder.hidden_size


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pooler_config": {"pooling_type": "MEAN"}}, "must be LAST"),
        ({"pooler_config": {"dimensions": 97}}, "has only 96"),
        ({"runner": "generate", "convert": "embed"}, "are for --runner pooling"),
        ({"speculative_config": {"num_speculative_tokens": 2}}, "no tokens to draft"),
        ({"hf_overrides": {"classifier_from_token": ["n", "maybe"]}}, "no token 'maybe'"),
        ({"hf_overrides": {"classifier_from_token": "y"}}, "must be two tokens"),
    ],
)
def test_bad_settings_are_refused(qwen, settings, message):
    with pytest.raises(StartError, match=message):
        resolved(qwen, **SMALL | settings)


@pytest.mark.parametrize(
    ("module", "config", "message"),
    [
        ("1_Pooling", {"pooling_mode": "lasttoken", "include_prompt": True}, None),
        ("1_Pooling", {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False}, None),
        ("1_Pooling", {"pooling_mode": ["lasttoken", "mean"]}, "mode 'lasttoken and mean'"),
        ("1_Pooling", {"pooling_mode_mean_tokens": True}, "mode 'mean_tokens'"),
        ("2_Dense", {"in_features": 96, "out_features": 8}, "a dense layer"),
    ],
)
def test_a_model_that_was_saved_with_another_pooling_is_refused(
    qwen, tmp_path, module, config, message
):
    folder = shutil.copytree(qwen, tmp_path / "model")
    (folder / module).mkdir()
    (folder / module / "config.json").write_text(json.dumps(config))
    settings = {}
    if message:
        with pytest.raises(StartError, match=message):
            resolved(folder, **SMALL)
        settings = {"pooler_config": {"pooling_type": "LAST"}}
    assert resolved(folder, **SMALL | settings).architecture.pooling


def test_a_text_reranker_needs_its_template(qwen3):
    with pytest.raises(StartError, match='"query" and "document"'):
        LLM(qwen3, hf_overrides=VERDICT)
