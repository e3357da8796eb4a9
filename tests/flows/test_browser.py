"""`fvflow serve`'s UI and the report, in headless Chromium. FVFLOW_TEST_SCREENSHOTS names a folder for pictures."""

import json
import os
import re
import shutil
from base64 import b64decode
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from fastvideo_core import compare_snapshots, judge_student
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import WorkError
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ModelFreeReportSettings, ReportSettings
from fastvideo_core.report.status import folder_status
from tests.support.datasets import assert_same_rows, build, live_files, raw_rows
from tests.support.deployments import HOSTILE, clips_with_faults, fvflow_serve
from tests.support.footage import curate, film, shot
from tests.support.media import sidecar_folder
from tests.support.processes import fvflow
from tests.support.s3 import wait_until
from tests.support.training import trained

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


@pytest.fixture(scope="module")
def running_server(head, tmp_path_factory):
    with fvflow_serve(tmp_path_factory.mktemp("serve"), {"RAY_ADDRESS": head.address}) as server:
        server.ui = server.url.removesuffix("/api") + "/v2"
        yield server


@pytest.fixture
def server(running_server, page):
    """The server, with the page logged in to its UI."""
    log_in(page, running_server)
    return running_server


def log_in(page, server):
    page.goto(server.ui + "/")
    page.locator("input[type=password]").fill((server.state / "password").read_text().strip())
    page.keyboard.press("Enter")
    page.wait_for_url("**/dashboard*")


def from_the_menu(page, action, confirmation):
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name=action).click()
    page.get_by_role("button", name=confirmation).click()


def submitted(page, server, name):
    """Submit the form, and return the id of its run."""
    with page.expect_response(f"**/deployments/{server.deployments()[name]['id']}/create_flow_run") as answer:
        page.get_by_role("button", name="Submit").click()
    return answer.value.json()["id"]


def open_form(page, server, name):
    page.goto(f"{server.ui}/deployments/deployment/{server.deployments()[name]['id']}/run")


def open_artifact(page, server, run, key):
    page.goto(f"{server.ui}/artifacts/artifact/{server.artifacts(run)[key]['id']}")


def assert_fits_a_phone(page, name, tmp_path):
    page.set_viewport_size({"width": 390, "height": 800})
    page.locator("details").evaluate_all("all => all.forEach(it => it.open = true)")
    too_wide = "all => all.filter(it => it.scrollWidth > it.clientWidth).map(it => it.innerText.slice(0, 60))"
    assert page.locator("html, .card, .tile").evaluate_all(too_wide) == []
    look(page, name, tmp_path)


def test_a_report_opens_only_after_logging_in_to_the_ui(page, running_server):
    report = "<!doctype html><h1>Caf\u00e9</h1><script>window.ran = 1</script>"
    (running_server.state / "reports/mine.html").write_text(report)
    link = running_server.url.removesuffix("/api") + "/reports/mine.html"
    page.goto(link)
    expect(page.get_by_role("link", name="Log in")).to_be_visible()
    log_in(page, running_server)
    page.goto(link)
    expect(page.get_by_role("heading")).to_have_text("Caf\u00e9")
    assert page.evaluate("window.ran") == 1


def test_retry_in_the_ui_redoes_only_the_failed_shard_and_a_caption_stays_text(page, server, tmp_path):
    out = tmp_path / "out"
    refused = {"3.mp4"}
    with clips_with_faults(tmp_path / "in", refused) as settings:
        first_ui = server.url.removesuffix("/api")  # Prefect ships two, which treat a table's cells differently
        ui = f"{first_ui}/v2"
        run = server.start("preprocess", settings | {"output_dir": out})
        page.goto(f"{ui}/deployments/deployment/{server.deployments()['rerun']['id']}/run")
        expect(page.get_by_text("Check these shards, such as shard-00003")).to_be_visible()
        look(page, "form", tmp_path)

        assert server.ended(run)["type"] == "FAILED"
        before = set(live_files(out))
        for key, text in {
            "previews": HOSTILE,
            "left-out": "<b>empty.mp4",
            "rejections": "<b>empty.mp4",
            "how-to-rerun": "rerun/rerun",
        }.items():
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
        from_the_menu(page, "Retry", "Retry")
        assert server.ended(run, attempt=2)["type"] == "COMPLETED"
        page.reload()
        expect(page.get_by_text("3 of 3 shards are done. Samples: 1 written, 5 reused")).to_be_visible()
        expect(page.get_by_text("how-to-rerun")).to_have_count(0)
        look(page, "retried", tmp_path)
        assert sorted(Path(name).name[:11] for name in before & set(live_files(out))) == ["shard-00000", "shard-00002"]
        assert len(raw_rows(out)) == 6
        assert verify_dataset(str(out)).problems == []
        report = fvflow("report", out, "--json").json["report"]

    page.goto(Path(shutil.move(report, tmp_path / "alone.html")).as_uri())
    expect(page.locator(".caption").first).to_have_text(HOSTILE)
    expect(page.get_by_role("cell", name="<b>empty.mp4", exact=True)).to_be_visible()
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(video => video.readyState >= 2)")
    assert page.locator("video").evaluate_all("all => all.map(it => [it.videoWidth, it.videoHeight])") == [[64, 32]] * 6
    assert page.locator("script").count() == 0
    look(page, "report", tmp_path)
    assert_fits_a_phone(page, "report-phone", tmp_path)


def test_a_damaged_shard_is_found_and_repaired_without_a_terminal(page, server, tmp_path):
    build(sidecar_folder(tmp_path / "in", 4), out := tmp_path / "out", samples_per_file=2)
    sound = shutil.copytree(out, tmp_path / "sound")
    with open(live_files(out)[1], "r+b") as stream:
        stream.seek(1000)
        stream.write(b"rust")
    open_form(page, server, "verify")
    page.get_by_label("Output Dir").fill(f"{out}\n")
    run = submitted(page, server, "verify")
    assert server.ended(run)["type"] == "FAILED"
    open_artifact(page, server, run, "damaged-shards")
    expect(page.get_by_role("row").filter(has_text="shard-00001")).to_contain_text("does not match its checksum")
    look(page, "damaged", tmp_path)
    page.goto(Path(write_report(str(out), ModelFreeReportSettings()).report).as_uri())
    assert_fits_a_phone(page, "damaged-phone", tmp_path)

    page.set_viewport_size({"width": 1280, "height": 900})
    open_artifact(page, server, run, "how-to-rerun")
    look(page, "how-to-repair", tmp_path)
    assert server.deployments()["rerun"]["id"] in page.get_by_role("link", name="rerun", exact=True).get_attribute(
        "href"
    )
    open_form(page, server, "rerun")
    page.get_by_label("Output Dir").fill(str(out))
    run = submitted(page, server, "rerun")
    assert server.ended(run)["type"] == "COMPLETED"
    page.goto(f"{server.ui}/runs/flow-run/{run}?tab=Artifacts")
    expect(page.get_by_text("2 of 2 shards are done. Samples: 2 written, 2 reused")).to_be_visible()
    assert verify_dataset(str(out)).problems == []
    assert_same_rows(out, sound)


def test_the_contact_sheet_shows_moving_clips_and_keeps_a_caption_text(page, tmp_path):
    film(tmp_path / "in/a.mp4", shot(1), shot(2), shot(3, 4))
    film(tmp_path / "in/b.mp4", shot(2)[2:])
    (tmp_path / "in/a.txt").write_text(HOSTILE)
    curate(tmp_path / "in", tmp_path / "out")
    page.route("http://127.0.0.1/*", lambda route: route.fulfill(path=tmp_path / "out/report.html"))
    write_report(str(tmp_path / "out"), ModelFreeReportSettings())
    page.goto("http://127.0.0.1/report.html")
    expect(page.locator(".caption").first).to_have_text(HOSTILE)
    (preview := page.get_by_alt_text("preview").first).scroll_into_view_if_needed()
    first = preview.screenshot()
    wait_until(lambda: preview.screenshot() != first, 30)
    copy, original = (each.bounding_box() for each in page.locator(".pairs figure").all())
    assert copy["y"] == original["y"]
    assert copy["x"] < original["x"]
    look(page, "contact-sheet", tmp_path)
    assert_fits_a_phone(page, "contact-sheet-phone", tmp_path)


def test_a_comparisons_videos_play_in_step_and_follow_its_slider(page, tmp_path):
    build(sidecar_folder(tmp_path / "in", 3), tmp_path / "data")
    trained(tmp_path / "data", run := tmp_path / "run", lora_rank=2, snapshot_steps=1, held_out_samples=1)
    options = {"prompt": [HOSTILE, "a red disc"], "strengths": "0.5,1", "num_inference_steps": 1, "fps": 3}
    found = compare_snapshots({"run": run, "width": 48, **options})
    page.route("http://127.0.0.1/*", lambda route: route.fulfill(path=found.report))
    page.goto("http://127.0.0.1/report.html")
    expect(page.get_by_role("heading", name=f"The best step is {found.best_step}")).to_be_visible()
    expect(page.locator(".cells .caption span").first).to_have_text(HOSTILE)
    expect(page.get_by_alt_text("Held-out loss by noise level")).to_be_visible()
    assert [each.split("\n")[0] for each in page.locator(".cells figcaption").all_inner_texts()] == 4 * [
        "base model",
        *(f"step {step}" for step in (1, 2, 3)),
    ]

    def first_row():
        return page.evaluate("[...document.querySelectorAll('video')].slice(0, 4).map(each => each.currentTime)")

    page.locator("video").first.scroll_into_view_if_needed()
    page.evaluate("document.querySelectorAll('video')[1].currentTime = 2")  # as one that has stalled would differ
    for start, end in ((1, 2), (0.1, 1)):  # the second is after they have looped
        wait_until(lambda: start < min(at := first_row()) and max(at) < min(end, min(at) + 0.1), 60)  # noqa: B023
    page.get_by_label("Position").fill("0.5")
    wait_until(lambda: first_row() == pytest.approx([1.5] * 4, abs=0.01), 30)  # of 9 frames at 3 a second
    expect(page.get_by_role("button", name="Play")).to_be_visible()
    look(page, "comparison", tmp_path)
    assert_fits_a_phone(page, "comparison-phone", tmp_path)


@pytest.mark.slow
def test_a_students_report_has_both_networks_curves_and_plays_the_videos_that_are_scrolled_to(page, tmp_path):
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
    look(page, "student", tmp_path)
    assert_fits_a_phone(page, "student-phone", tmp_path)


@pytest.mark.slow
def test_a_pipeline_is_cancelled_and_retried_with_no_step_lost_and_its_own_page_is_enough(page, server, tmp_path):
    def steps():
        return [json.loads(line)["step"] for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []

    open_form(page, server, "pipeline")
    expect(page.get_by_text("Model Path", exact=True)).to_have_count(1)
    look(page, "pipeline-form", tmp_path)
    assert page.locator("form").first.bounding_box()["height"] < 4500

    (sidecar_folder(tmp_path / "in", 2) / "empty.mp4").write_bytes(b"")
    (tmp_path / "in/0.txt").write_text("a long caption " * 300)
    page.get_by_label("Model Path").fill("tiny")
    page.get_by_label("Output Dir").fill(str(tmp_path / "out"))
    page.get_by_role("button", name="Add item").click()
    page.locator("form textarea").nth(2).fill(str(tmp_path / "in"))
    for number, value in enumerate(["32", "32", "9"]):  # height, width and frames
        page.get_by_role("tab", name="int", exact=True).nth(number).click()
        page.locator("form input[type=number]").nth(number).fill(value)
    page.get_by_label("Max Train Steps").fill("1500")
    page.get_by_role("tab", name="Show").nth(2).click()
    expect(page.get_by_text("Num Inference Steps")).to_be_visible()
    look(page, "pipeline-form-unfolded", tmp_path)
    run = submitted(page, server, "pipeline")
    metrics = tmp_path / "out/train/metrics.jsonl"
    page.goto(f"{server.ui}/runs/flow-run/{run}")
    wait_until(lambda: steps() or server.request(f"/flow_runs/{run}")["state"]["type"] == "FAILED", 300, 0.5)
    assert fvflow("status", tmp_path / "out", "--json").json["activity"]["total"] == 1500
    page.reload()
    from_the_menu(page, "Cancel", "Cancel Flow Run")
    assert server.ended(run)["type"] == "CANCELLED"
    wait_until(lambda: folder_status(str(metrics.parent)).state == "incomplete")
    reached = steps()[-1]
    page.reload()
    from_the_menu(page, "Retry", "Retry")
    assert server.ended(run, attempt=2, seconds=700)["type"] == "COMPLETED"
    assert json.loads((tmp_path / "out/train/summary.json").read_text())["resumed_from"] == reached < 1500
    assert steps() == list(range(1, 1501))

    shown = {"progress-train", "shards", "rejections", "warnings", "loss", "ssim", "videos", "summary"}
    assert shown <= server.artifacts(run).keys()
    assert all("base_ssim_mean" in row for row in server.table(run, "ssim"))
    assert "1 captions are longer than 512 tokens" in server.artifacts(run)["warnings"]["data"]
    for line in ("train: started", r"train: 1500/1500 .*/s.* loss", "1 captions are longer"):
        wait_until(lambda: any(re.match(line, each) for each in server.logs(run)), 60, 0.5)  # noqa: B023
    open_artifact(page, server, run, "loss")
    page.wait_for_function("() => document.querySelector('img[alt=loss]')?.naturalWidth > 0")
    look(page, "loss", tmp_path)
    open_artifact(page, server, run, "summary")
    expect(page.get_by_text("SSIM of the base model on the same cases").first).to_be_visible()
    look(page, "pipeline", tmp_path)
    links = {
        name: page.get_by_role("link", name=name, exact=True).get_attribute("href") for name in ("train", "Report")
    }
    page.goto(links["train"])
    expect(page.get_by_text("Completed").first).to_be_visible()
    page.goto(links["Report"])
    expect(page.get_by_role("heading", level=2)).to_have_text(["Dataset", "Training", "Validation"])
    assert_fits_a_phone(page, "pipeline-phone", tmp_path)
