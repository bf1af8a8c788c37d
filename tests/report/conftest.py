import pytest

from tests.browser import launch_browser


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    """Open a report. Any request, dialog, script error or policy violation fails the test."""
    context = browser.new_context(offline=True, timezone_id="America/New_York")
    problems = []

    def open_report(report, evaluation=None, width=1280):
        path = tmp_path / "report.html"
        report.write(path, evaluation)
        local_prefixes = (
            path.as_uri(),
            "blob:",
        )  # Saving a chart as a picture goes through a blob.
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("request", lambda r: r.url.startswith(local_prefixes) or problems.append(r.url))
        page.on("console", lambda m: m.type != "error" or problems.append(m.text))
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri())
        if page.locator("#data").count():
            page.wait_for_selector("body[data-drawn]", timeout=60_000)
        return page

    yield open_report
    context.close()
    assert problems == []
