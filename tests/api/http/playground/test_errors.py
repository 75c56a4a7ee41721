"""A missing API key, refused requests, limits, and a server that cannot be reached."""

import pytest
from playwright.sync_api import expect

from playground_page import (
    KEY,
    NEEDS_CHROMIUM,
    PHOTO,
    SCREENSHOTS,
    answer_endlessly,
    answered,
    ask,
    finished,
    give_key,
    upload,
)

pytestmark = NEEDS_CHROMIUM


def test_the_key_is_asked_for_until_it_is_right_and_then_kept(locked_page):
    give_key(locked_page, "wrong")
    expect(locked_page.get_by_text("That key was refused.")).to_be_visible()
    locked_page.screenshot(path=SCREENSHOTS / "key.png")
    give_key(locked_page, KEY)
    expect(locked_page.locator("#model")).not_to_be_empty()
    locked_page.reload()
    expect(locked_page.locator("#model")).to_have_text("<b>tiny</b>")


def test_a_question_asks_again_for_a_key_that_was_not_given(locked_page):
    expect(locked_page.get_by_label("API key")).to_be_focused()
    locked_page.keyboard.press("Escape")
    expect(locked_page.locator("#problem")).to_contain_text("needs an API key")
    locked_page.get_by_label("Question").focus()
    ask(locked_page, "What?")
    give_key(locked_page, KEY)
    finished(locked_page)
    expect(locked_page.locator("#problem")).to_be_hidden()


def test_a_refusal_is_shown_and_loses_nothing(page):
    upload(page, {"good.png": PHOTO, "bad.png": b"junk"})
    expect(page.locator(".refused")).to_contain_text("not an image")
    ask(page, "What?")
    expect(page.locator("#problem")).to_contain_text("bad.png: the data is not an image")
    expect(page.get_by_label("Question")).to_have_value("What?")
    page.screenshot(path=SCREENSHOTS / "refusal.png")
    page.get_by_role("button", name="Remove bad.png").press("Enter")
    expect(page.locator("#problem")).to_be_hidden()
    (message,) = ask(page, "")
    assert len(message["content"]) == 2
    finished(page)


def test_a_failure_before_or_within_a_stream_is_shown(page):
    page.route("**/v1/**", lambda route: route.abort())
    ask(page, "What?")
    expect(page.locator("#problem")).to_have_text("The server cannot be reached.")
    page.unroute("**/v1/**")
    expect(page.locator("#problem")).to_be_hidden()
    begun = 'data: {"choices": [{"delta": {"content": "It is"}}]}\n\n'
    endings = {"": "connection was lost", 'data: {"error": {"message": "<b>x"}}\n\n': "<b>x"}
    for turns, (ending, cause) in enumerate(endings.items(), 1):
        body = begun + ending
        page.route("**/chat/completions", lambda route, _, b=body: route.fulfill(body=b), times=1)
        ask(page, "?")
        expect(finished(page, turns).locator("> .problem")).to_contain_text(cause)


def test_it_recovers_when_the_server_is_back_with_another_model(page):
    page.route("**/*", lambda route: route.abort())
    upload(page, {"photo.png": PHOTO})
    expect(page.locator(".status")).to_have_text("Waiting for the server…")
    expect(page.locator("#model")).to_have_text("Not connected")
    turn = answered(page, "**Bold**")
    expect(turn.locator(".answer")).to_have_text("**Bold**")
    upload(page, {"next.png": PHOTO})
    expect(page.locator(".status").last).to_have_text("Waiting for the server…")
    page.unroute("**/*")
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "other"}]}))
    expect(page.locator("#model")).to_have_text("other")
    expect(page.locator(".cost summary")).to_have_text(["60 tokens"] * 2)
    expect(turn.locator("strong")).to_have_text("Bold")


@pytest.mark.parametrize("good", [3, 14])
def test_the_last_of_many_files_and_its_error_are_in_sight(page, good):
    upload(page, {f"{n}.png": PHOTO for n in range(good)} | {"bad.png": b"junk"})
    expect(page.locator(".cost:visible")).to_have_count(good)
    expect(page.locator(".refused")).to_be_in_viewport(ratio=0.98)
    expect(page.locator("#file-count")).to_have_text(f"{good + 1} files · Cannot use bad.png")


def test_the_servers_own_token_limit_is_not_called_a_full_context(page):
    def limited(route):
        fields = {"max_tokens": 2, "ignore_eos": True}
        route.continue_(post_data=route.request.post_data_json | fields)

    page.route("**/chat/completions", limited, times=1)
    ask(page, "What?")
    expect(finished(page).locator(".speed")).to_contain_text("Cut off at the server's token limit")
    expect(finished(page).locator("> .problem")).to_be_hidden()


def test_a_full_context_comes_with_advice(page, small):
    page.goto(small.url)
    problem = page.locator("#problem")
    page.get_by_label("Question").fill("word " * 300)
    ask(page, "")
    expect(problem).to_contain_text(
        "The question is too long for the model's context of 256 tokens. Shorten the text."
    )
    page.get_by_label("Question").fill("")
    expect(problem).to_be_hidden()
    page.route("**/chat/completions", answer_endlessly, times=1)
    ask(page, "Go on")
    expect(finished(page).locator("> .problem")).to_contain_text("Start a new chat to go on.")
    upload(page, {"photo.png": PHOTO})
    ask(page, "And this?")
    expect(problem).to_contain_text("Start a new chat, remove a file, or choose Low detail")
    expect(problem).not_to_contain_text("context_length_exceeded")
    page.get_by_role("button", name="New chat").click()
    upload(page, {"second.png": PHOTO, "third.png": PHOTO})
    ask(page, "")
    expect(problem).to_have_text(
        "This chat has 3 images, and the server takes at most 2. Remove a file."
    )
