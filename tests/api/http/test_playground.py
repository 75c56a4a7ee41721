"""The playground's routes. The tests in playground/ drive its page in a browser."""

import base64
import io
import json
import random
import re
import urllib.request

import pytest
from PIL import Image

from chats import document, picture, user
from files import pdf
from vlm_server.api.http import markdown
from vlm_server.api.http.playground import STATIC
from vlm_server.types.errors import RequestError

LINES = [
    *("", "", "", "Some *words*", "# Title", "===", "---", "1. one", "2. two", "- item"),
    *("  - inner", "    indented", "> quoted", "```", "| a | b |", "|---|--:|", "|---|---|x"),
]


def element(tag, *children, **attributes):
    return {"tag": tag, "children": list(children), **attributes}


def blocks(reply):
    return reply["settled"] + reply["open"]


def test_the_page_has_all_that_it_needs_from_the_server(server):
    with urllib.request.urlopen(server.url) as response:
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]
        names = set(re.findall(r'(?:src|href)="([^"]*)"', response.read().decode()))
    for script in STATIC.glob("*.js"):
        names |= {f"playground/{name}" for name in re.findall(r'"\./(.*)"', script.read_text())}
    assert len(names) == len(list(STATIC.iterdir())) - 1
    assert {server.raw(f"/{name}")[0] for name in names} == {200}
    assert server.raw("/playground/..%2Fapp.py")[0] == server.raw("/playground/app.py")[0] == 404


def test_the_accounting_is_what_a_chat_is_charged(server):
    messages = [user("Compare", picture(320, 192), document(pdf("A", "B", size=(64, 96))))]
    photo, *pages = media = server.post("/tokenize/media", messages=messages)["media"]
    assert (photo["param"], photo["resized"]) == ("messages[0].content[1]", [320, 192])
    assert (photo["patches"], photo["tokens"], photo["prefill_buckets"]) == (240, 60, [64])
    assert len(pages) == 2
    charged = server.chat(messages).usage.prompt_tokens_details.image_tokens
    assert sum(entry["tokens"] for entry in media) == charged


def test_a_preview_shows_the_chosen_page_whole(server):
    pages = [Image.new("RGB", (100, 200), "red"), Image.new("RGB", (2000, 1000), "blue")]
    pages[0].save(file := io.BytesIO(), "PDF", save_all=True, append_images=pages[1:])
    messages = [user(document(file.getvalue()))]
    first, second = server.post("/tokenize/media", messages=messages, preview=1)["media"]
    image = Image.open(io.BytesIO(base64.b64decode(second["preview"].partition(",")[2])))
    assert image.size == (1280, 640)
    assert image.getpixel((640, 320)) == pytest.approx((0, 0, 255), abs=8)
    assert "preview" not in first
    assert first["bbox_2d_scale"] == [1000, 1000]
    status, reply = server.raw(
        "/tokenize/media", json.dumps({"messages": messages, "preview": 2}).encode()
    )
    assert (status, json.loads(reply)["error"]["param"]) == (400, "preview")


def test_markdown_becomes_elements_but_html_links_and_images_stay_text(server):
    inert = "<b>x</b> ![a](http://a.invalid/a.png) [b](javascript:b) <http://c.invalid>"
    text = f"3. **A**\n\n|`b`|\n|-:|\n\n{inert}\n\n[1]: http://d.invalid"
    assert blocks(server.post("/playground/markdown", text=text)) == [
        element("ol", element("li", element("strong", "A")), start=3),
        element(
            "table",
            element("thead", element("tr", element("th", element("code", "b"), align="right"))),
        ),
        element("p", inert),
        element("p", "[1]: http://d.invalid"),
    ]
    assert "/playground/markdown" not in json.loads(server.raw("/openapi.json")[1])["paths"]


@pytest.mark.parametrize("margin", ["", "> "])
def test_a_row_that_is_wider_than_its_header_keeps_its_cells(margin):
    lines = "| Item | Price |", "|-|-|", "| Tea | 2 | *7* | a\\|b |", "Milk | 1"
    (table,) = blocks(markdown.MarkdownParser().parse("\n".join(margin + n for n in lines)))
    _, body = (table["children"][0] if margin else table)["children"]
    wide, usual = ("Tea", "2", element("em", "7"), "a|b"), ("Milk", "1")
    assert body["children"] == [
        element("tr", *(element("td", cell) for cell in row)) for row in (wide, usual)
    ]


def test_markdown_that_is_parsed_as_it_streams_equals_the_whole():
    parser, rng, skipped = markdown.MarkdownParser(), random.Random(0), 0
    for _ in range(150):
        text = "\n".join(rng.choices(LINES, k=14)).rstrip()
        settled, start = [], 0
        for end in [*sorted(rng.sample(range(len(text)), 12)), len(text)]:
            reply = parser.parse(rest := text[start:end].rstrip())
            settled += reply["settled"]
            start += sum(map(len, rest.splitlines(True)[: reply["settled_lines"]]))
        assert settled + reply["open"] == blocks(parser.parse(text)), text
        skipped += start / len(text)
    assert skipped > 150 / 3


@pytest.mark.parametrize(
    "text",
    [("|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200 + "\n") * 150, "*a " * 60_000],
    ids=["cells", "emphasis"],
)
def test_markdown_that_is_too_much_work_is_refused(text, monkeypatch):
    monkeypatch.setattr(markdown, "MAX_SECONDS", 0.01)
    with pytest.raises(RequestError, match="too long"):
        markdown.MarkdownParser().parse(text)


def test_deep_emphasis_does_not_overflow_the_stack(server):
    reply = server.post("/playground/markdown", text="*" * 4000 + "deep" + "*" * 4000)
    assert "deep" in json.dumps(reply)
