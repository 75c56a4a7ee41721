"""Small random checkpoints of Qwen2-VL's lineage, and what transformers makes of a video."""

import json

import numpy as np
import torch
import transformers as hf
from transformers.video_utils import VideoMetadata

import oracle
from chats import MANY_IMAGES, picture, user, video
from checkpoints import QWEN_TEMPLATE, QWEN_TOKENS, SPARE_IDS, save_random, small_tokenizer
from files import video_file
from rig import Rig, deploy, finished, views
from vlm_server.tools.verify.processors import open_processor

TEXT = {
    "hidden_size": 128,
    "intermediate_size": 201,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50, "mrope_section": [4, 7, 5]},
}


def write_model(folder, model_class, vision):
    """Saves a model with this tower. Like the published ones, it has one processor config."""
    template = QWEN_TEMPLATE.replace("OPENING", "")
    tokenizer = small_tokenizer(QWEN_TOKENS, chat_template=template, eos_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids
    special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = model_class.config_class(
        text_config=TEXT | special | {"vocab_size": len(tokenizer) + SPARE_IDS},
        vision_config=vision,
        image_token_id=ids("<|image_pad|>"),
        video_token_id=ids("<|video_pad|>"),
        vision_start_token_id=ids("<|vision_start|>"),
        vision_end_token_id=ids("<|vision_end|>"),
    )
    save_random(model_class, config, tokenizer, folder)
    images = {"min_pixels": 56 * 56, "max_pixels": 336 * 336}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder


def video_case(folder, count, rate, images=(), **options):
    """Returns a chat with a lossless video and these images, and transformers' inputs for it."""
    frames = [picture(150, 60, seed) for seed in range(count)]
    chat = [
        user(video(video_file(frames, rate, "matroska", "ffv1")), "and", *images, "What happens?")
    ]
    parts = [{"type": "video"}, "and", *[{"type": "image"}] * len(images), "What happens?"]
    tokenizer, deployment = hf.AutoTokenizer.from_pretrained(folder), deploy(folder)
    text = tokenizer.apply_chat_template([user(*parts)], tokenize=False, add_generation_prompt=True)
    model = deployment.architecture
    reference = model.reference(deployment.checkpoint, model.decoder, model.vision)
    with open_processor(reference, tokenizer, for_video=True) as processor:
        if "num_frames" in options:  # transformers refuses it together with a rate
            processor.video_processor.fps = None
        given = processor(
            text=text,
            images=list(images) or None,
            videos=[np.array(frames)],
            videos_kwargs={"video_metadata": [VideoMetadata(count, rate)], "do_sample_frames": True}
            | options,
            return_tensors="pt",
        )
    unused = "attention_mask", "video_metadata"
    return chat, {name: value for name, value in given.items() if name not in unused}


@torch.no_grad()
def assert_packed_features_agree(folder, tolerance):
    """Encodes several oblong images in one pack, and compares the features with transformers'."""
    rig, given = Rig(folder, dtype="float32"), oracle.inputs(folder, MANY_IMAGES)
    all_views = views(rig.prompts.build(MANY_IMAGES))
    features = finished(rig.runner.vision.encode(all_views))
    (ours,) = torch.cat([features[view.digest] for view in all_views], 1)
    right = oracle.model(folder).model.visual(given["pixel_values"], given["image_grid_thw"])
    torch.testing.assert_close(ours, right.pooler_output, rtol=0, atol=tolerance)
