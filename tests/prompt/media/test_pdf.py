import pytest

from chats import document, picture, saved, user
from files import pdf
from rig import Prompts
from vlm_server.prompt.media.pdf import pages
from vlm_server.types.errors import RequestError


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


def test_the_bytes_decide_what_a_file_is(qwen):
    prompts, png = Prompts(qwen), saved(picture(64, 64))
    for data in png, pdf("One"):
        assert prompts.build([user(document(data))]).spans == prompts.build([user(data)]).spans


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([document(pdf(*"abc")), picture(9, 9)], "3 pages, and at most 2 more"),
        ([document(b"%PDF-1.7 and no more")], "the file cannot be read"),
        ([document(b"A letter")], "the file is no PDF"),
        ([{"type": "file", "file": {"file_id": "file-1"}}], "ids are not looked up"),
    ],
)
def test_refusals(qwen, parts, cause):
    with pytest.raises(RequestError, match=rf"content\[0\]: .*{cause}"):
        Prompts(qwen, limit_mm_per_prompt={"image": 3}).draft([user(*parts)])
