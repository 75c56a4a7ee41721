"""Whatever the chat template, each text and call reaches the prompt or is refused."""

import shutil

import pytest
from tokenizers import Tokenizer

from chats import data_url, picture, saved, turn, user
from rig import Prompts
from vlm_server.types.errors import RequestError

URL = data_url(saved(picture(64, 64)))
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
TEXT = (
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}"
)
EVERY_TURN = "{% for m in messages %}[{{ m.role }}]" + TEXT + "{% endfor %}"
FIRST_SYSTEM_ONLY = EVERY_TURN.replace(
    "in messages", "in messages if m.role != 'system' or m is sameas messages[0]"
)
RAISES_ON_A_LATER_SYSTEM = EVERY_TURN.replace(
    "[{{", "{% if m.role == 'system' and not loop.first %}{{ raise_exception('') }}{% endif %}[{{"
)
FIRST_PART_ONLY = EVERY_TURN.replace("part in m.content", "part in m.content[:1]")
LAST_TURN_ONLY = EVERY_TURN.replace("m in messages", "m in messages[-1:]")
NO_SYSTEM = EVERY_TURN.replace("in messages", "in messages if m.role != 'system'")
CUTS_AT_THINK = EVERY_TURN.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")
NAMES_OF_CALLS = EVERY_TURN.replace(
    "[{{", "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}[{{"
)
# As Llama's: the key alone marks a call, and a system's or a tool's content is printed whole.
LIKE_LLAMA = (
    "{% for m in messages %}[{{ m.role }}]{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}"
    "{{ m.tool_calls[0].function | tojson }}"
    "{% elif m.role == 'system' %}{{ m.content | trim }}"
    "{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}"
    + TEXT
    + "{% endif %}{% endfor %}"
)
SYSTEMS = [turn("system", "One."), turn("developer", "Two."), user("Hi"), turn("system", "Three.")]


@pytest.fixture
def rendered(qwen3, tmp_path):
    def render(template, messages):
        folder = shutil.copytree(qwen3, tmp_path / "model", dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(template)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        return tokenizer.decode(Prompts(folder).tokenize(messages).token_ids)

    return render


@pytest.fixture(scope="module")
def prompts(qwen):
    return Prompts(qwen)


@pytest.mark.parametrize("template", [FIRST_SYSTEM_ONLY, RAISES_ON_A_LATER_SYSTEM], ids=range(2))
def test_system_messages_are_merged_where_the_template_takes_one(rendered, template):
    assert rendered(template, SYSTEMS) == "[system]One.\n\nTwo.\n\nThree.[user]Hi"
    assert rendered(template, SYSTEMS[2:]) == "[system]Three.[user]Hi"


def test_system_messages_stay_in_place_where_the_template_shows_them(rendered):
    assert rendered(EVERY_TURN, SYSTEMS) == "[system]One.[system]Two.[user]Hi[system]Three."


@pytest.mark.parametrize(
    ("template", "messages", "param"),
    [
        (
            CUTS_AT_THINK,
            [{"role": "assistant", "content": "A <think>B</think> C"}],
            "messages[0].content",
        ),
        (NO_SYSTEM, [user("Hi"), turn("system", "Hi")], "messages[1].content"),
        (FIRST_PART_ONLY, [user("Hi", "Hi")], "messages[0].content"),
        (LAST_TURN_ONLY, [user("Hi"), user("Hi")], "messages[0].content"),
        (EVERY_TURN, [{"role": "assistant", "tool_calls": [CALL]}], "messages[0].tool_calls[0]"),
        (
            NAMES_OF_CALLS,
            [{"role": "assistant", "tool_calls": [CALL]}],
            "messages[0].tool_calls[0]",
        ),
        (LIKE_LLAMA, [turn("assistant", "See") | {"tool_calls": [CALL]}], "messages[0].content"),
    ],
    ids=[
        "text before reasoning",
        "system",
        "second part",
        "earlier turn",
        "call",
        "arguments",
        "text beside a call",
    ],
)
def test_what_the_template_would_drop_is_refused(rendered, template, messages, param):
    with pytest.raises(RequestError, match="would drop") as refusal:
        rendered(template, messages)
    assert refusal.value.param == param


def test_reasoning_and_empty_text_may_be_dropped(rendered):
    chat = [turn("system", ""), turn("assistant", "Yes") | {"reasoning": "Hm"}]
    assert rendered(NO_SYSTEM, chat) == "[assistant]Yes"


def test_reasoning_in_the_text_may_be_dropped(rendered):
    chat = [{"role": "assistant", "content": "<think>Hm</think>Yes"}]
    assert rendered(CUTS_AT_THINK, chat) == "[assistant]Yes"


def test_a_calls_arguments_are_read_under_any_name_and_a_blank_call_is_none(rendered):
    call = {"function": {"name": "look", "args": {"at": 1}}}
    assert '"arguments": {"at": 1}' in rendered(
        LIKE_LLAMA, [{"role": "assistant", "tool_calls": [call]}]
    )
    blank = turn("assistant", "Hi") | {"function_call": {"name": "", "arguments": None}}
    assert rendered(LIKE_LLAMA, [blank]) == "[assistant]Hi"


@pytest.mark.parametrize("given", ['{"at": "cut', "[1]"])
def test_malformed_arguments_are_wrapped_only_for_a_template_that_needs_it(rendered, given):
    chat = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": given}}]}]
    by_key = "{% for k, v in call.function.arguments | items %}({{ k }}={{ v }}){% endfor %}"
    whole = "{{ call.function.arguments }}"
    for arguments, right in (by_key, f"(arguments={given})"), (whole, given):
        template = NAMES_OF_CALLS.replace("name }}", "name }}" + arguments)
        assert rendered(template, chat) == f"f{right}[assistant]"


def test_a_template_that_takes_one_part_renders_turns_after_the_question(rendered):
    check = "{{ raise_exception('one part') if m.content is not string and m.content[1:] }}[{{"
    chat = [user("Hi"), turn("assistant", "So")]
    assert rendered(EVERY_TURN.replace("[{{", check), chat) == "[user]Hi[assistant]So"


def test_a_parts_option_that_the_model_lacks_is_refused(smolvlm):
    with pytest.raises(RequestError, match="max_pixels is not supported by this model"):
        Prompts(smolvlm).tokenize([user({"image": URL, "max_pixels": 9999})])


def test_a_template_like_llamas_gets_each_role_in_its_form(rendered):
    chat = [
        turn("system", "Be brief."),
        turn("assistant", "Hello") | {"tool_calls": []},
        {"role": "assistant", "function_call": CALL["function"]},
        turn("tool", 'A "cat"'),
    ]
    assert rendered(LIKE_LLAMA, chat) == (
        '[system]Be brief.[assistant]Hello[assistant]{"name": "look", "arguments": {"at": 1}}'
        '[tool]"A \\"cat\\""'
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (user({"type": "text", "text": "Hi", "image_url": {"url": URL}}), ["Hi", {"image": URL}]),
        (user({"type": "image_url", "image_url": URL, "text": "Hi"}), [{"image": URL}, "Hi"]),
        (user({"image": URL, "text": "Hi"}), [{"image": URL}, "Hi"]),
        (user({"type": "text", "text": "Hi", "image_url": {"url": "", "detail": ""}}), ["Hi"]),
        (user({"type": "image_url", "text": "", "image_url": URL, "url": URL}), [{"image": URL}]),
        ({"role": "user", "content": "Hi", "images": [URL] * 2}, [*[{"image": URL}] * 2, "Hi"]),
        ({"role": "user", "content": "Hi", "images": [], "files": []}, ["Hi"]),
    ],
    ids=range(7),
)
def test_text_and_pictures_that_share_a_place_both_arrive(prompts, given, meant):
    assert prompts.tokenize([given]).token_ids == prompts.tokenize([user(*meant)]).token_ids


def test_an_assistants_refusal_is_its_text(prompts):
    refusal = {"role": "assistant", "content": None, "refusal": "No."}
    assert prompts.tokenize([refusal]) == prompts.tokenize([turn("assistant", "No.")])


@pytest.mark.parametrize(
    ("message", "param"),
    [
        (user("Hi") | {"image_url": URL}, "messages[0].image_url"),
        (turn("assistant", "The") | {"prefix": True}, "messages[0].prefix"),
        (
            user({"type": "text", "text": "Hi", "audio_url": URL}),
            "messages[0].content[0].audio_url",
        ),
        (user({"type": "text", "text": "Hi", "url": URL}), "messages[0].content[0]"),
        (user({"image": URL, "max_pixels": "many"}), "messages[0].content[0]"),
    ],
    ids=range(5),
)
def test_a_key_that_cannot_be_obeyed_is_refused(prompts, message, param):
    with pytest.raises(RequestError) as refusal:
        prompts.tokenize([message])
    assert refusal.value.param == param


def test_options_on_a_part_hold_for_that_part_alone(prompts):
    url = data_url(saved(picture(256, 256)))
    inside = {"type": "image_url", "image_url": {"url": url, "max_pixels": 96 * 96}}
    tokenized = prompts.tokenize(
        [user({"image": url, "max_pixels": 128 * 128}, inside, {"image": url})]
    )
    assert [item.layout.size[0] for item in tokenized.media_items] == [128, 96, 256]
