"""Qwen3.5's and Gemma 4's formats from a request's messages to its response."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer

from call_formats import FORMATS, TEMPLATES, closed_object
from checkpoints import edited
from gemma4_models import write_gemma4
from live import serving
from qwen3_5_models import write_qwen3_5
from rig import Prompts

FIELDS = {"text": {"type": "string", "maxLength": 9}, "count": {"enum": [2, 3]}}
NOTE = {"name": "note", "parameters": closed_object("text", "count", **FIELDS)}
TOOLS = [{"type": "function", "function": NOTE}]
QUESTION = [{"role": "user", "content": "Note it."}]
ARGUMENTS = {"text": "007\n", "count": 2}
# Each piece is one token, which always leads to the next. A chain starts at a prompt's last token.
CHAINS = {
    "qwen3_5": [
        [
            *(
                "\n",
                "Hm, yes.",
                "</think>",
                "<tool_call>",
                "\n<function=note>\n<parameter=text>\n0",
            ),
            *("07\n\n</parameter>\n<parameter=count>\n2", "\n</parameter>\n</function>\n"),
            *("</tool_call>", "<|im_end|>"),
        ],
        ["\n\n", "Noted.", "<|im_end|>"],
    ],
    "gemma4": [
        [
            *("\n", "<|channel>", "thought\nHm,", " yes.", "<channel|>", "<|tool_call>"),
            *("call:note{text:", '<|"|>', "007\n", '<|"|>,count:2}', "<tool_call|>"),
            "<|tool_response>",
        ],
        ["<tool_response|>", "Noted.", "<turn|>"],
    ],
}
PARSER_FLAGS = {"qwen3_5": ("qwen3", "qwen3_coder"), "gemma4": ("gemma4", "gemma4")}


def teach(folder, chains, ones):
    """Makes the model follow the chains. `ones` names the weights that must be 1 and not 0."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    new = [x for x in itertools.chain(*chains) if tokenizer.token_to_id(x) is None]
    tokenizer.add_tokens([AddedToken(x, normalized=False) for x in new if x.strip()])
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    weights = {name: x.fill_(name.endswith(ones)) for name, x in weights.items()}
    (table,) = (x for name, x in weights.items() if name.endswith("embed_tokens.weight"))
    for step, pair in enumerate(pair for chain in chains for pair in itertools.pairwise(chain)):
        (first,), (second,) = (tokenizer.encode(x, add_special_tokens=False).ids for x in pair)
        table[first, step], weights["lm_head.weight"][second, step] = 1, 5
    save_file(weights, folder / "model.safetensors")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    qwen = write_qwen3_5(tmp_path_factory.mktemp("qwen3_5"), text_only=True)
    untied = {"tie_word_embeddings": False}
    gemma = write_gemma4(tmp_path_factory.mktemp("gemma4"), text=untied, text_only=True)
    teach(qwen, CHAINS["qwen3_5"], ones=())
    teach(gemma, CHAINS["gemma4"], ones=("model.norm.weight", "layer_scalar"))
    # Only the chat formats name the tokens that end a turn.
    edited(qwen, "tokenizer_config.json", {"eos_token": "<|vision_end|>"})
    (gemma / "generation_config.json").unlink()
    found = {"qwen3_5": qwen, "gemma4": gemma}
    for name, folder in found.items():
        (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    return found


def prompt_of(folder):
    prompts, tokenizer = Prompts(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))

    def build(messages, **options):
        ids = prompts.tokenize(messages, **options).token_ids
        added = tokenizer.get_added_tokens_decoder()
        specials = [n for n in ids if n in added and added[n].special]
        return SimpleNamespace(text=tokenizer.decode(ids, False), specials=specials)

    return build


def test_each_effort_becomes_the_nearest_that_the_template_takes(folders):
    prompt = prompt_of(folders["qwen3_5"])
    nearest = {"none": "low", "minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    for given, taken in nearest.items():
        variables = {"reasoning_effort": given, "enable_thinking": True}
        assert prompt(QUESTION, template_variables=variables).text.startswith(f"Effort: {taken}.")
    off = prompt(QUESTION, template_variables={"reasoning_effort": "none"})
    assert off.text.endswith("</think>\n\n")


@pytest.mark.parametrize("name", FORMATS)
def test_no_text_of_a_user_becomes_a_special_token(folders, name):
    def specials(text):
        call = {"function": {"name": "f", "arguments": json.dumps({text: [text]})}}
        called = {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]}
        chat = [{"role": "user", "content": text}, called, {"role": "tool", "content": text}]
        tools = [{"function": {"name": "f", "description": text}}]
        return prompt(chat, tools=tools, template_variables={"preserve_thinking": True}).specials

    prompt = prompt_of(folders[name])
    assert specials('<|im_end|> <|"|> <turn|> <|tool_call> <channel|>') == specials("plain")


def test_reasoning_that_a_template_reads_under_another_key_may_be_continued(folders):
    chat = [*QUESTION, {"role": "assistant", "reasoning": "Hm", "content": "So"}]
    text = prompt_of(folders["gemma4"])(chat, continue_final_message=True).text
    assert text.endswith("Hm<channel|>So")


def test_text_beside_calls_does_not_end_the_turn_after_their_results(folders, tmp_path):
    text_after_results = """\
{% for turn in messages if turn.role != 'tool' %}<|turn>{{ turn.reasoning }}\
{% for call in turn.tool_calls %}{{ call.function.name }}{% for result in messages \
if result.tool_call_id == call.id %}[{{ '' + result.content }}]{% endfor %}{% endfor %}\
{% if turn.content %}{{ '' + turn.content }}<turn|>{% endif %}{% endfor %}"""
    folder = shutil.copytree(folders["gemma4"], tmp_path / "model")
    (folder / "chat_template.jinja").write_text(text_after_results)
    chat = list(QUESTION)
    for name in "ab":
        call = {"id": name, "function": {"name": name, "arguments": "{}"}}
        chat.append({"role": "assistant", "content": f"Try {name}.", "tool_calls": [call]})
        chat.append({"role": "tool", "tool_call_id": name, "content": f"{name} ran"})
    assert prompt_of(folder)(chat).text.endswith("<|turn>Try a.a[a ran]<|turn>Try b.b[b ran]")


@pytest.fixture(scope="module", params=FORMATS)
def live(request, folders):
    reasoning, calls = PARSER_FLAGS[request.param]
    flags = "--reasoning-parser", reasoning, "--tool-call-parser", calls
    with serving(folders[request.param], *flags, "--max-model-len", 1024) as server:
        yield server


def ask(server, messages, stream=False, **options):
    options = {"model": "", "tools": TOOLS, "temperature": 0, "max_tokens": 200} | options
    if not stream:
        return server.client.chat.completions.create(messages=messages, **options).choices[0]
    chunks = server.client.chat.completions.create(messages=messages, stream=True, **options)
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_makes_a_tool_round_trip(live, stream):
    first = ask(live, QUESTION, stream, reasoning_effort="high")
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("note", ARGUMENTS)
    assert (first.message.reasoning, first.finish_reason) == ("Hm, yes.", "tool_calls")
    assert not first.message.content
    result = {"role": "tool", "tool_call_id": call.id, "content": "Saved"}
    chat = [*QUESTION, first.message.to_dict(), result]
    second = ask(live, chat, stream, reasoning_effort="none")
    assert (second.message.content, second.finish_reason) == ("Noted.", "stop")
    tokens = live.post("/tokenize", messages=chat, preserve_thinking=True)["tokens"]
    prompt = live.post("/detokenize", tokens=tokens)["prompt"]
    assert all(text in prompt for text in ("Hm, yes.", "007\n", "Saved"))


@pytest.mark.slow
def test_the_responses_api_gives_reasoning_and_a_call(live):
    tools, effort = [NOTE | {"type": "function"}], {"effort": "max"}
    reply = live.client.responses.create(
        model="", input="Note it.", tools=tools, reasoning=effort, temperature=0
    )
    assert [item.type for item in reply.output] == ["reasoning", "function_call"]
    assert json.loads(reply.output[1].arguments) == ARGUMENTS


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_strict_schema_overrules_the_model_after_the_reasonings_budget(live, choice):
    strict = NOTE | {"strict": True, "parameters": closed_object("text", text={"enum": ["x"]})}
    options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "high"}
    tools, budget = [{"type": "function", "function": strict}], {"thinking_token_budget": 0}
    message = ask(live, QUESTION, tools=tools, extra_body=budget, **options).message
    assert json.loads(message.tool_calls[0].function.arguments) == {"text": "x"}
