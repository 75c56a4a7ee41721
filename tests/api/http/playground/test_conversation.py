"""Attaching files, sending and stopping, and the options."""

import re

import pytest
from playwright.sync_api import expect

from chats import picture, saved
from files import numbered_frame, pdf, video_file
from live import wait_for
from playground_page import (
    DELIVER,
    MARKUP,
    NEEDS_CHROMIUM,
    PHOTO,
    REASONING,
    SCREENSHOTS,
    answer_endlessly,
    ask,
    finished,
    set_option,
    upload,
)

pytestmark = NEEDS_CHROMIUM


def test_an_upload_is_counted_and_answered_and_markup_stays_text(page):
    upload(page, {"<u>photo.png": PHOTO})
    cost = page.locator(".cost")
    expect(cost.locator("summary")).to_have_text("60 tokens")
    expect(cost.get_by_text("Prefill buckets 64, 6% padding")).to_be_hidden()
    cost.locator("summary").click()
    expect(cost.get_by_text("Prefill buckets 64, 6% padding")).to_be_visible()
    page.get_by_label("Question").focus()
    ask(page, "<b>What</b> is this?")
    turn = finished(page)
    expect(turn.locator(".answer p")).to_have_text("".join(MARKUP))
    expect(turn.locator(".speed")).to_contain_text(re.compile(r"First token in \d.*\(60 image"))
    expect(turn.locator(".reasoning p")).to_be_hidden()
    turn.get_by_text(re.compile(r"Thought for \d tokens")).click()
    expect(turn.get_by_text("".join(REASONING))).to_be_in_viewport(ratio=1)
    texts = page.locator(":is(.answer p, .question, .name, .reasoning p, #model) > :not(.plain)")
    assert texts.count() == 0
    assert turn.locator(".preview img").evaluate("image => image.naturalWidth") == 320


def test_a_follow_up_carries_the_chat_and_a_new_chat_does_not(page):
    for kind in "drop", "paste":
        page.evaluate(DELIVER, [kind, list(saved(picture(64, 64)))])
    expect(page.locator(".name")).to_have_text(["drop.png", "paste.png"])
    (first,) = ask(page, "One")
    assert [part["type"] for part in first["content"]] == ["image_url", "image_url", "text"]
    finished(page)
    assert ask(page, "Two")[:2] == [first, {"role": "assistant", "content": "".join(MARKUP)}]
    finished(page, 2)
    page.get_by_role("button", name="New chat").press("Enter")
    assert len(ask(page, "Three")) == 1
    finished(page)


@pytest.mark.parametrize("how", ["button", "escape"])
def test_an_answer_grows_until_it_is_stopped(page, host, how):
    def aborted():
        return host.metric("vllm:request_success_total", finished_reason="abort")

    page.route("**/chat/completions", answer_endlessly, times=1)
    before, answer = aborted(), page.locator(".answer")
    ask(page, "Go on")
    expect(answer).to_contain_text(MARKUP[0])
    so_far = answer.text_content()
    wait_for(lambda: len(answer.text_content()) > len(so_far), 30)
    stop = page.get_by_role("button", name="Stop")
    stop.click() if how == "button" else page.keyboard.press("Escape")
    expect(finished(page).locator(".speed")).to_contain_text("Stopped")
    wait_for(lambda: aborted() > before, 30)
    page.get_by_role("button", name="Plain text").click()
    kept = page.locator(".source").text_content()
    page.get_by_label("Question").focus()
    assert ask(page, "Why?")[1]["content"] == kept
    finished(page, 2)


def test_the_options_reach_the_model(page):
    upload(page, {"wide.png": saved(picture(320, 192))})
    page.get_by_role("button", name="Options").press("Enter")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Maximum tokens").fill("2")
    page.get_by_label("Low detail").check()
    page.screenshot(path=SCREENSHOTS / "options.png")
    page.get_by_role("button", name="Done").press("Enter")
    page.get_by_label("Question").focus()
    system, asked = ask(page, "What?")
    assert (system["content"], asked["content"][0]["image_url"]["detail"]) == ("Be brief.", "low")
    expect(finished(page).locator(".speed")).to_contain_text(re.compile("Cut off.* 2 out"))


def test_it_fits_the_narrowest_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    film = video_file([numbered_frame(number) for number in range(8)])
    upload(page, {f"{'long' * 20}.png": PHOTO, "a.pdf": pdf("A", "B"), "b.mp4": film})
    expect(page.locator(".cost")).to_contain_text(["tokens", "2 pages", "tokens"])
    ask(page, "w" * 80)
    finished(page)
    upload(page, {"next.png": PHOTO})
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    expect(page.locator(".speed")).to_be_in_viewport()


def test_a_double_click_sends_once_and_stops_once(page):
    held = []
    page.route("**/chat/completions", lambda route: held.append(route))
    page.keyboard.type("What?")
    page.get_by_role("button", name="Send").dblclick()
    page.wait_for_timeout(600)
    assert page.locator("#send").text_content() == "Stop"
    page.get_by_role("button", name="Stop").dblclick()
    page.wait_for_timeout(600)
    assert (page.get_by_label("Question").input_value(), len(held)) == ("What?", 1)


def test_escape_keeps_valid_options_and_drops_invalid_ones(page):
    set_option(page, "Maximum tokens", "3")
    set_option(page, "Maximum tokens", "-1")
    set_option(page, "Temperature", "9")
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.type("What?\n")
    body = sent.value.post_data_json
    assert (body["temperature"], body["max_tokens"], body["skip_special_tokens"]) == (0.2, 3, False)
    expect(page.get_by_label("Temperature")).to_have_value("0.2")
    finished(page)
