import openai
import pytest
import torch
import transformers as hf

import oracle

PROMPTS = ["The river runs past", "What is in this<|im_end|>"]


@pytest.fixture
def complete(server):
    def call(prompt, **options):
        options = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}} | options
        return server.client.completions.create(prompt=prompt, **options)

    return call


@pytest.fixture
def ids(qwen):
    return hf.AutoTokenizer.from_pretrained(qwen)(PROMPTS)["input_ids"]


def test_strings_ids_and_lists_of_either(complete, ids):
    texts = [complete(prompt).choices[0].text for prompt in PROMPTS]
    assert [complete(prompt).choices[0].text for prompt in ids] == texts
    for batch in PROMPTS, ids:
        reply = complete(batch, n=2)
        assert [(c.index, c.text) for c in reply.choices] == [(n, texts[n // 2]) for n in range(4)]
        assert reply.usage.prompt_tokens == sum(map(len, ids))
        assert reply.usage.completion_tokens == 4 * 16


def test_a_stream_joins_to_the_whole(complete):
    options = {"echo": True, "logprobs": 2, "n": 2}
    chunks = [chunk.choices[0] for chunk in complete(PROMPTS, stream=True, **options)]
    for whole in complete(PROMPTS, **options).choices:
        own = [chunk for chunk in chunks if chunk.index == whole.index]
        assert whole.text.startswith(PROMPTS[whole.index // 2])
        assert "".join(chunk.text for chunk in own) == whole.text
        for name, values in whole.logprobs:
            assert [value for chunk in own for value in getattr(chunk.logprobs, name)] == values


def test_echo_scores_a_text(complete, qwen, ids):
    reply = complete(PROMPTS[0], echo=True, logprobs=1, max_tokens=0)
    (choice,) = reply.choices
    right = oracle.model(qwen)(torch.tensor(ids[:1])).logits[0].log_softmax(-1)
    scores = [right[place, token].item() for place, token in enumerate(ids[0][1:])]
    assert choice.logprobs.token_logprobs == pytest.approx([None, *scores], abs=0.12)
    assert (choice.text, "".join(choice.logprobs.tokens)) == (PROMPTS[0], PROMPTS[0])
    offsets = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert all(choice.text.startswith(token, offset) for token, offset in offsets)
    assert reply.usage.completion_tokens == 0


@pytest.mark.parametrize("prompt", ["", [], [[]], [-1], [10**30], [1.5], ["a", 1], None, [True]])
def test_a_bad_prompt(complete, prompt):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(prompt)
    assert refusal.value.param == "prompt"
