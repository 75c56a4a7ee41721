"""An answer's bounding boxes are drawn on its picture."""

import json

from playwright.sync_api import expect

from chats import picture, saved
from files import pdf
from playground_page import NEEDS_CHROMIUM, PHOTO, answered, outlines, upload

pytestmark = NEEDS_CHROMIUM


def test_qwens_boxes_are_drawn_in_thousandths_also_after_a_follow_up_and_a_reload(page):
    upload(page, {"photo.png": PHOTO})
    answered(page, "Two things.")
    found = [
        {"bbox_2d": [100, 250, 500, 750], "label": "<b>cat"},
        {"label": "dog", "bbox_2d": [1200, 1000, 600, 0]},
    ]
    turn = answered(page, f'```json\n{json.dumps(found)[:-1]}, {{"bbox_2d": [1, 2', 2)
    wanted = [[0.1, 0.25, 0.5, 0.75], [0.6, 0, 1, 1]]
    assert outlines(turn, 2) == wanted
    expect(turn.locator(".box")).to_have_text(["<b>cat", "dog"])
    expect(page.locator(".boxes").first).to_be_hidden()
    page.reload()
    assert outlines(turn, 2) == wanted


def test_doclings_boxes_are_drawn_on_the_pages_of_a_pdf(page):
    upload(page, {"two.pdf": pdf("A", "B", size=(200, 300))})
    tags = (
        "<doctag><section_header_level_1><loc_50><loc_100><loc_250><loc_150>*A*"
        "</section_header_level_1><page_break><otsl><loc_0><loc_250><loc_500><loc_500></otsl>"
    )
    turn = answered(page, tags)
    assert outlines(turn, 1) == [[0.1, 0.2, 0.5, 0.3]]
    expect(turn.locator(".box")).to_have_text("section header")
    expect(turn.locator(".answer")).to_have_text(tags)
    turn.get_by_label("Boxes on").select_option("two.pdf, page 2")
    expect(turn.locator(".box")).to_have_text("table")
    assert outlines(turn, 1) == [[0, 0.5, 1, 1]]


def test_qwen2_5s_boxes_are_in_pixels_of_the_resized_picture(locked_page, small):
    locked_page.goto(small.url)
    upload(locked_page, {"square.png": saved(picture(500, 500))})  # the model sees 336 by 336
    turn = answered(locked_page, '[{"bbox_2d": [84, 168, 252, 336]}]')
    assert outlines(turn, 1) == [[0.25, 0.5, 0.75, 1]]
