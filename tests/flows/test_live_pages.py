"""Tests the pages of `fvflow serve` in Chromium, at a laptop's and a phone's width."""

import json
import re
import shutil
from uuid import UUID

import numpy as np
import pytest
from playwright.sync_api import expect
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from fastvideo_core import compare_snapshots, export_run
from fastvideo_core.curation.sheet import Sheet
from fastvideo_core.media.encoding import PreviewVideo, encode_mp4
from fastvideo_core.media.frames import Sound
from tasks.ui.live_link import show_live_link
from tasks.ui.progress import show_progress
from tasks.ui.runs import publish_to_page
from tests.support.browser import at_both_widths, check_and_screenshot, log_in
from tests.support.datasets import build
from tests.support.deployments import HOSTILE
from tests.support.footage import curate, edit, film, rows_of, save, shot
from tests.support.media import sidecar_folder, textured
from tests.support.pages import at_work, plan_steps
from tests.support.runs import write_training, write_validation
from tests.support.s3 import wait_until
from tests.support.training import QUICK, trained

pytestmark = pytest.mark.browser

# The contrast of each badge's text with its background, as WCAG 2 defines it.
CONTRASTS = """badges => badges.map(badge => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  const luminance = colours => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => value / 255)
      .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const style = getComputedStyle(badge), below = getComputedStyle(badge.parentElement).backgroundColor;
  const ratio = luminance([style.color]) / luminance([below, style.backgroundColor]);
  return Math.max(ratio, 1 / ratio);
})"""

# The loudest pitch that a video gives out, in Hz, or 0 while it is silent.
PITCH = """video => {
  if (!video.analyser) {
    const context = new AudioContext();
    video.analyser = new AnalyserNode(context, {fftSize: 4096, smoothingTimeConstant: 0});
    context.createMediaElementSource(video).connect(video.analyser).connect(context.destination);
  }
  const levels = new Uint8Array(2048);
  video.analyser.getByteFrequencyData(levels);
  return levels.indexOf(Math.max(...levels)) * video.analyser.context.sampleRate / 4096;
}"""
TONE = Sound(np.tile(0.05 * np.sin(2 * np.pi * 440 * np.arange(72_000) / 24_000), (2, 1)).astype(np.float32), 24_000)


class Browser:
    """A tab that is logged in to the server."""

    def __init__(self, tab, server, device, screenshots):
        self.tab = tab
        self.server = server
        self.root = server.url.removesuffix("/api")
        self._device = device
        self._screenshots = screenshots

    def open_folder(self, folder):
        self.tab.goto(self.root + self.server.request("/pages", {"location": str(folder)})["url"])

    def check_and_screenshot(self, name):
        too_wide = "all => all.filter(it => it.scrollWidth > it.clientWidth).map(it => it.innerText.slice(0, 60))"
        assert self.tab.locator("html, .card, .tile").evaluate_all(too_wide) == []
        check_and_screenshot(self.tab, f"live-{name}-{self._device}", self._screenshots)


@pytest.fixture(params=["laptop", "phone"])
def device(request, page):
    page.set_viewport_size({"width": 1280 if request.param == "laptop" else 390, "height": 800})
    return request.param


@pytest.fixture
def browser(page, device, served, tmp_path):
    page.add_init_script(f"localStorage.setItem('prefect-password', btoa({json.dumps(served.password)}))")
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield Browser(page, served, device, tmp_path)
    assert errors == []


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    root = tmp_path_factory.mktemp("curated")
    film(root / "in/camera/a.mp4", shot(1), shot(2), shot(3), shot(4, 4))
    film(root / "in/phone/a.mp4", shot(2)[2:])
    (root / "in/camera/a.txt").write_text(f"</textarea>{HOSTILE}")
    curate(root / "in", root / "out")
    return root / "out"


@pytest.fixture
def out(curated, tmp_path):
    return shutil.copytree(curated, tmp_path / "film/curation")


@pytest.fixture
def cards(browser, out):
    """Open the sheet of the three kept clips, and return their cards."""
    browser.open_folder(out)
    browser.tab.get_by_role("link", name="Kept 3").click()
    expect(browser.tab.locator(".judged")).to_have_count(3)
    return browser.tab.locator(".judged").all()


def test_page_opens_once_the_user_has_logged_in_to_prefect(page, device, served, tmp_path):
    root = served.url.removesuffix("/api")
    page.goto(f"{root}/pages/")
    expect(page.get_by_role("link", name="Log in")).to_be_in_viewport()
    check_and_screenshot(page, f"live-login-{device}", tmp_path)
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Log in").click()
    served.ui = f"{root}/v2"
    log_in(popup.value, served)
    popup.value.close()
    expect(page.get_by_role("heading", level=1)).to_have_text("Datasets and runs")


def test_user_who_is_logged_in_is_not_asked_to_log_in_while_a_page_loads(browser):
    browser.tab.route("**/pages/", lambda route: route.continue_() if route.request.is_navigation_request() else None)
    browser.tab.goto(f"{browser.root}/pages/")
    assert not browser.tab.get_by_text("needs the server's password").is_visible()


def test_list_shows_each_folders_state_as_it_changes(browser, out, tmp_path):
    run = tmp_path / "<b>empty"
    write_training(run, [1.0] * 30)
    plan_steps(run, 100)
    browser.open_folder(out)
    with at_work(run):
        browser.tab.get_by_role("link", name="Datasets and runs").click()
        browser.tab.get_by_label("Folder").fill(str(run))
        browser.tab.get_by_role("button", name="Open").click()
        expect(browser.tab.get_by_role("heading", level=1)).to_have_text("<b>empty")
        browser.tab.go_back()
        row = browser.tab.locator(".folder").filter(has_text=str(run))
        expect(row.locator(".badge")).to_have_text("running")
        browser.check_and_screenshot("list")
    expect(row.locator(".badge")).to_have_text("stopped")


def test_runs_page_follows_it_without_a_reload(browser, tmp_path):
    def train_until(step):
        write_training(run, [1 / number for number in range(1, step + 1)], step_time=6)
        plan_steps(run, 100)

    run = tmp_path / "rex"
    tab = browser.tab
    train_until(20)
    with at_work(run):
        browser.open_folder(run)
        expect(tab.locator("#now")).to_contain_text("20 of 100 8.0 min left")
        tab.evaluate("window.isSamePage = true")
        first_curve = tab.get_by_alt_text("Loss", exact=True).get_attribute("src")

        write_validation(run / "validation", textured(1), HOSTILE, name="step_50.json", step=50)
        train_until(50)
        expect(tab.locator("#now")).to_contain_text("50 of 100 5.0 min left")
        expect(tab.locator(".caption")).to_have_text(HOSTILE)
        expect(tab.get_by_alt_text("Loss", exact=True)).not_to_have_attribute("src", first_curve)
        browser.check_and_screenshot("run")

        # The sample plays on while the rest changes.
        tab.locator("video").evaluate("video => video.addEventListener('emptied', () => video.remove())")
        video = tab.locator("video").element_handle()
        train_until(60)
        expect(tab.locator(".tile dd").first).to_have_text("60")
        assert video.evaluate("video => video.isConnected")
    expect(tab.get_by_text("The run has stopped.")).to_be_visible()
    assert tab.evaluate("window.isSamePage")


def test_job_whose_folder_records_no_progress_shows_it_with_the_time_left(browser, tmp_path):
    server = browser.server
    flow = server.request("/flows/", {"name": "progress"})["id"]
    run = server.request("/flow_runs/", {"flow_id": flow, "state": {"type": "RUNNING"}})["id"]
    write_training(tmp_path / "rex", [1.0])
    browser.open_folder(tmp_path / "rex")
    with (
        temporary_settings({PREFECT_API_URL: server.url, PREFECT_API_AUTH_STRING: server.password}),
        publish_to_page("compare", UUID(run), shows_stages=False, wording=None),
    ):
        show_live_link(str(tmp_path / "rex/comparison"))
        with show_progress("compare", 90) as meter:
            meter.advance(1)
            browser.tab.wait_for_timeout(1100)  # a rate needs a second
            meter.advance(29)
            expect(browser.tab.locator("#now")).to_contain_text(re.compile(r"compare 30 of 90\s.* left"))
    server.request(f"/flow_runs/{run}/set_state", {"state": {"type": "COMPLETED"}})
    expect(browser.tab.get_by_label("Progress")).to_have_count(0)


def test_clips_are_judged_by_mouse(browser, cards, out):
    expect(cards[0].get_by_label("Caption")).to_have_value(f"</textarea>{HOSTILE}")
    cards[0].get_by_role("button", name="Drop").click()
    expect(cards[0].locator(".badge")).to_have_text("dropped by you")
    cards[1].get_by_label("Caption").fill("a green hill")
    cards[1].get_by_role("button", name="Save").click()
    expect(cards[1].get_by_text("your caption")).to_be_visible()
    assert rows_of(out)[0]["keep"] == "false"
    assert rows_of(out)[1]["caption"] == "a green hill"
    browser.check_and_screenshot("sheet")

    browser.tab.get_by_role("link", name="Duplicate 1").click()
    expect(browser.tab.get_by_text("the better copy")).to_be_visible()
    browser.check_and_screenshot("duplicates")
    browser.tab.get_by_role("button", name="Keep").click()
    expect(browser.tab.get_by_text("your choice")).to_be_visible()
    assert rows_of(out)[4]["keep"] == "true"


def test_clips_are_judged_by_keyboard(browser, cards, out):
    keyboard = browser.tab.keyboard
    for key in ("ArrowRight", "d", "d", "ArrowLeft", "k", "e", "Control+a"):
        keyboard.press(key)
    keyboard.type("dark pond")
    keyboard.press("Enter")
    expect(cards[2].get_by_text("your caption")).to_be_visible()
    expect(cards[2]).to_be_focused()
    assert [row["keep"] for row in rows_of(out)[:3]] == ["false", "true", "true"]
    assert rows_of(out)[2]["caption"] == "dark pond"


def test_captions_that_meet_are_both_shown_until_the_user_decides(browser, cards, out):
    cards[0].get_by_label("Caption").fill("mine")
    sheet = Sheet(str(out))
    sheet.edit(sheet.content().keys[0], "caption", "theirs", rows_of(out)[0]["caption"])
    edit(out, 1, caption="by hand")
    expect(cards[1].get_by_label("Caption")).to_have_value("by hand")

    cards[0].get_by_role("button", name="Save").click()
    expect(cards[0].get_by_role("alert")).to_contain_text("theirs")
    expect(cards[0].get_by_label("Caption")).to_have_value("mine")
    assert rows_of(out)[0]["caption"] == "theirs"
    browser.check_and_screenshot("conflict")

    cards[0].get_by_role("button", name="Save").click()
    expect(cards[0].get_by_role("alert")).to_be_hidden()
    assert rows_of(out)[0]["caption"] == "mine"


def test_user_types_on_while_a_curation_ends(browser, cards, out):
    box = cards[1].get_by_label("Caption")
    with at_work(out, "caption", done=1, total=3):
        expect(browser.tab.get_by_label("Progress")).to_be_visible()
        box.fill("a ")
    expect(browser.tab.get_by_label("Progress")).to_have_count(0)
    browser.tab.keyboard.type("dark pond\n")
    expect(cards[1].get_by_text("your caption")).to_be_visible()
    assert rows_of(out)[1]["caption"] == "a dark pond"


def test_edit_waits_visibly_for_a_curation_that_is_writing_its_table(browser, cards, out):
    with Sheet(str(out)).folder.table_lock():
        cards[0].get_by_role("button", name="Drop").click()
        expect(browser.tab.get_by_text("Saving…")).to_be_in_viewport()
    expect(cards[0].locator(".badge")).to_have_text("dropped by you")
    expect(browser.tab.get_by_text("Saving…")).to_be_hidden()


def test_user_is_asked_before_leaving_a_verdict_that_was_not_saved(browser, cards):
    browser.tab.context.set_offline(True)
    cards[0].get_by_role("button", name="Drop").click()
    expect(cards[0].get_by_role("alert")).to_contain_text("Not saved")
    with browser.tab.expect_event("dialog") as asked:
        browser.tab.evaluate("setTimeout(() => location.reload())")
    asked.value.dismiss()
    assert asked.value.type == "beforeunload"


def test_caption_that_cannot_be_sent_stays_in_its_box(browser, cards):
    browser.tab.context.set_offline(True)
    cards[0].get_by_label("Caption").fill("mine")
    cards[0].get_by_role("button", name="Save").click()
    expect(cards[0].get_by_role("alert")).to_contain_text("Not saved")
    expect(cards[0].get_by_label("Caption")).to_have_value("mine")


def test_last_of_ten_thousand_clips_is_reached_and_dropped(browser, out):
    first = rows_of(out)[0]
    save(out, [first | {"file_name": f"/footage/{number}.mp4"} for number in range(10_000)])
    tab = browser.tab
    browser.open_folder(out)
    tab.get_by_role("link", name="Kept 10,000").click()
    tab.locator("#pager").get_by_role("link", name="209").click()
    last = tab.locator(".judged").filter(has_text="9999.mp4")
    last.get_by_role("button", name="Drop").click()
    expect(last.locator(".badge")).to_have_text("dropped by you")
    assert [row["keep"] for row in rows_of(out)] == ["true"] * 9999 + ["false"]
    browser.check_and_screenshot("many")
    tab.keyboard.press("p")
    expect(tab.locator("#pager [aria-current]")).to_have_text("208")


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    root = tmp_path_factory.mktemp("compared")
    build(sidecar_folder(root / "in", 3), root / "data")
    trained(root / "data", root / "rex", lora_rank=2, snapshot_steps=1, held_out_samples=1)
    compare_snapshots({"run": root / "rex", "prompt": HOSTILE, "num_inference_steps": 1})
    return root / "rex"


def test_export_takes_the_step_chosen_on_the_comparison(browser, compared, tmp_path):
    run = shutil.copytree(compared, tmp_path / "rex", symlinks=True)
    tab = browser.tab
    browser.open_folder(run / "comparison")
    tab.get_by_role("button", name="Choose step 2").press("Enter")
    expect(tab.get_by_text("You chose step 2.")).to_be_visible()
    assert export_run({"run": run}).step == "2"
    tab.locator("video").first.scroll_into_view_if_needed()
    tab.wait_for_function("() => document.querySelector('video').currentTime > 0")
    browser.check_and_screenshot("comparison")
    tab.get_by_role("button", name="Undo the choice").click()
    expect(tab.get_by_text("You chose")).to_have_count(0)


def test_sample_is_heard_once_it_is_unmuted(browser, tmp_path):
    write_validation(tmp_path / "videos", textured(1))
    (tmp_path / "videos/video_0.mp4").write_bytes(encode_mp4(textured(1), 3, sound=TONE))
    browser.open_folder(tmp_path / "videos")
    video = browser.tab.locator("video")
    expect(video).to_have_js_property("muted", True)
    expect(video).to_have_js_property("controls", True)
    browser.check_and_screenshot("validation")
    browser.tab.get_by_role("heading", level=1).click()  # a browser plays sound only after the user has acted
    video.evaluate("video => video.muted = false")  # as its control does, which a test cannot reach
    wait_until(lambda: video.evaluate(PITCH) == pytest.approx(440, abs=15), 30)


def test_one_video_of_a_grid_is_heard_at_a_time(browser, compared, tmp_path):
    run = shutil.copytree(compared, tmp_path / "rex", symlinks=True)
    with_sound = PreviewVideo(textured(1), 3, TONE).video()
    for record in (run / "comparison/cells").glob("*.json"):
        record.write_text(re.sub('data:video/mp4[^"]+', with_sound, record.read_text()))
    browser.open_folder(run / "comparison")
    for number in (0, 1):
        browser.tab.get_by_role("button", name="Sound").nth(number).click()
    first, second, *_ = browser.tab.locator("video").all()
    wait_until(lambda: second.evaluate(PITCH) == pytest.approx(440, abs=15), 30)
    expect(first).to_have_js_property("muted", True)
    browser.check_and_screenshot("sound")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_badges_have_enough_contrast(browser, scheme):
    browser.tab.emulate_media(color_scheme=scheme)
    browser.tab.goto(f"{browser.root}/pages/")
    expect(browser.tab.get_by_label("Folder")).to_be_visible()
    badges = "".join(
        f'<span class="badge {state}">a</span>' for state in ("running", "passed", "warning", "failed", "")
    )
    markup = f'<div class="card trial">{badges}</div><div class="trial" style="background: var(--page)">{badges}</div>'
    browser.tab.evaluate("markup => document.body.insertAdjacentHTML('beforeend', markup)", markup)
    assert min(browser.tab.locator(".trial .badge").evaluate_all(CONTRASTS)) >= 4.5


@pytest.mark.slow
@pytest.mark.parametrize("device", ["laptop"], indirect=True)  # one run serves for both widths
def test_prefects_run_links_to_the_page_that_follows_its_training(browser, tmp_path):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data")
    server = browser.server
    tab = browser.tab
    settings = {"data_path": tmp_path / "data", "output_dir": tmp_path / "rex", "max_train_steps": 10**6}
    run = server.start("train", QUICK | settings)
    try:
        wait_until(lambda: "live-page" in server.artifacts(run), 300, 0.5)
        tab.goto(f"{browser.root}/v2/runs/flow-run/{run}?tab=Artifacts")
        for _ in at_both_widths(tab, "live-link", tmp_path):
            expect(tab.get_by_text("Open the live page").first).to_be_visible()
        tab.goto(f"{browser.root}/v2/artifacts/artifact/{server.artifacts(run)['live-page']['id']}")
        tab.goto(tab.get_by_role("link", name="Open the live page").first.get_attribute("href"))
        expect(tab.locator("#now")).to_contain_text(re.compile(r"train \d+ of .* left", re.DOTALL), timeout=300_000)
        for _ in at_both_widths(tab, "live-job", tmp_path):
            expect(tab.get_by_label("Progress")).to_be_in_viewport(ratio=1)
            expect(tab.get_by_alt_text("Loss", exact=True)).to_be_visible()
    finally:
        server.request(f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
        server.ended(run)
    for _ in at_both_widths(tab, "live-cancelled", tmp_path):
        expect(tab.locator("#now .badge")).to_have_text("cancelled")
        expect(tab.get_by_text("It is saved up to step")).to_be_in_viewport()
