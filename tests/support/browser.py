from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.servers import require_program

expect.set_options(timeout=60_000)
PHONE = {"viewport": {"width": 390, "height": 800}}
MAX_TAB_PRESSES = 200


@contextmanager
def open_page(url, path="", **options):
    """Yield a page at `url + path`, then assert that it stayed under `url` and raised no error."""
    requests = []
    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"))
        page = browser.new_page(**options)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url + path)
        yield page
        browser.close()
    assert all(request.startswith(url) for request in requests)
    assert not errors


def tab_to(page, locator):
    """Press Tab, or Shift+Tab if the focus is past `locator`, until `locator` has the focus."""
    expect(locator).to_be_visible()
    for _ in range(MAX_TAB_PRESSES):
        key = locator.evaluate("""(node) => {
            const position = node.compareDocumentPosition(document.activeElement);
            return position && (position & Node.DOCUMENT_POSITION_FOLLOWING ? "Shift+Tab" : "Tab");
        }""")
        if not key:
            return
        page.keyboard.press(key)
    raise AssertionError(f"{MAX_TAB_PRESSES} presses of Tab did not focus {locator}.")


def assert_fits_viewport(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
