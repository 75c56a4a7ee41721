import operator
from functools import partial

import pytest

from chats import data_url, document, picture, saved, user
from files import pdf
from rig import Prompts
from vlm_server.prompt.media import pdf as reader
from vlm_server.types.errors import RequestError

pages = partial(reader.pages, call=operator.call)
LOCK = b"/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O(%b)/U(%b)>>" % ((b"x" * 32,) * 2)


def test_each_page_is_an_image(qwen):
    prompts, data = Prompts(qwen), pdf("One", "Two", "Three")
    ours = prompts.build([user("Read", document(data), picture(64, 64))])
    right = prompts.build(
        [user("Read", *(page.pixels() for page in pages(data, 9)), picture(64, 64))]
    )
    assert (ours.token_ids.tolist(), ours.spans) == (right.token_ids.tolist(), right.spans)
    assert len({span.digest for span in ours.spans}) == 4


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, (1224, 1584)), ({"rotate": 90}, (1584, 1224)), ({"size": (14400, 7200)}, (2560, 1280))],
)
def test_a_pages_size(options, size):
    (page,) = pages(pdf("One", **options), 1)
    assert page.size == page.pixels().size == size
    assert page.pixels().getpixel((0, 0)) == (255, 255, 255)


def test_every_spelling_is_the_same_document(qwen):
    prompts, data = Prompts(qwen), pdf("One", size=(200, 200))
    bare = data_url(data).partition(",")[2]
    for part in (
        {"type": "file", "file": {"file_data": bare}},
        {"type": "input_file", "filename": "a.pdf", "file_data": data_url(data)},
        {"type": "input_file", "file_url": data_url(data)},
        {"type": "document", "source": {"type": "base64", "data": bare}},
    ):
        assert prompts.build([user(part)]).spans == prompts.build([user(document(data))]).spans


def test_what_was_typed_into_a_form_is_shown():
    field = b"9 0 obj\n<</Subtype/Widget/FT/Tx/T(name)/V(Ada)/F 4/Rect[9 9 300 90]>>\nendobj\n"
    form = b"/AcroForm<</Fields[9 0 R]/NeedAppearances true/DA(/Helv 40 Tf 0 g)>>"
    data = pdf("").replace(b"/Catalog", b"/Catalog" + form).replace(b"trailer", field + b"trailer")
    (page,) = pages(data.replace(b"/Parent", b"/Annots[9 0 R]/Parent"), 1)
    assert page.pixels().convert("L").getextrema() == (0, 255)


def test_the_bytes_decide_what_a_file_is(qwen):
    prompts, png = Prompts(qwen), saved(picture(64, 64))
    for data in png, pdf("One"):
        assert prompts.build([user(document(data))]).spans == prompts.build([user(data)]).spans


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([document(pdf(*"abc")), picture(9, 9)], "3 pages, and at most 2 more"),
        ([document(b"%PDF-1.7 and no more")], "the file cannot be read"),
        ([document(pdf("One").replace(b"trailer<<", b"trailer<<" + LOCK))], "password"),
        ([document(b"A letter")], "the file is no PDF"),
        ([{"type": "file", "file": {"file_id": "file-1"}}], "ids are not looked up"),
    ],
)
def test_refusals(qwen, parts, cause):
    with pytest.raises(RequestError, match=rf"content\[0\]: .*{cause}"):
        Prompts(qwen, limit_mm_per_prompt={"image": 3}).draft([user(*parts)])
