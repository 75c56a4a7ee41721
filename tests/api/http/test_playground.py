"""What needs no browser. test_playground_in_chromium.py has the rest."""

import re
import urllib.request

from chats import document, picture, user
from files import pdf
from vlm_server.api.http.playground import STATIC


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
