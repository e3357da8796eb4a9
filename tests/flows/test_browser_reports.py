"""Tests the HTML reports in headless Chromium."""

from base64 import b64decode
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from fastvideo_core import compare_snapshots, judge_student
from fastvideo_core.errors import WorkError
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ModelFreeReportSettings, ReportSettings
from tests.support.browser import (
    assert_fits_a_phone,
    check_and_screenshot,
)
from tests.support.datasets import build
from tests.support.deployments import HOSTILE
from tests.support.footage import curate, film, shot
from tests.support.media import sidecar_folder
from tests.support.s3 import wait_until
from tests.support.training import trained

pytestmark = pytest.mark.browser


def test_contact_sheet_animates_clips_and_escapes_captions(page, tmp_path):
    film(tmp_path / "in/a.mp4", shot(1), shot(2), shot(3, 4))
    film(tmp_path / "in/b.mp4", shot(2)[2:])
    (tmp_path / "in/a.txt").write_text(HOSTILE)
    curate(tmp_path / "in", tmp_path / "out")
    page.route("http://127.0.0.1/*", lambda route: route.fulfill(path=tmp_path / "out/report.html"))
    write_report(str(tmp_path / "out"), ModelFreeReportSettings())
    page.goto("http://127.0.0.1/report.html")
    expect(page.locator(".caption").first).to_have_text(HOSTILE)

    # The preview is animated.
    (preview := page.get_by_alt_text("preview").first).scroll_into_view_if_needed()
    first = preview.screenshot()
    wait_until(lambda: preview.screenshot() != first, 30)

    # A duplicate is shown beside its original.
    copy, original = (each.bounding_box() for each in page.locator(".pairs figure").all())
    assert copy["y"] == original["y"]
    assert copy["x"] < original["x"]
    check_and_screenshot(page, "contact-sheet", tmp_path)
    assert_fits_a_phone(page, "contact-sheet-phone", tmp_path)


def test_comparison_videos_play_in_sync_and_follow_the_slider(page, tmp_path):
    build(sidecar_folder(tmp_path / "in", 3), tmp_path / "data")
    trained(tmp_path / "data", run := tmp_path / "run", lora_rank=2, snapshot_steps=1, held_out_samples=1)
    options = {"prompt": [HOSTILE, "a red disc"], "strengths": "0.5,1", "num_inference_steps": 1, "fps": 3}
    comparison = compare_snapshots({"run": run, "width": 48, **options})
    page.route("http://127.0.0.1/*", lambda route: route.fulfill(path=comparison.report))
    page.goto("http://127.0.0.1/report.html")
    expect(page.get_by_role("heading", name=f"The best step is {comparison.best_step}")).to_be_visible()
    expect(page.locator(".cells .caption span").first).to_have_text(HOSTILE)
    expect(page.get_by_alt_text("Held-out loss by noise level")).to_be_visible()
    assert [each.split("\n")[0] for each in page.locator(".cells figcaption").all_inner_texts()] == 4 * [
        "base model",
        *(f"step {step}" for step in (1, 2, 3)),
    ]

    def first_row():
        return page.evaluate("[...document.querySelectorAll('video')].slice(0, 4).map(each => each.currentTime)")

    # A video that is out of sync is brought back in line with its row.
    page.locator("video").first.scroll_into_view_if_needed()
    page.evaluate("document.querySelectorAll('video')[1].currentTime = 2")  # simulates a stalled video
    for start, end in ((1, 2), (0.1, 1)):  # the second range is after the videos have looped
        wait_until(lambda: start < min(at := first_row()) and max(at) < min(end, min(at) + 0.1), 60)  # noqa: B023

    # Moving the slider pauses the videos at that position.
    page.get_by_label("Position").fill("0.5")
    wait_until(lambda: first_row() == pytest.approx([1.5] * 4, abs=0.01), 30)  # of 9 frames at 3 a second
    expect(page.get_by_role("button", name="Play")).to_be_visible()
    check_and_screenshot(page, "comparison", tmp_path)
    assert_fits_a_phone(page, "comparison-phone", tmp_path)


@pytest.mark.slow
def test_student_report_plots_student_and_critic_and_plays_videos_scrolled_into_view(page, tmp_path):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data")
    trained(tmp_path / "data", run := tmp_path / "train", objective="dmd", student_every=1)
    with suppress(WorkError):  # after so few steps, the verdict is chance
        judge_student({"model_path": run, "output_dir": run / "judgement", "num_videos": 2, "num_inference_steps": 6})
    report = write_report(str(run), ReportSettings()).report
    page.route("http://127.0.0.1/*", lambda route: route.fulfill(path=report))
    page.goto("http://127.0.0.1/report.html")
    for title in ("Loss", "Gradient norm", "Learning rate"):
        chart = b64decode(page.get_by_alt_text(title, exact=True).get_attribute("src").partition(",")[2])
        assert b"critic" in chart
        assert b"student" in chart
    (last := page.locator(".cells .best video").last).scroll_into_view_if_needed()
    wait_until(lambda: last.evaluate("video => video.getVideoPlaybackQuality().totalVideoFrames") > 9, 60)
    check_and_screenshot(page, "student", tmp_path)
    assert_fits_a_phone(page, "student-phone", tmp_path)
