"""Qwen3-VL and SmolVLM against transformers, from pixels to logits, batched and chunked."""

import numpy as np
import pytest
import torch

import oracle
from agreement import worst_gap
from chats import CHATS, MANY_IMAGES, ONE_IMAGE, TEXT, picture, user
from rig import Prompts, Rig, finished, kv_bytes, views
from vlm_server.text_decoder import rotary
from vlm_server.text_decoder.qwen3_vl import Qwen3VLDecoder
from vlm_server.types.sampling import SamplingParams

FLOAT32, BFLOAT16 = 2e-4, 0.12
each_chat = pytest.mark.parametrize("chat", CHATS.values(), ids=CHATS)


@each_chat
def test_token_ids(model, chat):
    prompt = Prompts(model).build(chat)
    ids = oracle.inputs(model, chat)["input_ids"][0]
    assert prompt.token_ids.tolist() == ids.tolist()
    in_spans = [index for span in prompt.spans for index in range(span.offset, span.end)]
    assert in_spans == np.flatnonzero(ids == oracle.model(model).config.image_token_id).tolist()


def test_qwen_positions(qwen):
    given = oracle.inputs(qwen, MANY_IMAGES)
    right, _ = oracle.model(qwen).model.get_rope_index(
        given["input_ids"], given["mm_token_type_ids"], given["image_grid_thw"]
    )
    ours = Prompts(qwen).build(MANY_IMAGES).positions
    assert ours.tolist() == right[:, 0].T.tolist()


@torch.no_grad()
def test_vision_features(model):
    rig, given = Rig(model, dtype="float32"), oracle.inputs(model, MANY_IMAGES)
    all_views = views(rig.prompts.build(MANY_IMAGES))
    features = finished(rig.runner.vision.encode(all_views))
    ours = list(torch.cat([features[view.digest] for view in all_views], 1))
    if "image_grid_thw" in given:
        out = oracle.model(model).model.visual(given["pixel_values"], given["image_grid_thw"])
        right = [out.pooler_output, *out.deepstack_features]
    else:
        out = oracle.model(model).model.get_image_features(given["pixel_values"], return_dict=True)
        right = [torch.cat(out.pooler_output).view(ours[0].shape)]
    torch.testing.assert_close(ours, right, rtol=0, atol=FLOAT32)


@each_chat
def test_logits_cold_and_cached(model, chat):
    rig = Rig(model, dtype="float32")
    assert worst_gap(rig, chat) < FLOAT32
    assert worst_gap(rig, chat) < FLOAT32
    assert rig.chunks[0].start > 0


def test_logits_batched_and_chunked_through_images(model):
    rig = Rig(model, dtype="float32", max_num_batched_tokens=13)
    assert worst_gap(rig, *CHATS.values()) < FLOAT32
    assert any(span.offset < chunk.start for chunk in rig.chunks for span in chunk.spans)
    assert any(len(plan.chunks) > 1 for plan in rig.plans)


@pytest.mark.slow
def test_logits_after_preemption(model):
    room = {"max_model_len": 512, "kv_cache_memory_bytes": kv_bytes(model, 512, "float32")}
    rig = Rig(model, dtype="float32", **room)
    chats = [[user(picture(90, 20, seed), "What is this?")] for seed in range(4)]
    long = SamplingParams(temperature=0, logprobs=5, max_tokens=150)
    assert worst_gap(rig, *chats, sampling=long) < FLOAT32
    assert rig.engine.scheduler.totals["preemptions"]


def test_logits_without_chunking_or_caching(model):
    plain = {"enable_chunked_prefill": False, "enable_prefix_caching": False}
    rig = Rig(model, dtype="float32", max_num_batched_tokens=16, block_size=48, **plain)
    rig.answer(MANY_IMAGES)
    assert worst_gap(rig, MANY_IMAGES) < FLOAT32
    assert rig.chunks[0].start == 0
    assert rig.chunks[0].sampling_rows


def test_logits_on_the_native_kernels(model, variant):
    rig = Rig(model, cpu_kernels=variant, max_num_batched_tokens=40)
    assert worst_gap(rig, *CHATS.values()) < BFLOAT16


def test_the_reference_ops_in_bfloat16_are_no_worse_than_transformers(model):
    given = oracle.inputs(model, ONE_IMAGE)
    narrow = type(oracle.model(model)).from_pretrained(model, dtype=torch.bfloat16)
    right, theirs = (
        m(**given).logits.float().log_softmax(-1) for m in (oracle.model(model), narrow)
    )
    assert worst_gap(Rig(model, cpu_kernels="reference"), ONE_IMAGE) < (theirs - right).abs().max()


def test_the_comparison_sees_deepstack_left_out(qwen, monkeypatch):
    forward = Qwen3VLDecoder.forward
    monkeypatch.setattr(Qwen3VLDecoder, "forward", lambda *inputs: forward(*inputs[:4]))
    rig = Rig(qwen, dtype="float32")
    assert worst_gap(rig, TEXT) < FLOAT32
    assert worst_gap(rig, ONE_IMAGE) > 2 * BFLOAT16


def test_the_comparison_sees_height_and_width_swapped(qwen, monkeypatch):
    swapped, right = np.array([0, 2, 1], np.int32), rotary.frequency_axes
    monkeypatch.setattr(rotary, "frequency_axes", lambda *given: swapped[right(*given)])
    rig = Rig(qwen, dtype="float32")
    assert worst_gap(rig, TEXT) < FLOAT32
    assert worst_gap(rig, ONE_IMAGE) > 2 * BFLOAT16
