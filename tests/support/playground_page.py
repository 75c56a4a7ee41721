"""Drives the playground in a browser."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from chats import picture, saved

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NEEDS_CHROMIUM = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH"),
]
SCREENSHOTS = Path(__file__).parents[2] / "build/playground"
KEY = "open-sesame"
REASONING = ["Let me", " <i>look</i>."]
MARKUP = ['<img src=x onerror="document.title=1">', "<script>document.title=2</script>", " 橋"]
PHOTO = saved(picture(320, 192))

# Answers the next chat with these pieces, a few in each frame, and then waits for `finish()`.
STREAM = """(pieces) => {
    const real = fetch;
    const event = (content) => `data: ${JSON.stringify({ choices: [{ delta: { content } }] })}\\n`;
    async function start(stream) {
        for (const [n, piece] of pieces.entries()) {
            stream.enqueue(event(piece));
            if (n % 8 === 0) await new Promise(requestAnimationFrame);
        }
        window.finish = () => stream.enqueue("data: [DONE]\\n");
    }
    const body = () => new ReadableStream({ start }).pipeThrough(new TextEncoderStream());
    window.fetch = async (path, options) =>
        path.endsWith("completions") ? new Response(body()) : real(path, options);
}"""
STORED_FILES = """() => new Promise((resolve) => {
    indexedDB.open("vlm-server").onsuccess = ({ target: { result } }) => {
        const counting = result.transaction("files").objectStore("files").count();
        counting.onsuccess = () => resolve(counting.result);
    };
})"""
# Attaches a PNG file with a "drop" or a "paste" event.
DELIVER = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
    const [Kind, key] = kind === "drop" ? [DragEvent, "dataTransfer"] : [ClipboardEvent, "clipboardData"];
    document.activeElement.dispatchEvent(new Kind(kind, { [key]: data, bubbles: true }));
}"""  # noqa: E501


def give_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{key}\n")


def upload(page, files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach").press("Enter")
    chooser.value.set_files([{"name": n, "mimeType": "", "buffer": b} for n, b in files.items()])


def ask(page, question):
    """Types a question wherever the focus is, and returns the messages that were sent."""
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.type(f"{question}\n")
    return sent.value.post_data_json["messages"]


def finished(page, turns=1):
    expect(page.locator('article[aria-busy="false"]')).to_have_count(turns)
    return page.locator("article").last


def answered(page, answer, turns=1):
    """Asks a question, whose answer is this text in place of the model's."""
    chunk = json.dumps({"choices": [{"delta": {"content": answer}}]})
    body = f"data: {chunk}\n\ndata: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body), times=1)
    ask(page, "What?")
    return finished(page, turns)


def answer_endlessly(route):
    route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})


def set_option(page, label, value):
    page.get_by_role("button", name="Options").click()
    page.get_by_label(label).fill(value)
    page.keyboard.press("Escape")
    page.get_by_label("Question").focus()


def outlines(turn, count):
    """Gives each box's left, top, right and bottom, as fractions of the picture on the screen."""
    expect(turn.locator(".box")).to_have_count(count)
    turn.locator(".picture img").evaluate("image => image.decode()")
    return turn.evaluate("""(turn) => {
        const { x, y, width, height } = turn.querySelector(".picture img").getBoundingClientRect();
        return [...turn.querySelectorAll(".box")].map((box) => box.getBoundingClientRect()).map(
            (box) => [box.left - x, box.top - y, box.right - x, box.bottom - y].map(
                (side, n) => Math.round(100 * side / (n % 2 ? height : width)) / 100));
    }""")
