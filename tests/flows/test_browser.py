"""`fvflow serve`'s UI and the report, in headless Chromium. FVFLOW_TEST_SCREENSHOTS names a folder for pictures."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from fastvideo_core.store.verify import verify_dataset
from tests.support.datasets import live_files, raw_rows
from tests.support.deployments import HOSTILE, clips_with_faults, fvflow_serve
from tests.support.processes import fvflow

pytestmark = pytest.mark.browser

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    chromium = os.environ.get("FVFLOW_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium, or name it in FVFLOW_TEST_CHROMIUM."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        requested = set()
        page.on("request", lambda request: requested.add(urlsplit(request.url).hostname))
        yield page
        browser.close()
    assert requested - {None} == {"127.0.0.1"}


def look(page, name, tmp_path):
    """Check that no user's text has become part of the page, and take a picture."""
    assert page.evaluate("window.hacked") is None
    assert page.locator("img[src=x], a[href=x], strong:text-is('bold'), b:has-text('empty')").count() == 0
    page.screenshot(path=Path(os.environ.get("FVFLOW_TEST_SCREENSHOTS", tmp_path), f"{name}.png"), full_page=True)


def test_retry_in_the_ui_redoes_only_the_failed_shard_and_a_caption_stays_text(page, head, tmp_path):
    out, refused = tmp_path / "out", {"3.mp4"}
    with (
        fvflow_serve(tmp_path, {"RAY_ADDRESS": head.address}) as server,
        clips_with_faults(tmp_path / "in", refused) as settings,
    ):
        first_ui = server.url.removesuffix("/api")  # Prefect ships two, which treat a table's cells differently
        ui = f"{first_ui}/v2"
        run = server.start("preprocess", settings | {"output_dir": out})
        page.goto(f"{ui}/deployments/deployment/{server.deployments()['rerun']['id']}/run")
        expect(page.get_by_text("Of the failed and damaged shards, redo only these")).to_be_visible()
        look(page, "form", tmp_path)

        assert server.ended(run)["type"] == "FAILED"
        before = set(live_files(out))
        for key, text in {"previews": HOSTILE, "rejections": "<b>empty.mp4", "how-to-rerun": "rerun/rerun"}.items():
            for version, root in enumerate((first_ui, ui), 1):
                page.goto(f"{root}/artifacts/artifact/{server.artifacts(run)[key]['id']}")
                expect(page.get_by_text(text).first).to_be_visible()
                if key == "previews":
                    page.wait_for_function("() => document.querySelector('img[alt=preview]')?.naturalWidth > 0")
                look(page, f"{key}-{version}", tmp_path)

        page.goto(f"{ui}/runs/flow-run/{run}?tab=Artifacts")
        expect(page.get_by_text("2 of 3 shards are done")).to_be_visible()
        look(page, "failed", tmp_path)
        refused.clear()
        page.get_by_role("button", name="Open menu").click()
        page.get_by_role("menuitem", name="Retry").click()
        page.get_by_role("button", name="Retry").click()
        assert server.ended(run, attempt=2)["type"] == "COMPLETED"
        page.reload()
        expect(page.get_by_text("3 of 3 shards are done. Samples: 1 written, 5 reused")).to_be_visible()
        expect(page.get_by_text("how-to-rerun")).to_have_count(0)
        look(page, "retried", tmp_path)
        assert sorted(Path(name).name[:11] for name in before & set(live_files(out))) == ["shard-00000", "shard-00002"]
        assert (len(raw_rows(out)), verify_dataset(str(out)).problems) == (6, [])
        report = fvflow("report", out, "--json").json["report"]

    page.goto(Path(shutil.move(report, tmp_path / "alone.html")).as_uri())
    expect(page.locator(".caption").first).to_have_text(HOSTILE)
    expect(page.get_by_role("cell", name="<b>empty.mp4", exact=True)).to_be_visible()
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(video => video.readyState >= 2)")
    assert page.locator("video").evaluate_all("all => all.map(it => [it.videoWidth, it.videoHeight])") == [[64, 32]] * 6
    assert page.locator("script").count() == 0
    look(page, "report", tmp_path)
