"""A running Qwen3.5 server resumes from snapshots of the recurrent state where chats part."""

import pytest

from chats import picture, user
from live import serving
from qwen3_5_models import THINKING_TEMPLATE, write_qwen3_5
from vlm_server import LLM, SamplingParams

pytestmark = pytest.mark.slow
MAX_RECOMPUTED = 48
STORY = "The river runs past the market, and the bridge crosses it. Où est le pont? " * 8
SCORED = {"logprobs": True, "top_logprobs": 5}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = write_qwen3_5(tmp_path_factory.mktemp("qwen3_5"), template=THINKING_TEMPLATE)
    with serving(folder, "--max-model-len", 1024) as server:
        yield server


def cached_tokens_of(server, messages, **extra_body):
    """Returns a chat's cached tokens, after checking that they change no bit of its answer."""
    warm = server.chat(messages, **SCORED, extra_body=extra_body)
    cold = server.chat(messages, **SCORED, extra_body=extra_body | {"cache_salt": warm.id})
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert warm.choices[0].logprobs == cold.choices[0].logprobs
    return warm.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("thinking", [True, False])
def test_a_later_turn_resumes_where_the_template_drops_the_reasoning(hybrid, thinking):
    options = {"chat_template_kwargs": {"enable_thinking": thinking}}
    chat = [user(f"{thinking}: {STORY}")]
    for _ in range(2):
        before = hybrid.chat(chat, extra_body=options).usage.prompt_tokens
        chat += [{"role": "assistant", "content": "Past the market."}, user(STORY[:200])]
        assert cached_tokens_of(hybrid, chat, **options) >= before - MAX_RECOMPUTED > 0


def test_a_question_before_tool_calls_is_a_resume_point(hybrid):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    called = {"role": "assistant", "content": "Looking.", "tool_calls": [call]}
    results = [{"role": "tool", "content": STORY[:99]}] * 2
    question = [user("Hi"), {"role": "assistant", "content": "Hello"}, user(f"Look: {STORY}")]
    hybrid.chat([*question, called, *results, called, *results])
    length = hybrid.post("/tokenize", messages=question)["count"]
    chat = [*question, {"role": "assistant", "content": "Done."}, user("Thanks")]
    assert cached_tokens_of(hybrid, chat) >= length - MAX_RECOMPUTED > 0


def test_a_second_question_resumes_after_the_picture(hybrid):
    photo = picture(384, 350)
    first = hybrid.chat([user(photo, STORY)]).usage.prompt_tokens_details
    cached = cached_tokens_of(hybrid, [user(photo, "And the left one?")])
    assert cached >= first.image_tokens - MAX_RECOMPUTED > 0


def test_choices_share_the_prompt(hybrid):
    def computed():
        hits = hybrid.total("vllm:prefix_cache_hits_total")
        return hybrid.total("vllm:prefix_cache_queries_total") - hits

    before = computed()
    reply = hybrid.chat([user(f"Four times: {STORY}")], n=4, **SCORED)
    length = reply.usage.prompt_tokens
    assert length <= computed() - before <= length + 3 * MAX_RECOMPUTED < 2 * length
    assert all(choice.logprobs == reply.choices[0].logprobs for choice in reply.choices)


def test_an_answer_stops_at_the_token_that_only_the_tokenizer_names(tmp_path):
    with LLM(write_qwen3_5(tmp_path, script=["Yes", "!"]), max_model_len=256) as llm:
        (output,) = llm.chat([user("Well?")], SamplingParams(temperature=0), use_tqdm=False)
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == ("Yes!", "stop")
