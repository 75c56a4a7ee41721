"""Each test leaves a screenshot in build/playground/."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import checkpoints
from chats import picture, saved
from files import clip, numbered_frame, pdf
from live import serving, wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]
SCREENSHOTS = Path(__file__).parents[3] / "build/playground"
KEY = "open-sesame"
THOUGHT = ["Let me", " <i>look</i>."]
MARKUP = [
    '<img src=x onerror="document.title=1">',
    "<script>document.title=2</script>",
    " &amp; 橋",
]
PHOTO = saved(picture(320, 192))
DELIVER = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
    const [Kind, key] = kind === "drop" ? [DragEvent, "dataTransfer"] : [ClipboardEvent, "clipboardData"];
    document.activeElement.dispatchEvent(new Kind(kind, { [key]: data, bubbles: true }));
}"""  # noqa: E501


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Its every answer is the markup."""
    folder = checkpoints.write_qwen(
        tmp_path_factory.mktemp("markup"),
        thinking=True,
        text={"max_position_embeddings": 32_768},
        script=[*THOUGHT, "\n</thi", "nk>\n\n", *MARKUP],
    )
    with serving(folder, "--served-model-name", "<b>tiny</b>", "--api-key", KEY) as one:
        yield one


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def locked_page(browser, host, request):
    page, faults, urls = browser.new_page(viewport={"width": 900, "height": 640}), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: urls.append(sent.url))
    page.goto(host.url)
    yield page
    page.screenshot(path=SCREENSHOTS / f"{request.node.name}.png")
    assert page.title() == "vlm-server"
    page.close()
    assert faults == []
    assert all(url.startswith((host.url, "data:")) for url in urls)


@pytest.fixture
def page(locked_page):
    give_key(locked_page, KEY)
    expect(locked_page.locator("#model")).to_have_text("<b>tiny</b>")
    return locked_page


def give_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{key}\n")


def upload(page, files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach").press("Enter")
    chooser.value.set_files([{"name": n, "mimeType": "", "buffer": b} for n, b in files.items()])


def ask(page, question):
    """By keyboard, from wherever the focus is. Gives the messages that were sent."""
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.type(f"{question}\n")
    return sent.value.post_data_json["messages"]


def finished(page, turns=1):
    expect(page.locator('article[aria-busy="false"]')).to_have_count(turns)
    return page.locator("article").last


def test_the_key_is_asked_for_until_it_is_right_and_then_kept(locked_page):
    give_key(locked_page, "wrong")
    expect(locked_page.get_by_text("That key was refused.")).to_be_visible()
    locked_page.screenshot(path=SCREENSHOTS / "key.png")
    give_key(locked_page, KEY)
    expect(locked_page.locator("#model")).not_to_be_empty()
    locked_page.reload()
    expect(locked_page.locator("#model")).not_to_be_empty()


def test_an_upload_is_counted_and_answered_and_markup_stays_text(page):
    upload(page, {"<u>photo.png": PHOTO})
    cost = page.locator(".cost")
    expect(cost).to_contain_text("60 tokens from 240 patches")
    expect(cost).to_contain_text("Prefill buckets 64, 6% padding")
    ask(page, "<b>What</b> is this?")
    turn = finished(page)
    assert turn.locator(".answer").text_content() == "".join(MARKUP)
    expect(turn.locator(".speed")).to_contain_text(re.compile(r"First token in \d.*\(60 image"))
    expect(turn.locator(".reasoning p")).to_be_hidden()
    turn.locator("summary").press("Enter")
    expect(turn.get_by_text("".join(THOUGHT))).to_be_visible()
    assert page.locator(":is(.answer, .question, .name, .reasoning p, #model) > *").count() == 0
    assert turn.locator("img").evaluate("image => image.naturalWidth") == 320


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
    def endless(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    def aborted():
        return host.metric("vllm:request_success_total", finished_reason="abort")

    page.route("**/chat/completions", endless, times=1)
    before, answer = aborted(), page.locator(".answer")
    ask(page, "Go on")
    expect(answer).to_contain_text(MARKUP[0])
    so_far = answer.text_content()
    wait_for(lambda: len(answer.text_content()) > len(so_far), 30)
    stop = page.get_by_role("button", name="Stop")
    stop.click() if how == "button" else page.keyboard.press("Escape")
    expect(finished(page).locator(".speed")).to_contain_text("Stopped")
    wait_for(lambda: aborted() > before, 30)
    kept = answer.text_content()
    assert ask(page, "Why?")[1]["content"] == kept
    finished(page, 2)


def test_a_refusal_is_shown_and_loses_nothing(page):
    upload(page, {"good.png": PHOTO, "bad.png": b"junk"})
    expect(page.locator(".refused")).to_contain_text("not an image")
    ask(page, "What?")
    expect(page.locator("#problem")).to_contain_text("bad.png: the data is not an image")
    expect(page.get_by_label("Question")).to_have_value("What?")
    page.screenshot(path=SCREENSHOTS / "refusal.png")
    page.get_by_role("button", name="Remove bad.png").press("Enter")
    (message,) = ask(page, "")
    assert len(message["content"]) == 2
    finished(page)
    expect(page.locator("#problem")).to_be_hidden()


def test_a_failure_before_or_within_a_stream_is_shown(page):
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    ask(page, "What?")
    expect(page.locator("#problem")).to_have_text("The server cannot be reached.")
    begun = 'data: {"choices": [{"delta": {"content": "It is"}}]}\n\n'
    endings = {"": "connection was lost", 'data: {"error": {"message": "<b>x"}}\n\n': "<b>x"}
    for turns, (ending, cause) in enumerate(endings.items(), 1):
        body = begun + ending
        page.route("**/chat/completions", lambda route, _, b=body: route.fulfill(body=b), times=1)
        ask(page, "?")
        expect(finished(page, turns).locator(".problem")).to_contain_text(cause)


def test_the_options_reach_the_model(page):
    upload(page, {"wide.png": saved(picture(320, 192))})
    page.get_by_role("button", name="Options").press("Enter")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Most tokens").fill("2")
    page.get_by_label("Low detail").check()
    page.screenshot(path=SCREENSHOTS / "options.png")
    page.get_by_role("button", name="Done").press("Enter")
    page.get_by_label("Question").focus()
    system, asked = ask(page, "What?")
    assert (system["content"], asked["content"][0]["image_url"]["detail"]) == ("Be brief.", "low")
    expect(finished(page).locator(".speed")).to_contain_text(re.compile("Cut off.* 2 out"))


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    film = clip([numbered_frame(number) for number in range(8)])
    upload(page, {f"{'long' * 20}.png": PHOTO, "a.pdf": pdf("A", "B"), "b.mp4": film})
    expect(page.locator(".cost")).to_contain_text(["tokens", "2 pages", "tokens"])
    ask(page, "w" * 80)
    finished(page)
    upload(page, {"next.png": PHOTO})
    assert page.evaluate(
        "[document.body, ...document.body.children].every("
        "each => each.scrollWidth <= each.clientWidth)"
    )
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    expect(page.locator(".speed")).to_be_in_viewport()
