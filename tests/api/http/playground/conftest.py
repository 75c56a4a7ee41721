"""Each test runs as a desktop and as a phone, and leaves a screenshot in build/playground/."""

import pytest
import transformers as hf
from playwright.sync_api import expect, sync_playwright

import checkpoints
from live import serving
from playground_page import CHROMIUM, KEY, MARKUP, REASONING, SCREENSHOTS, give_key
from qwen2_vl_models import write_model

SCREENS = {
    "desktop": {"viewport": {"width": 900, "height": 640}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    """A server with an API key, whose model always writes REASONING and then MARKUP."""
    folder = checkpoints.write_qwen(
        tmp_path_factory.mktemp("markup"),
        thinking=True,
        text={"max_position_embeddings": 32_768},
        script=[*REASONING, "\n</thi", "nk>\n\n", *MARKUP],
    )
    with serving(folder, "--served-model-name", "<b>tiny</b>", "--api-key", KEY) as one:
        yield one


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A Qwen2.5-VL with a short context, and no key."""
    tower = {"hidden_size": 64, "num_heads": 2, "intermediate_size": 64, "out_hidden_size": 128}
    tower |= {"depth": 1, "fullatt_block_indexes": [0]}
    model_class = hf.Qwen2_5_VLForConditionalGeneration
    folder = write_model(tmp_path_factory.mktemp("small"), model_class, tower)
    with serving(folder, "--max-model-len", 256, "--limit-mm-per-prompt", '{"image": 2}') as one:
        yield one


@pytest.fixture(scope="module")
def browser():
    """Its scope is one module, because Playwright's event loop would break later asyncio tests."""
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(params=SCREENS)
def locked_page(browser, host, request):
    context = browser.new_context(**SCREENS[request.param])
    page, faults, urls = context.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: urls.append(sent.url))
    # When the last route expires, Playwright turns interception off, and a request that starts at
    # that moment can hang. This route matches nothing, and keeps interception on.
    page.route("**/never-requested", lambda route: route.abort())
    page.goto(host.url)
    yield page
    page.screenshot(path=SCREENSHOTS / f"{request.node.name}.png")
    assert page.title() == "vlm-server"
    assert page.evaluate(
        "[document.body, ...document.body.children].every("
        "each => each.scrollWidth <= each.clientWidth)"
    )
    context.close()
    assert faults == []
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)
    assert not any(url.endswith(("/logo.png", "/terms")) for url in urls)


@pytest.fixture
def page(locked_page):
    give_key(locked_page, KEY)
    expect(locked_page.locator("#model")).to_have_text("<b>tiny</b>")
    return locked_page
