"""The web page, in a real headless Chromium. It skips without one on the PATH."""

import shutil

import pytest
from serving import MARKUP, ODD_KIND, ODD_NAME, client, running, served  # noqa: F401

# ruff: noqa: F811
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

_DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "照片.png", {type: "image/png"}));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


@pytest.fixture(scope="module")
def tab():
    if not (path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)):
        pytest.skip("no Chromium")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
        yield driver.chromium.launch(executable_path=path, args=flags).new_page()


@pytest.fixture
def page(tab):
    """No script may fail, break the policy, or open a dialog."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "dialog": lambda dialog: (faults.append(dialog), dialog.dismiss()),
        "console": lambda line: "Failed to load resource" in line.text or faults.append(line.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults


def choose(page, mode):
    page.locator("nav button", has_text=mode).dispatch_event("click")


def test_a_dropped_photo_is_asked_about_grounded_captioned_and_classified(page, client, served):
    photo, run = served["photos"][0], served["mixed"]
    expected = run.predict(image=photo, text="这是什么颜色?", task="vqa")
    page.goto(client.service.url)
    page.get_by_label("Question").fill("这是什么颜色?")
    page.evaluate(_DROP, list(photo.read_bytes()))
    expect(page.locator("#answer")).to_have_text(expected["answer"])
    assert float(page.locator("progress").first.get_attribute("value")) == pytest.approx(
        expected["confidence"], abs=1e-4
    )
    page.locator(".words button", has_text="颜色").click()
    expect(page.locator("#drawn")).to_have_js_property("naturalWidth", 800)

    choose(page, "Ground")
    page.get_by_label("What to find").fill("a red circle")
    with page.expect_response("**/draw") as drawn:
        page.keyboard.press("Enter")
    assert drawn.value.ok
    expect(page.locator(".words [aria-pressed=true]")).to_have_text("a red circle")
    expect(page.locator("#drawn")).to_have_js_property("naturalWidth", 800)

    choose(page, "Caption")
    page.locator("#go").click()
    expect(page.locator("#answer")).to_have_text(run.predict(image=photo, task="generate")["output"])

    choose(page, "Classify")
    page.get_by_label("Labels").fill(f"猫，{MARKUP}")
    page.keyboard.press("Enter")
    expect(page.locator(".bars li")).to_have_count(2)
    assert set(page.locator(".bars li > :first-child").all_inner_texts()) == {"猫", MARKUP}
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": b"no photo"})
    expect(page.locator("#result .error")).to_contain_text("not an image")


def test_a_gallery_is_searched_behind_a_token_and_its_names_stay_text(page, served):
    with running(served["gallery"], token="right") as client:
        page.goto(client.service.url)
        for token in ("wrong", "right"):
            page.get_by_label("token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator("#trouble")).to_be_visible(visible=token == "wrong")
        expect(page.locator(".gallery li")).to_have_count(7)
        page.get_by_label("Find photos like 00002.png").click()
        expect(page.locator(".gallery p:has(b)").first).to_have_text("00002.png1.000")
        page.get_by_label("Column", exact=True).select_option("kind")
        page.get_by_label("Value", exact=True).fill(ODD_KIND)
        page.keyboard.press("Enter")
        expect(page.locator(".gallery .name")).to_have_text([ODD_NAME])
        expect(page.locator(".gallery img")).to_have_js_property("naturalWidth", 96)
