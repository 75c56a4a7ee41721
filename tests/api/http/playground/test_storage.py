"""What the browser stores, and what a reload keeps."""

import json

from playwright.sync_api import expect

from live import wait_for
from playground_page import (
    KEY,
    MARKUP,
    NEEDS_CHROMIUM,
    PHOTO,
    REASONING,
    STORED_FILES,
    STREAM,
    answered,
    ask,
    finished,
    give_key,
    set_option,
    upload,
)

pytestmark = NEEDS_CHROMIUM


def test_a_reload_keeps_everything_until_it_is_cleared(page):
    set_option(page, "System prompt", "Be brief.")
    upload(page, {"sent.png": PHOTO})
    first = ask(page, "One")
    speed = finished(page).locator(".speed").text_content()
    upload(page, {"unsent.png": PHOTO})
    page.keyboard.type("Two")
    wait_for(lambda: page.evaluate(STORED_FILES) == 2, 30)
    page.reload()
    expect(page.locator(".name")).to_have_text(["sent.png", "unsent.png"])
    expect(page.locator(".speed")).to_have_text(speed)
    expect(page.locator(".reasoning p")).to_have_text("".join(REASONING))
    page.get_by_label("Question").focus()
    *history, answer, second = ask(page, "")
    assert (history, answer["content"]) == (first, "".join(MARKUP))
    assert second["content"] == [first[1]["content"][0], {"type": "text", "text": "Two"}]
    finished(page, 2)

    page.get_by_role("button", name="New chat").click()
    wait_for(lambda: page.evaluate(STORED_FILES) == 0, 30)
    upload(page, {"last.png": PHOTO})
    wait_for(lambda: page.evaluate(STORED_FILES) == 1, 30)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Options").click()
    page.get_by_role("button", name="Clear stored data").click()
    expect(page.get_by_label("API key")).to_be_focused()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
    assert page.evaluate(STORED_FILES) == 0


def test_a_reload_keeps_an_answer_or_a_question_that_is_under_way(page):
    page.evaluate(STREAM, ["It is", " a"])
    page.keyboard.type("One\n")
    expect(page.locator(".answer")).to_have_text("It is a")
    page.reload()
    expect(finished(page).locator(".answer")).to_have_text("It is a")
    page.evaluate(STREAM, [])
    page.get_by_label("Question").focus()
    page.keyboard.type("Two\n")
    expect(page.locator("article")).to_have_count(2)
    page.reload()
    expect(page.get_by_label("Question")).to_have_value("Two")


def test_the_files_of_a_closed_tab_are_deleted_after_a_day(page, host):
    upload(page, {"private.png": PHOTO})
    wait_for(lambda: page.evaluate(STORED_FILES) == 1, 30)
    other = page.context.new_page()
    for hours, kept in (23, 1), (25, 0):
        other.add_init_script(f"Date.now = () => new Date().getTime() + {hours} * 3600e3")
        other.goto(host.url)
        expect(other.get_by_label("API key")).to_be_focused()
        assert other.evaluate(STORED_FILES) == kept
    other.close()
    page.reload()
    expect(page.locator(".refused")).to_contain_text("did not keep private.png")


def test_version_1_of_the_state_opens_and_a_later_one_is_left_alone(page):
    def reloaded_with(state):
        page.goto(f"{page.url}health")
        page.evaluate("text => sessionStorage['vlm-server.state'] = text", json.dumps(state))
        page.goto(page.url.removesuffix("health"))

    notes = {"reasoning": "Thought", "problem": "", "speed": "Quick"}
    turn = {"question": "Q", "files": [], "detail": "auto", "reasoning": "R", "answer": "*A*"}
    state = {"options": {"temperature": "0.7"}, "draft": {"question": "D", "files": []}}
    reloaded_with(state | {"version": 1, "turns": [turn | {"notes": notes}]})
    expect(page.locator(".answer em")).to_have_text("A")
    expect(page.get_by_label("Temperature")).to_have_value("0.7")
    expect(page.get_by_label("Question")).to_have_value("D")
    reloaded_with({"version": 2})
    expect(page.locator("#notice")).to_contain_text("cannot read")
    page.get_by_label("Question").fill("Hi")
    assert json.loads(page.evaluate("sessionStorage['vlm-server.state']")) == {"version": 2}


def test_a_full_storage_is_named_and_keeps_the_options(page):
    set_option(page, "Temperature", "0.7")
    page.evaluate("""() => {
        try { for (let n = 0; ; n++) sessionStorage[n] = "x".repeat(10_000); } catch {}
        sessionStorage.removeItem(0);
    }""")
    answered(page, "word " * 10_000)
    expect(page.locator("#notice")).to_contain_text("a reload will lose this conversation")
    page.reload()
    expect(page.get_by_label("Temperature")).to_have_value("0.7")


def test_it_works_where_storage_is_blocked(locked_page):
    locked_page.add_init_script("""for (const name of ["sessionStorage", "indexedDB"]) {
        Object.defineProperty(window, name, { get() { throw new DOMException("blocked"); } });
    }""")
    locked_page.reload()
    give_key(locked_page, KEY)
    upload(locked_page, {"photo.png": PHOTO})
    ask(locked_page, "What?")
    expect(finished(locked_page).locator(".speed")).to_contain_text("60 image")
    expect(locked_page.locator("#notice")).to_contain_text("full or blocked")
