import asyncio
import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
import transformers as hf

import oracle
from chats import ONE_IMAGE, TEXT, picture, user
from files import endless_pdf
from live import running, wait_for
from rig import GREEDY
from vlm_server import LLM, AsyncLLM, SamplingParams

SCRIPT = """
import sys
from PIL import Image
from vlm_server import LLM, SamplingParams

llm = LLM(model=sys.argv[1], tensor_parallel_size=2, limit_mm_per_prompt={"image": 20})
prompt = "<|vision_start|><|image_pad|><|vision_end|>Hi"
inputs = [{"prompt": prompt, "multi_modal_data": {"image": [Image.new("RGB", (96, 64))]}}]
outputs = llm.generate(inputs, SamplingParams(top_k=1, max_tokens=5, ignore_eos=True))
print(len(outputs[0].outputs[0].token_ids), "torch" in sys.modules)
"""


@pytest.fixture(scope="module")
def llm(qwen):
    with LLM(qwen, dtype="float32", max_model_len=512, max_num_seqs=3, prefill_buckets=[8]) as llm:
        yield llm


def test_a_script_needs_no_main_guard_and_shows_progress(qwen, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    words = [sys.executable, tmp_path / "script.py", qwen]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout == "5 False\n"
    assert "1/1" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_rendered_template_with_images_equals_the_chat(llm, qwen):
    image, tokenizer = picture(100, 60), llm.get_tokenizer()
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}
    text = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    given = [{"prompt": text, "multi_modal_data": {"image": i}} for i in ([image], np.array(image))]
    chats = [[user(part, "Hi")] for part in (image, {"type": "image_pil", "image_pil": image})]
    outputs = llm.generate(given, GREEDY) + llm.chat(chats, GREEDY)
    assert len({(*o.prompt_token_ids, *o.outputs[0].token_ids) for o in outputs}) == 1
    assert outputs[0].prompt == text
    assert oracle.gap(qwen, chats[0], oracle.tokens_of(outputs[0])) < 2e-4


def test_results_keep_their_order_and_their_own_parameters(llm):
    prompts = [{"prompt_token_ids": [n] * n} for n in range(1, 20)]
    params = [SamplingParams(max_tokens=20 - n, n=2, ignore_eos=True) for n in range(1, 20)]
    for n, output in enumerate(llm.generate(prompts, params), 1):
        assert (output.prompt_token_ids, output.finished) == ([n] * n, True)
        assert [len(choice.token_ids) for choice in output.outputs] == [20 - n] * 2


def test_token_ids_come_in_any_of_vllms_shapes(llm):
    ids = llm.get_tokenizer().encode("The river")
    shapes = ids, [ids], {"prompt_token_ids": np.array(ids)}, [torch.tensor(ids)]
    (right,) = llm.generate("The river", GREEDY)
    for shape in shapes:
        (output,) = llm.generate(shape, GREEDY)
        assert json.dumps(output.prompt_token_ids) == json.dumps(ids)
        assert output.outputs[0].token_ids == right.outputs[0].token_ids
    assert llm.generate([]) == []


def test_the_stop_reason_names_the_token(llm):
    first = llm.chat(TEXT, GREEDY, False)[0].outputs[0].token_ids[0]
    (output,) = llm.chat(TEXT, SamplingParams(temperature=0, stop_token_ids=[first]))[0].outputs
    assert (output.finish_reason, output.stop_reason, output.finished()) == ("stop", first, True)


def test_allowed_token_ids_and_bad_words(llm, qwen):
    allowed = hf.AutoTokenizer.from_pretrained(qwen).encode("XY")
    params = SamplingParams(max_tokens=4, allowed_token_ids=allowed, bad_words=["X"])
    assert [result.outputs[0].text for result in llm.generate(["a", "b"], params)] == ["YYYY"] * 2


def test_prompt_logprobs_agree_also_when_the_prompt_is_cached(llm, qwen):
    given = oracle.inputs(qwen, ONE_IMAGE)
    ids = given["input_ids"][0]
    right = oracle.model(qwen)(**given).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    for _ in range(2):
        first, *rows = llm.chat(ONE_IMAGE, SamplingParams(prompt_logprobs=2))[0].prompt_logprobs
        ours = [[row[n].logprob] for row, n in zip(rows, ids[1:].tolist(), strict=True)]
        assert first is None
        torch.testing.assert_close(torch.tensor(ours), right, rtol=0, atol=2e-4)


def test_whole_prompts_run_through_a_smaller_bucket(qwen):
    settings = {"prefill_buckets": [8, 24], "enable_chunked_prefill": False, "dtype": "float32"}
    with LLM(qwen, **settings) as llm:
        (output,) = llm.chat(ONE_IMAGE, GREEDY)
    assert oracle.gap(qwen, ONE_IMAGE, oracle.tokens_of(output)) < 2e-4


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "must not be empty"),
        ("橋" * 600, "maximum context length"),
        ({"prompt_token_ids": [10**6]}, "token ids must be"),
        ({"prompt_token_ids": [1.5]}, "a list of token ids"),
        (None, "a string, a dict"),
        ({"promt": "Hi"}, "did you mean 'prompt'"),
        ({"prompt": "Hi", "multi_modal_data": {"image": picture(9, 9)}}, "0 image markers for 1"),
    ],
)
def test_a_bad_prompt_is_named_and_the_model_goes_on(llm, prompt, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        llm.generate(["Fine", prompt])
    assert refusal.value.__notes__ == ["This is about prompt 1."]
    assert llm.chat(TEXT)[0].finished


def test_whole_numbers_of_other_types_do_not_stop_the_engine(llm):
    def answer(whole):
        params = {"seed": whole(7), "max_tokens": whole(4), "logprobs": whole(1)}
        return llm.generate("Hi", SamplingParams(**params, logit_bias={whole(40): 1}))[0].outputs

    assert answer(np.int64) == answer(float) == answer(int)


@pytest.mark.parametrize(
    "given",
    [
        *({name: None} for name in ("temperature", "top_k", "repetition_penalty")),
        {"max_tokens": 2.5},
        {"stop_token_ids": "a"},
        {"stop": [2]},
        {"stop": [b"a"]},
        {"logit_bias": {2: "5"}},
    ],
)
def test_a_value_that_the_engine_cannot_use_is_refused(given):
    with pytest.raises(ValueError, match=f"^{min(given)}: "):
        SamplingParams(**given)


def test_reasoning_keeps_to_its_budget_and_without_one_the_grammar_begins_at_once(qwen_thinking):
    form = {"temperature": 0, "structured_outputs": {"choice": ["left"]}}
    params = [SamplingParams(thinking_token_budget=budget, **form) for budget in (3, None)]
    with LLM(qwen_thinking, max_model_len=256) as llm:
        limited, plain = (result.outputs[0] for result in llm.chat([TEXT, TEXT], params))
        assert limited.token_ids[3] == llm.get_tokenizer().convert_tokens_to_ids("</think>")
    assert limited.text.endswith("left")
    assert plain.text == "left"


def test_it_works_inside_a_running_loop(llm):
    async def notebook_cell():
        return llm.generate("Hi", GREEDY)[0].outputs[0].text

    assert asyncio.run(notebook_cell()) == llm.generate("Hi", GREEDY)[0].outputs[0].text


def test_async_streams_aborts_and_shuts_down(qwen, llm):
    before = set(psutil.Process().children())
    engine = AsyncLLM(qwen, dtype="float32")

    async def stream():
        return [output async for output in engine.generate("Hi", GREEDY, "first")]

    async def aborted():
        endless = SamplingParams(max_tokens=None, ignore_eos=True)
        async for output in engine.generate("Hi", endless, request_id="second"):
            await engine.abort(["unknown", "second"])
            last = output
        return last

    outputs = asyncio.run(stream())
    assert [len(output.outputs[0].token_ids) for output in outputs] == [1, 2, 3, 4, 5, 6]
    assert [output.finished for output in outputs] == [False] * 5 + [True]
    assert outputs[-1].outputs[0].text == llm.generate("Hi", GREEDY)[0].outputs[0].text
    assert asyncio.run(aborted()).outputs[0].finish_reason == "abort"
    engine.shutdown()
    assert set(psutil.Process().children()) == before


@pytest.mark.parametrize("how", ["abort", "cancel"])
def test_ending_an_async_request_stops_the_decoding_of_its_media(qwen, how):
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    prompt = {"prompt": marker, "multi_modal_data": {"image": endless_pdf()}}

    def renderers():
        children = psutil.Process().children()
        return [child for child in children if child not in before and running(child)]

    async def collect():
        return [output async for output in engine.generate(prompt, GREEDY, "endless")]

    async def end_it():
        task = asyncio.create_task(collect())
        await asyncio.to_thread(wait_for, lambda: any(sum(c.cpu_times()) > 2 for c in renderers()))
        if how == "abort":
            await engine.abort("endless")
            (output,) = await asyncio.wait_for(task, 5)
            assert (output.finished, output.outputs[0].finish_reason) == (True, "abort")
        task.cancel()
        await asyncio.to_thread(wait_for, lambda: not renderers(), 5)

    with AsyncLLM(qwen, max_model_len=1024) as engine:
        before = set(psutil.Process().children())
        asyncio.run(end_it())
