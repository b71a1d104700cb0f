import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

HOSTILE = "\"'><img src=//127.0.0.1:9/a id=evil></pre></style></svg><script>x</script>{{7*7}}[b]差评" + "W" * 150
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def report(project, *arguments):
    project("report", "-o", str(path := project.folder / "report.html"), *arguments)
    return path.read_text()


def test_users_text_stays_text_in_a_browser_and_fits_a_phone(project):
    if not (chromium := shutil.which("chromium")):
        assert "CI" not in os.environ
        pytest.skip("needs chromium")
    words = HOSTILE.replace("'", "''")
    spec = (project.folder / "pipeline.yaml").read_text()
    project.write("pipeline.yaml", spec.replace("Measure,", f"Quote, words: '{words}',"))
    changes = [f"--set=name='{words[:60]}'"]
    project("run", *changes)
    project.write("data/<img id=evil src=x>.txt", "new")
    report(project, *changes)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        page, requests = browser.new_page(viewport={"width": 360, "height": 700}, bypass_csp=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (project.folder / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert page.locator("#evil, script, a:not([href^='#'])").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [770]
        assert page.locator(".verdict").inner_text() == page.locator("td .red").inner_text() == HOSTILE
        assert "<img id=evil src=x>.txt" in page.locator("#stage-text .warning").inner_text()
        assert page.locator("#results b").all_inner_texts() == ["0.900", "0.800", "+0.100"]
        assert page.locator("#rows .fate b").all_inner_texts() == ["3", "3", "1"]
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_unmade_stale_and_failed_stages_are_marked_and_no_credential_shows(project):
    assert report(project).count('class="not-made"') == 3
    project("run")
    assert "Not up to date" not in report(project)
    page = report(project, "--set", "loud.marks=2")
    assert "marks 1 -&gt; 2" in page
    assert page.count('class="stale') == 2
    project.write(
        "pipeline.yaml", "stages: {model: {uses: toy.py:Train}, text: {uses: toy.py:Read, sources: [{path: a}]}}"
    )
    project.write("fail", "")
    project("run", "model", status=2)
    page = report(project, "--set", "text.sources.0.column=s3://me:hunter2@bucket")
    assert 'class="failed"' in page
    assert "told to fail" in page
    assert "s3://***@bucket" in page


def test_a_report_replaces_only_a_report(project):
    assert "not an earlier report" in project.refusal("report", "-o", str(project.folder / "data/a.txt"))
