"""Answers are formatted as Markdown."""

import re

from playwright.sync_api import expect

from live import wait_for
from playground_page import NEEDS_CHROMIUM, STREAM, answered, finished

pytestmark = NEEDS_CHROMIUM
MARKDOWN = """## Receipt

| Item | Description | Quantity | Unit price | Discount | Total |
| --- | --- | --: | --: | --: | --: |
| **Espresso** | Double, to take away | 2 | 3.20 | 0.00 | 6.40 |
| Croissant | Almond | 1 | 4.10 | 0.50 | 3.60 |

3. Paid by `card`
4. ![logo](/logo.png) [terms](/terms) <b>net</b>

```python
total = 6.40 + 3.60
```"""


def test_markdown_is_formatted_but_loads_nothing_and_is_copied_as_written(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    turn = answered(page, MARKDOWN)
    expect(turn.get_by_role("heading", name="Receipt")).to_be_visible()
    expect(turn.get_by_role("row")).to_have_count(3)
    expect(turn.get_by_role("cell", name="6.40")).to_have_css("text-align", "right")
    expect(turn.locator("ol[start='3'] li").last).to_have_text(MARKDOWN.splitlines()[8][3:])
    expect(turn.locator(".answer pre")).to_have_text("total = 6.40 + 3.60")
    assert turn.locator(".answer :is(a, img, b)").count() == 0
    turn.get_by_role("button", name="Copy").click()
    expect(turn.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == MARKDOWN

    # A page that comes over plain HTTP from another machine has no navigator.clipboard.
    page.evaluate("window.board = navigator.clipboard; board.writeText('')")
    page.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined })")
    turn.locator(".copy").click()
    assert page.evaluate("board.readText()") == MARKDOWN


def test_a_long_answer_is_formatted_as_it_streams_without_being_sent_again(page):
    text, sent = "\n\n".join([MARKDOWN.replace("Receipt", "Receipt 🧾")] * 25), []
    page.on("request", lambda one: "/markdown" in one.url and sent.append(one.post_data_json))
    page.evaluate(STREAM, re.findall(r".{1,4}", text, re.DOTALL))
    page.keyboard.type("What?\n")
    expect(page.locator("table")).to_have_count(25)
    wait_for(lambda: page.evaluate("Boolean(window.finish)"), 30)
    page.evaluate("finish()")
    answer = finished(page).locator(".answer")
    expect(answer.locator(".plain")).to_be_empty()
    assert len(sent) > 2
    assert sum(len(each["text"]) for each in sent) < 3 * len(text)
    streamed = answer.inner_html()
    page.reload()
    expect(page.locator("table")).to_have_count(25)
    assert answer.inner_html() == streamed


def test_a_parse_request_that_is_never_answered_is_sent_again(page):
    page.evaluate("""() => {
        const timeout = AbortSignal.timeout.bind(AbortSignal);
        AbortSignal.timeout = (milliseconds) => timeout(milliseconds / 10);
    }""")
    unanswered = []
    page.route("**/markdown", lambda route: unanswered.append(route), times=1)
    turn = answered(page, "**Bold**")
    expect(turn.locator("strong")).to_have_text("Bold")
    assert len(unanswered) == 1
