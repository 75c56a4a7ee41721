"""Images and videos in `multi_modal_data`, as qwen-vl-utils and vLLM's examples give them."""

import asyncio
import random
import re

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.video_utils import VideoMetadata

import oracle
from chats import picture
from gemma4_models import write_gemma4
from processors import as_smolvlm2
from qwen2_vl_models import write_model
from rig import GREEDY, Prompts, deploy
from vlm_server import LLM, SamplingParams
from vlm_server.llm.prompts import tokenize_prompt
from vlm_server.prompt.budget import RequestBudget
from vlm_server.tools.verify.processors import open_processor
from vlm_server.tools.verify.trace import reference_of
from vlm_server.types.errors import RequestError

IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
PICTURES = [picture(96, 64, seed) for seed in range(4)]
FRAMES = np.array(PICTURES)
TENSOR = torch.tensor(FRAMES).permute(0, 3, 1, 2).float()
METADATA = {"fps": 25.0, "frames_indices": [0, 33, 66, 99], "total_num_frames": 100}
AS_GIVEN = {"do_sample_frames": False}


@pytest.fixture(scope="module")
def prompts(qwen):
    return Prompts(qwen)


def tokenized(prompts, text, options=None, **data):
    prompt = {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": options}
    return asyncio.run(tokenize_prompt(prompt, prompts.builder, RequestBudget.unlimited()))


def content(prompts, text, **data):
    """Returns a prompt's tokens, and the digests of its pixels."""
    result = tokenized(prompts, text, **data)
    prompt = asyncio.run(prompts.builder.finish(result, "prompt", RequestBudget.unlimited()))
    return result.token_ids, [span.digest for span in prompt.spans]


def transformers_inputs(folder, text, frames, metadata, images=None):
    deployment, tokenizer = deploy(folder), hf.AutoTokenizer.from_pretrained(folder)
    reference = reference_of(deployment.architecture, deployment.checkpoint)
    options = AS_GIVEN | {"video_metadata": [VideoMetadata(**metadata)]}
    with open_processor(reference, tokenizer, for_video=True) as processor:
        given = processor(
            text=text, images=images, videos=[frames], videos_kwargs=options, return_tensors="pt"
        )
    return {key: given[key] for key in given.keys() - {"attention_mask", "video_metadata"}}


def test_qwens_script_agrees_with_transformers(qwen):
    text, indices = f"{VIDEO}The{IMAGE}river", torch.tensor(METADATA["frames_indices"])
    metadata = METADATA | {"frames_indices": indices, "video_backend": "torchvision"}
    data = {"image": [PICTURES[0]], "video": [(TENSOR, metadata)]}
    prompt = {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": AS_GIVEN}
    keywords = {"mm_encoder_tp_mode": "data", "enable_expert_parallel": True, "seed": 0}
    drawn = SamplingParams(max_tokens=8, ignore_eos=True)
    with LLM(model=qwen, tensor_parallel_size=0, dtype="float32", **keywords) as llm:
        first, second = (x.outputs[0].token_ids for x in llm.generate(["Hi"] * 2, drawn))
        drawn.seed = random.Random(0).getrandbits(64)
        assert llm.generate("Hi", drawn)[0].outputs[0].token_ids == first != second
        (output,) = llm.generate([prompt], sampling_params=GREEDY)
    given = transformers_inputs(qwen, text, FRAMES, METADATA, PICTURES[:1])
    assert output.prompt_token_ids == given["input_ids"][0].tolist()
    assert oracle.gap_after(qwen, given, oracle.tokens_of(output)) < 2e-4


def test_every_form_of_a_video_gives_the_same_prompt(prompts):
    right = content(prompts, VIDEO, video=[(TENSOR, METADATA)])
    for frames in FRAMES, PICTURES, list(FRAMES), list(TENSOR), TENSOR.byte(), TENSOR + 0.2:
        assert content(prompts, VIDEO, video=(frames, METADATA), image=None) == right
    at_two_fps = {"fps": 2, "frames_indices": [0, 1, 2, 3], "total_num_frames": 4.0}
    right = content(prompts, VIDEO, video=(TENSOR, at_two_fps))
    for given in FRAMES, [TENSOR], PICTURES, [PICTURES], FRAMES[None], (FRAMES, None):
        assert content(prompts, VIDEO, video=given) == right
    assert content(prompts, IMAGE, image=TENSOR[0]) == content(prompts, IMAGE, image=PICTURES[0])


def test_an_array_of_any_integer_type_or_a_mask_is_the_same_image(prompts):
    mask = FRAMES[0, ..., 0] > 127
    right = content(prompts, IMAGE, image=mask * np.uint8(255))
    for given in mask, mask[None], mask * np.int64(255), mask[..., None] * np.int16(255):
        assert content(prompts, IMAGE, image=given) == right


def test_each_video_has_its_own_rate(tmp_path):
    tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    tower |= {"out_hidden_size": 128, "fullatt_block_indexes": [0], "tokens_per_second": 2}
    prompts = Prompts(write_model(tmp_path, hf.Qwen2_5_VLForConditionalGeneration, tower))
    result = tokenized(prompts, VIDEO * 2, AS_GIVEN | {"fps": [2.0, 0.5]}, video=[TENSOR] * 2)
    assert [item.layout.time_positions for item in result.media_items] == [(0, 2), (0, 8)]


@pytest.mark.parametrize("name", ["gemma4", "smolvlm2"])
def test_other_families_take_the_same_videos(smolvlm, tmp_path, name):
    folder = write_gemma4(tmp_path) if name == "gemma4" else as_smolvlm2(smolvlm, tmp_path)
    prompts = Prompts(folder)
    marker = prompts.deployment.architecture.geometry.markers["video"]
    (item,) = tokenized(prompts, marker, AS_GIVEN, video=[(TENSOR, METADATA)]).media_items
    assert re.findall(r"00:0(\d)", item.layout.markup)[-4:] == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("text", "data", "cause"),
    [
        (IMAGE, {"video": FRAMES}, "1 image markers for 0"),
        (VIDEO * 2, {"video": FRAMES}, "2 video markers for 1"),
        (VIDEO, {"video": TENSOR / 255}, "from 0 to 255"),
        (IMAGE, {"image": TENSOR[0] / 250}, "from 0 to 255"),
        (IMAGE, {"image": (TENSOR[0] / 255 - 0.41) / 0.26}, "from 0 to 255"),
        (IMAGE, {"image": FRAMES[0].astype(np.uint16) * 257}, "from 0 to 255"),
        (IMAGE, {"image": np.full((9, 9), "a")}, "is not an image"),
        (VIDEO, {"video": TENSOR.bfloat16()}, "as uint8 or float32"),
        (VIDEO, {"video": np.zeros((2, 9, 9, 9))}, "is not an image"),
        (VIDEO, {"video": FRAMES[:0]}, "from 1 to"),
        (VIDEO, {"video": (FRAMES[:3], METADATA)}, "4 numbers for 3 frames"),
        (VIDEO, {"video": (FRAMES, {"frame_indices": []})}, "did you mean 'frames_indices'"),
        (VIDEO, {"video": 7}, "must be frames"),
        ("Hi", {"audio": FRAMES}, "'image', 'video' or both"),
    ],
)
def test_a_bad_video_is_named(prompts, text, data, cause):
    with pytest.raises(RequestError, match=cause):
        tokenized(prompts, text, **data)
