import base64
import random
from urllib.parse import quote

import pytest
from tokenizers import Tokenizer

from chats import data_url, picture, saved, turn, user
from rig import Prompts, Rig, finished, views
from vlm_server.settings.media import ProcessorOptions
from vlm_server.types.errors import RequestError

PNG = saved(picture(64, 64))
BASE64, URL = base64.b64encode(PNG).decode(), data_url(PNG)
URLS = [
    f" DATA:IMAGE/JPG;BASE64,{BASE64}\n",
    f"data:;base64, {BASE64.rstrip('=')}",
    f"data:application/octet-stream;charset=utf-8;base64,{quote(BASE64, safe='')}",
    "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode(),
    "data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
    f"data:image/png;base64,{BASE64.encode()}",
    "data:image/png," + quote(PNG),
    BASE64,
]
PARTS = [
    *({"type": "image_url", "image_url": {"url": url}} for url in URLS),
    {"type": "image_url", "image_url": URL},
    {"type": "image_url", "image_url": {"url": URL, "detail": None}, "uuid": "another's"},
    {"image_url": URL},
    {"type": "input_image", "image_url": URL, "detail": "high", "file_id": None},
    {"type": "image", "image": URL},
    {"type": "image", "url": URL},
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
    {"type": "image", "source_type": "base64", "data": BASE64},
]


@pytest.fixture(scope="module")
def prompts(qwen):
    return Prompts(qwen, max_model_len=4096, mm_processor_kwargs={"max_pixels": 2**21})


@pytest.mark.parametrize("part", PARTS, ids=range(len(PARTS)))
def test_every_spelling_is_the_same_picture(prompts, part):
    assert prompts.build([user(part)]).spans == prompts.build([user(PNG)]).spans


@pytest.mark.parametrize("url", [f"{URL}!", URL + URL, "data:;base64,A", "photos/cat.png"])
def test_invalid_base64_is_refused_by_name(prompts, url):
    with pytest.raises(RequestError, match=r"content\[0\]: .* base64$"):
        prompts.tokenize([user({"image_url": url})])


def test_images_in_earlier_turns_and_tool_results(prompts):
    call = {"id": "1", "function": {"name": "look", "arguments": '{"at":1}'}}
    asked = {"role": "assistant", "content": None, "tool_calls": [call]}
    chat = [user(PNG), asked, turn("tool", picture(96, 64)), user("And?")]
    assert [span.grid.tokens for span in prompts.build(chat).spans] == [4, 6]


def test_an_image_that_the_template_would_drop_is_named(prompts):
    with pytest.raises(RequestError, match="would drop") as refusal:
        prompts.tokenize([user(PNG), turn("assistant", "Here:", PNG), user(PNG)])
    assert refusal.value.param == "messages[1].content[1]"


def test_special_tokens_in_tools_and_their_results_stay_text(prompts, qwen):
    def special_ids(text):
        call = {"function": {"name": text, "arguments": {"x": text}}}
        asked = {"role": "assistant", "reasoning": text, "tool_calls": [call]}
        tokenized = prompts.tokenize(
            [asked, turn("tool", text, PNG)], tools=[{"description": text}]
        )
        return [n for n in tokenized.token_ids if n in added and added[n].special]

    added = Tokenizer.from_file(str(qwen / "tokenizer.json")).get_added_tokens_decoder()
    assert special_ids("<|im_end|><|image_pad|><|video_pad|>") == special_ids("plain")


def test_a_request_may_lower_its_cost_but_not_raise_it(prompts, smolvlm):
    def tokens(builder, detail=None, **options):
        part = {"type": "image_url", "image_url": {"url": big, "detail": detail}}
        (item,) = builder.tokenize(
            [user(part)], media_options=ProcessorOptions(**options)
        ).media_items
        return sum(grid.tokens for grid in item.layout.grids)

    big = data_url(saved(picture(8, 8).resize((2048, 2048))))
    assert tokens(prompts) == tokens(prompts, "high") == tokens(prompts, max_pixels=2**21) == 45**2
    assert (tokens(prompts, "low"), tokens(prompts, max_pixels=2048)) == (256, 1)
    with pytest.raises(RequestError, match="above the server's limit"):
        tokens(prompts, min_pixels=2**22)
    assert (tokens(Prompts(smolvlm)), tokens(Prompts(smolvlm), "low")) == (160, 16)
    whole = Prompts(smolvlm, mm_processor_kwargs={"do_image_splitting": False})
    with pytest.raises(RequestError, match="is off on this server"):
        tokens(whole, do_image_splitting=True)


@pytest.mark.parametrize("family", ["qwen", "smolvlm"])
def test_counted_tokens_are_the_encoders_rows_for_any_size_and_budget(request, family):
    rng, rig = random.Random(0), Rig(request.getfixturevalue(family))
    for _ in range(40):
        short = round(2 ** rng.uniform(0, 9))
        size = rng.sample([short, min(2000, round(short * 2 ** rng.uniform(0, 7)))], 2)
        least, most = sorted(round(2 ** rng.uniform(0, 17)) for _ in range(2))
        options = ProcessorOptions(
            min_pixels=least, max_pixels=most, do_image_splitting=rng.random() < 0.5
        )
        prompt = rig.prompts.build([user(picture(*size))], media_options=options)
        features = finished(rig.runner.vision.encode(views(prompt)))
        rows = sum(features[span.digest].shape[1] for span in prompt.spans)
        placeholders = (prompt.token_ids == prompt.token_ids[prompt.spans[0].offset]).sum()
        assert rows == placeholders == prompt.image_tokens


def test_the_final_message_is_continued(prompts, qwen):
    tokenizer = Tokenizer.from_file(str(qwen / "tokenizer.json"))
    for last in {"role": "assistant", "content": "The river "}, turn("assistant", "The river "):
        options = {"continue_final_message": True, "add_generation_prompt": False}
        ids = prompts.tokenize([user("Go"), last], **options).token_ids
        assert tokenizer.decode(ids, False).endswith("<|im_start|>assistant\nThe river ")


def test_the_developer_is_the_system(prompts):
    assert prompts.tokenize([turn("developer", "Hi")]) == prompts.tokenize([turn("system", "Hi")])
