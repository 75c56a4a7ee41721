import json

import pytest
import transformers as hf

import oracle
from chats import ONE_IMAGE, user
from rig import GREEDY, Prompts, Rig
from vlm_server import LLM, SamplingParams
from vlm_server.families import registry
from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.tokenizer import load_tokenizer
from vlm_server.output.vocabulary import Vocabulary
from vlm_server.types.errors import RequestError, StartError

CHAT = [{"role": "user", "content": "The river runs past the market. Où est le 橋? " * 5}]


@pytest.fixture(params=["qwen3", "llama"])
def text_model(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.12)])
def test_logits(text_model, dtype, tolerance):
    assert oracle.gap(text_model, CHAT, Rig(text_model, dtype=dtype).answer(CHAT)) < tolerance


def test_parts_are_joined_for_a_template_that_takes_only_strings(text_model):
    prompts = Prompts(text_model)
    joined = prompts.tokenize([{"role": "user", "content": "one\ntwo"}])
    assert prompts.tokenize([user("one", "two")]).token_ids == joined.token_ids


def test_an_image_is_refused(text_model):
    with pytest.raises(RequestError, match=r"messages\[0\].content\[0\]: this is a text model"):
        Prompts(text_model).tokenize(ONE_IMAGE)


def test_sentencepiece_tokens_give_their_bytes(llama):
    tokenizer, text = load_tokenizer(Checkpoint(llama)), "the  river, naïve 橋\n"
    ids, vocabulary = tokenizer.encode(text, add_special_tokens=False).ids, Vocabulary(tokenizer)
    assert (vocabulary.text_of(ids), vocabulary.decoded(ids)) == (" " + text, text)


def test_the_default_is_taken_from_several_named_templates(tmp_path):
    several = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": several}))
    assert Checkpoint(tmp_path).chat_template() == "b"


def test_a_model_with_an_unnamed_quantization_is_refused_by_its_config(qwen3, tmp_path):
    config = Checkpoint(qwen3).json("config.json") | {"quantization_config": {"bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match="is quantized with a method that it does not name"):
        registry.describe(Checkpoint(tmp_path))


def test_one_kv_head_on_four_ranks(llama):
    with LLM(llama, tensor_parallel_size=4, max_model_len=256, block_size=32) as llm:
        (output,) = llm.chat(CHAT, GREEDY, use_tqdm=False)
        (raw,) = llm.generate("the river", use_tqdm=False)
    assert oracle.gap(llama, CHAT, oracle.tokens_of(output)) < 0.12
    assert raw.prompt_token_ids == hf.AutoTokenizer.from_pretrained(llama).encode("the river")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.002), ("bfloat16", 0.25)])
def test_smollm2_with_real_weights(smollm, dtype, tolerance):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(smollm, dtype=dtype, max_model_len=256) as llm:
        (output,) = llm.chat(chat, SamplingParams(temperature=0, logprobs=20), use_tqdm=False)
    assert "Paris" in output.outputs[0].text
    assert oracle.gap(smollm, chat, oracle.tokens_of(output)) < tolerance
