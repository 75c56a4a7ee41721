"""What transformers computes in float32."""

import base64
import io
from functools import cache

import torch
import transformers as hf
from PIL import Image

from vlm_server.types.request import SampledToken


@cache
def model(path, dtype=torch.float32):
    has_vision = hasattr(hf.AutoConfig.from_pretrained(path), "vision_config")
    kind = hf.AutoModelForImageTextToText if has_vision else hf.AutoModelForCausalLM
    return kind.from_pretrained(path, dtype=dtype).eval()


def inputs(path, messages, **image_options):
    messages, images = _split(messages)
    if hasattr(model(path).config, "vision_start_token_id"):
        return _qwen_inputs(path, messages, images, image_options)
    if not hasattr(model(path).config, "vision_config"):
        tokenizer = hf.AutoTokenizer.from_pretrained(path)
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return {"input_ids": torch.tensor([ids])}
    processor = hf.AutoProcessor.from_pretrained(path, backend="pil")
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    given = processor(text=text, images=images or None, return_tensors="pt", **image_options)
    return {name: value for name, value in given.items() if name != "attention_mask"}


def logprobs(path, messages, answer_ids, **image_options):
    """Returns [answer tokens, vocabulary], each row given the answer's earlier tokens."""
    return logprobs_after(model(path), inputs(path, messages, **image_options), answer_ids)


@torch.no_grad()
def logprobs_after(network, given, answer_ids):
    network.base_model.rope_deltas = None  # a Qwen-VL model keeps the last prompt's
    # There are two passes, because a random model may answer with an image's placeholder.
    first = network(**given, logits_to_keep=1, use_cache=True)
    rest = network(torch.tensor([answer_ids]), cache=first.cache)
    return torch.cat([first.logits[0], rest.logits[0, :-1]]).float().log_softmax(-1)


def gap(path, messages, answer, **image_options):
    """Returns the largest error in an answer's log-probabilities, or in its likeliest tokens."""
    return gap_after(path, inputs(path, messages, **image_options), answer)


def largest_gap(path, chats, answers, inputs=inputs):
    """Returns the largest `gap` of several chats. `inputs` turns one into the model's inputs."""
    pairs = zip(chats, answers, strict=True)
    return max(gap_after(path, inputs(path, chat), answer) for chat, answer in pairs)


def gap_after(path, given, answer):
    """Like `gap`, for a prompt that is given as the model's inputs."""
    right = logprobs_after(model(path), given, [token.token_id for token in answer])
    ids = torch.tensor([[token_id for token_id, _ in token.logprobs] for token in answer])
    ours = torch.tensor([[value for _, value in token.logprobs] for token in answer])
    errors = ours - right.gather(1, ids), ours[:, 1:] - right.topk(ids.shape[1] - 1).values
    return torch.cat(errors, 1).abs().max().item()


def tokens_of(output):
    """Converts an offline result into the answer that `gap` takes."""
    (choice,) = output.outputs
    return [
        SampledToken(
            drawn, [(drawn, row[drawn].logprob), *((n, row[n].logprob) for n in ranked(row))]
        )
        for drawn, row in zip(choice.token_ids, choice.logprobs, strict=True)
    ]


def ranked(row):
    return sorted((token_id for token_id in row if row[token_id].rank), key=lambda n: row[n].rank)


def _qwen_inputs(path, messages, images, image_options):
    """Builds a Qwen-VL model's inputs, since its processor would need torchvision."""
    tokenizer = hf.AutoTokenizer.from_pretrained(path)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    given, pad = {}, "<|image_pad|>"
    if images:
        processor = hf.Qwen2VLImageProcessorPil.from_pretrained(path)
        given = dict(processor(images, return_tensors="pt", **image_options))
        text, *rests = text.split(pad)
        for grid, rest in zip(given["image_grid_thw"], rests, strict=True):
            text += pad * (int(grid.prod()) // processor.merge_size**2) + rest
    ids = torch.tensor([tokenizer.encode(text)])
    is_image = ids == tokenizer.convert_tokens_to_ids(pad)
    return given | {"input_ids": ids, "mm_token_type_ids": is_image.long()}


def _split(messages):
    """Returns the messages with a marker in place of each image, and the images."""
    images = []

    def lift(part):
        if part["type"] != "image_url":
            return part
        data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
        images.append(Image.open(io.BytesIO(data)))
        return {"type": "image"}

    def lifted(content):
        return content if isinstance(content, str) else [lift(part) for part in content]

    return [message | {"content": lifted(message["content"])} for message in messages], images
