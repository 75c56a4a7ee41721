"""Gemma 4's three shapes against transformers. Prompts and images are longer than the window."""

import asyncio
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import agreement
import oracle
from chats import ONE_IMAGE, TEXT, picture, user
from checkpoints import edited
from gemma4_models import GLOBAL, SHAPES, SLIDING, WINDOW, inputs, video_case, write_gemma4
from rig import GREEDY, Prompts, Rig, deploy
from vlm_server import LLM
from vlm_server.kernels.reference.backend import ReferenceBackend
from vlm_server.kernels.shard import Shard
from vlm_server.kernels.weights import WeightReader
from vlm_server.prompt.budget import RequestBudget
from vlm_server.text_decoder.gemma4 import Gemma4Decoder
from vlm_server.types.request import Request
from vlm_server.types.sampling import SamplingParams

FLOAT32, BFLOAT16 = 2e-4, 0.12
TWO_IMAGES = [user("Compare", picture(47, 333), "with", picture(260, 90), "please.")]
CHATS = TEXT, ONE_IMAGE, TWO_IMAGES
slow = pytest.mark.slow
worst_gap = partial(agreement.worst_gap, inputs=inputs)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {shape: write_gemma4(tmp_path_factory.mktemp(shape), shape) for shape in SHAPES}


@pytest.fixture(params=SHAPES)
def folder(request, models):
    return models[request.param]


def gap(folder, chat, answer):
    return oracle.gap_after(folder, inputs(folder, chat), answer)


def test_logits_batched_and_chunked_and_then_cached(folder):
    rig = Rig(folder, dtype="float32", max_num_batched_tokens=80)
    assert len(rig.prompts.build(TEXT).token_ids) > WINDOW
    assert worst_gap(rig, *CHATS) < FLOAT32
    assert any(len(plan.chunks) > 1 for plan in rig.plans)
    assert worst_gap(rig, TWO_IMAGES) < FLOAT32
    assert rig.chunks[0].start > 0


def test_logits_on_the_native_kernels(folder):
    assert worst_gap(Rig(folder, max_num_batched_tokens=80), TEXT, ONE_IMAGE) < BFLOAT16


@slow
def test_logits_on_each_set_of_kernels_with_the_published_heads(tmp_path, variant):
    heads = {"head_dim": 256, "global_head_dim": 512}
    folder = write_gemma4(tmp_path, "e", heads, text_only=True)
    assert worst_gap(Rig(folder, cpu_kernels=variant), TEXT) < BFLOAT16


@slow
def test_int8_stays_near(folder):
    assert FLOAT32 < worst_gap(Rig(folder, quantization="int8"), TEXT, ONE_IMAGE) < 2 * BFLOAT16


@slow
def test_an_answer_that_outgrows_the_window(folder):
    sampling = replace(GREEDY, max_tokens=2 * WINDOW + 5)
    assert worst_gap(Rig(folder, dtype="float32"), [user("Hi")], sampling=sampling) < FLOAT32


@pytest.mark.parametrize("shape", ["dense", pytest.param("e", marks=slow)])
def test_a_video_and_an_image(models, shape):
    chat, given = video_case(models[shape], 9, 2, images=[picture(60, 200)])
    answer = Rig(models[shape], dtype="float32").answer(chat)
    assert oracle.gap_after(models[shape], given, answer) < FLOAT32


@torch.no_grad()
def test_prompt_logprobs_run_the_layers_that_share_kv_for_every_row(models):
    rig = Rig(models["e"], dtype="float32", max_num_batched_tokens=50)
    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1)
    rig.engine.scheduler.add(Request(0, rig.prompts.build(ONE_IMAGE), sampling, 1, frozenset()))
    ours = []
    while rig.engine.scheduler.has_work:
        ours += [row.logprobs[0][1] for step in rig.engine.step() for row in step.prompt_logprobs]
    given = inputs(models["e"], ONE_IMAGE)
    right = oracle.model(models["e"])(**given).logits[0, :-1].log_softmax(-1)
    right = right.gather(1, given["input_ids"][0, 1:, None])[:, 0]
    torch.testing.assert_close(torch.tensor(ours), right, rtol=0, atol=FLOAT32)


@slow
def test_logits_on_more_ranks_than_either_type_of_layer_has_kv_heads(models):
    with LLM(models["moe"], max_model_len=512, dtype="float32", tensor_parallel_size=4) as llm:
        (output,) = llm.chat(TWO_IMAGES, GREEDY, use_tqdm=False)
    assert gap(models["moe"], TWO_IMAGES, oracle.tokens_of(output)) < FLOAT32


def test_bos_comes_once_in_a_chat_and_in_raw_text(models):
    prompts, tokenizer = Prompts(models["dense"]), hf.AutoTokenizer.from_pretrained(models["dense"])
    raw = asyncio.run(prompts.builder.from_text("The river", RequestBudget.unlimited()))
    for ids in prompts.build(TEXT).token_ids.tolist(), list(raw.token_ids):
        assert [n for n, each in enumerate(ids) if each == tokenizer.bos_token_id] == [0]


def test_the_embeddings_scale_is_rounded_as_in_transformers(models):
    narrow = hf.Gemma4ForConditionalGeneration.from_pretrained(models["moe"], dtype=torch.bfloat16)
    config, ops = deploy(models["moe"]).architecture.decoder, ReferenceBackend(torch.bfloat16)
    weights = WeightReader([models["moe"] / "model.safetensors"], ops, Shard())
    scale = narrow.get_input_embeddings().embed_scale.bfloat16().item()
    assert Gemma4Decoder(config, weights).embedding_scale == scale != config.hidden_size**0.5


def test_audio_weights_and_the_keys_of_layers_that_share_kv_cause_no_warning(
    models, tmp_path, caplog
):
    folder, layers = shutil.copytree(models["e"], tmp_path / "e"), "model.language_model.layers"
    names = [f"{layers}.3.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    names += ["model.audio_tower.output_proj.weight", "model.embed_audio.embedding_projection"]
    extra = {name: torch.ones(2) for name in (*names, f"{layers}.3.stray")}
    save_file(load_file(models["e"] / "model.safetensors") | extra, folder / "model.safetensors")
    Rig(edited(folder, "config.json", {"audio_config": {}}), dtype="float32")
    assert caplog.text.rstrip().endswith(
        f"leaves 1 of the stored tensors unused: '{layers}.3.stray'"
    )


OTHER_KEYS = {
    "attention_bias": True,
    "attention_k_eq_v": True,
    "final_logit_softcapping": None,
    "tie_word_embeddings": False,
    "rms_norm_eps": 0.01,
    "layer_types": [GLOBAL, SLIDING, GLOBAL, SLIDING, SLIDING],  # the last one is global anyway
    "rope_parameters": {
        SLIDING: {"rope_type": "proportional", "rope_theta": 30, "partial_rotary_factor": 0.4},
        GLOBAL: {"rope_type": "proportional", "rope_theta": 90, "factor": 3.0},
    },
}


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ("e", OTHER_KEYS),
        ("e", {"num_kv_shared_layers": 0}),
        ("moe", {"num_kv_shared_layers": 2}),
        ("dense", {"layer_types": [GLOBAL] * 4}),
    ],
    ids=["other keys", "no shared KV", "shared KV alone", "no sliding layer"],
)
def test_a_text_model(tmp_path, shape, keys):
    folder = write_gemma4(tmp_path, shape, keys, text_only=True)
    assert worst_gap(Rig(folder, dtype="float32"), TEXT) < FLOAT32
