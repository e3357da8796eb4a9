"""Tests the Prefect UI of `fvflow serve` in headless Chromium."""

import json
import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ModelFreeReportSettings
from fastvideo_core.report.status import folder_status
from tests.support.browser import (
    assert_first_screen_says,
    assert_fits_a_phone,
    at_both_widths,
    check_and_screenshot,
    log_in,
)
from tests.support.datasets import assert_same_rows, build, live_files, raw_rows
from tests.support.deployments import HOSTILE, clips_with_faults, fvflow_serve
from tests.support.media import sidecar_folder
from tests.support.processes import fvflow
from tests.support.s3 import wait_until
from tests.support.training import QUICK
from tests.support.webhooks import create_webhook_block, webhook_receiver

pytestmark = pytest.mark.browser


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


def click_menu_action(page, action, confirmation):
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name=action).click()
    page.get_by_role("button", name=confirmation).click()


def submit_form(page, server, name):
    """Submit the form, and return the id of its run."""
    with page.expect_response(f"**/deployments/{server.deployments()[name]['id']}/create_flow_run") as answer:
        page.get_by_role("button", name="Submit").click()
    return answer.value.json()["id"]


def open_form(page, server, name):
    page.goto(f"{server.ui}/deployments/deployment/{server.deployments()[name]['id']}/run")


def open_artifact(page, server, run, key):
    page.goto(f"{server.ui}/artifacts/artifact/{server.artifacts(run)[key]['id']}")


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


def test_ui_retry_redoes_only_the_failed_shard_and_captions_are_escaped(page, server, tmp_path):
    out = tmp_path / "out"
    forbidden_clips = {"3.mp4"}
    with clips_with_faults(tmp_path / "in", forbidden_clips) as settings:
        v1_ui = server.url.removesuffix("/api")  # Prefect ships two
        v2_ui = f"{v1_ui}/v2"

        # Start a run in which one shard fails, since one of its clips cannot be downloaded.
        run = server.start("preprocess", settings | {"output_dir": out})
        page.goto(f"{v2_ui}/deployments/deployment/{server.deployments()['rerun']['id']}/run")
        expect(page.get_by_text("Check these shards, such as shard-00003")).to_be_visible()
        check_and_screenshot(page, "form", tmp_path)

        assert server.ended(run)["type"] == "FAILED"
        files_before_retry = set(live_files(out))

        # Both UIs show the markup in captions and file names as plain text.
        for key, text in {
            "previews": HOSTILE,
            "left-out": "<b>empty.mp4",
            "rejections": "<b>empty.mp4",
            "how-to-rerun": "rerun/rerun",
        }.items():
            for version, root in enumerate((v1_ui, v2_ui), 1):
                page.goto(f"{root}/artifacts/artifact/{server.artifacts(run)[key]['id']}")
                expect(page.get_by_text(text).first).to_be_visible()
                if key == "previews":
                    page.wait_for_function("() => document.querySelector('img[alt=preview]')?.naturalWidth > 0")
                check_and_screenshot(page, f"{key}-{version}", tmp_path)

        page.goto(f"{v2_ui}/runs/flow-run/{run}?tab=Artifacts")
        expect(page.get_by_text("2 of 3 shards are done")).to_be_visible()
        check_and_screenshot(page, "failed", tmp_path)

        # Allow the download and retry: the files of the two finished shards are kept.
        forbidden_clips.clear()
        click_menu_action(page, "Retry", "Retry")
        assert server.ended(run, attempt=2)["type"] == "COMPLETED"
        page.reload()
        expect(page.get_by_text("3 of 3 shards are done. Samples: 1 written, 5 reused")).to_be_visible()
        expect(page.get_by_text("how-to-rerun")).to_have_count(0)
        check_and_screenshot(page, "retried", tmp_path)
        assert sorted(Path(name).name[:11] for name in files_before_retry & set(live_files(out))) == [
            "shard-00000",
            "shard-00002",
        ]
        assert len(raw_rows(out)) == 6
        assert verify_dataset(str(out)).problems == []

        # The report works when moved away from the dataset, and also escapes the caption.
        report = fvflow("report", out, "--json").json["report"]

    page.goto(Path(shutil.move(report, tmp_path / "alone.html")).as_uri())
    expect(page.locator(".caption").first).to_have_text(HOSTILE)
    expect(page.get_by_role("cell", name="<b>empty.mp4", exact=True)).to_be_visible()
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(video => video.readyState >= 2)")
    assert page.locator("video").evaluate_all("all => all.map(it => [it.videoWidth, it.videoHeight])") == [[64, 32]] * 6
    assert page.locator("script").count() == 0
    check_and_screenshot(page, "report", tmp_path)
    assert_fits_a_phone(page, "report-phone", tmp_path)


def test_damaged_shards_are_found_and_repaired_from_the_ui_alone(page, server, tmp_path):
    build(sidecar_folder(tmp_path / "in", 3), out := tmp_path / "my out", samples_per_file=1)
    intact_copy = shutil.copytree(out, tmp_path / "sound")
    for file in live_files(out)[::2]:
        with open(file, "r+b") as stream:
            stream.seek(1000)
            stream.write(b"rust")

    # The verify deployment names the damaged shards, each with its whole cause.
    open_form(page, server, "verify")
    page.get_by_label("Output Dir").fill(f"{out}\n")
    run = submit_form(page, server, "verify")
    assert server.ended(run)["type"] == "FAILED"
    open_artifact(page, server, run, "damaged-shards")
    for _ in at_both_widths(page, "damaged", tmp_path):
        cause = page.get_by_role("row").filter(has_text="shard-00002").get_by_role("cell").last
        expect(cause).to_contain_text("does not match its checksum")
        expect(cause).to_be_in_viewport(ratio=1)
        assert cause.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    open_artifact(page, server, run, "verification")
    for _ in at_both_widths(page, "verification", tmp_path):
        expect(page.get_by_test_id("markdown-display")).to_contain_text(f"fvflow rerun '{out}'")
    page.goto(Path(write_report(str(out), ModelFreeReportSettings()).report).as_uri())
    assert_fits_a_phone(page, "damaged-report-phone", tmp_path)

    # Both of Prefect's UIs give the cause on the run's first screen. Links in notifications open the older one.
    for version, root in enumerate((server.url.removesuffix("/api"), server.ui), 1):
        page.goto(f"{root}/runs/flow-run/{run}")
        assert_first_screen_says(page, "shard-00000 is damaged: .*checksum", f"first-screen-{version}", tmp_path)
        command = shlex.split(page.locator("#fvflow-banner pre").inner_text())
        assert command == ["fvflow", "rerun", str(out), "--shard", "shard-00000,shard-00002"]
        page.get_by_role("link", name="Open the rerun form").click()
        is_filled_in = "text => [...document.querySelectorAll('textarea, input')].some(it => it.value === text)"
        page.wait_for_function(is_filled_in, arg=str(out))
        check_and_screenshot(page, f"filled-form-{version}", tmp_path)

    # The form that the banner links to rebuilds only those shards.
    run = submit_form(page, server, "rerun")
    assert server.ended(run)["type"] == "COMPLETED"
    page.goto(f"{server.ui}/runs/flow-run/{run}?tab=Artifacts")
    for _ in at_both_widths(page, "repaired", tmp_path):
        expect(page.get_by_text("3 of 3 shards are done. Samples: 2 written, 1 reused")).to_be_visible()
        expect(page.locator("#fvflow-banner")).to_have_count(0)
        expect(page.get_by_text("variance")).to_have_count(0)  # three clips are too few to be called unusual
    assert verify_dataset(str(out)).problems == []
    assert_same_rows(out, intact_copy)


@pytest.mark.parametrize(
    ("name", "values", "refusal"),
    [
        ("generate", {}, "[] should be non-empty"),
        ("pipeline", {"preprocess": {"max_height": 32}}, "'input' is a required property"),
        ("preprocess", {"input": ["/in"], "num_frames": 0}, "0 is less than the minimum of 1"),
    ],
)
def test_a_wrong_form_is_refused_at_its_field_and_queues_nothing(page, server, tmp_path, name, values, refusal):
    runs_before = server.request("/flow_runs/count", {})
    parameters = quote(json.dumps({"settings": {"model_path": "tiny", "output_dir": str(tmp_path)} | values}))
    page.goto(f"{server.ui}/deployments/deployment/{server.deployments()[name]['id']}/run?parameters={parameters}")
    with page.expect_response("**/create_flow_run") as answer:
        page.get_by_role("button", name="Submit").click()
    assert not answer.value.ok
    for _ in at_both_widths(page, f"refused-{name}", tmp_path):
        message = page.locator("form").get_by_text(refusal, exact=True)
        message.scroll_into_view_if_needed()
        expect(message).to_be_in_viewport()
    expect(page.get_by_text("not valid under any")).to_have_count(0)
    assert server.request("/flow_runs/count", {}) == runs_before


def test_a_wrong_setting_is_explained_in_the_forms_words_without_a_traceback(page, server, tmp_path):
    values = {"model_path": "tiny", "output_dir": tmp_path, "input": ["/in"], "more": {"gpus_per_worker": 1e-9}}
    run = server.start("preprocess", values)
    page.goto(f"{server.ui}/runs/flow-run/{run}")  # the banner appears without a reload
    state = server.ended(run)
    cause = 'Invalid "Gpus Per Worker": it must be 0, .* "Gpus Per Worker" is under More settings'
    assert re.search(cause, state["message"])
    assert_first_screen_says(page, f"{cause}.*Copy to new run", "wrong-setting", tmp_path)
    expect(page.get_by_text("Failed", exact=True)).to_be_visible(timeout=15_000)  # and no longer Pending
    wait_until(lambda: any(line.startswith("Finished in state") for line in server.logs(run)), 60, 0.5)
    assert [line for line in server.logs(run) if "Traceback" in line or "--gpus" in line] == []
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name="Copy to new run").click()
    expect(page.get_by_label("Output Dir")).to_have_value(str(tmp_path))


def test_fields_that_contradict_each_other_are_named_on_the_first_screen_and_in_the_alert(page, server, tmp_path):
    values = {"model_path": "tiny", "output_dir": tmp_path, "preprocess": {"input": ["/in"]}}
    values |= {"train": {"more": {"base_precision": "fp8"}}, "more": {"notify": "custom-webhook/forms"}}
    with webhook_receiver() as webhook:
        create_webhook_block(server, "forms", webhook.port)
        run = server.start("pipeline", values)
        assert server.ended(run)["type"] == "FAILED"
    cause = '"Base Precision" is for frozen weights. Give "Lora Rank", .* is under train / More settings\\.'
    page.goto(f"{server.ui}/runs/flow-run/{run}")
    assert_first_screen_says(page, f"{cause}.*Copy to new run", "contradiction", tmp_path)
    (message,) = webhook.messages
    assert re.search(cause, message["text"])


def test_a_long_cause_leaves_its_remedy_on_the_first_screen(page, server, tmp_path):
    run = server.start("verify", {"output_dir": tmp_path.joinpath(*["a very long name " * 8 + "x"] * 13)})
    assert server.ended(run)["type"] == "FAILED"
    page.goto(f"{server.ui}/runs/flow-run/{run}")
    assert_first_screen_says(page, "is not an fvflow dataset.*Copy to new run", "long-cause", tmp_path)


def test_a_fields_help_names_other_fields_by_their_labels(page, server, tmp_path):
    open_form(page, server, "train")
    for _ in at_both_widths(page, "help", tmp_path):
        description = page.locator("form").get_by_text('the rank of "Init Lora"')
        description.scroll_into_view_if_needed()
        expect(description).to_be_in_viewport()
    page.get_by_role("tab", name="Show").click()
    expect(page.get_by_text("Gpu Memory (Optional)")).to_be_visible()
    assert "`" not in page.locator("form").first.inner_text()


def test_a_plan_gives_every_size_in_binary_units(page, server, tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data")
    run = server.start("train", QUICK | {"data_path": tmp_path / "data", "output_dir": tmp_path / "o", "dry_run": True})
    assert server.ended(run)["type"] == "COMPLETED"
    open_artifact(page, server, run, "summary")
    plan = page.get_by_test_id("markdown-display")
    for _ in at_both_widths(page, "plan", tmp_path):
        expect(plan).to_contain_text("Host memory on each node")
        assert set(re.findall(r"\d [kKMGT](i?B)\b", plan.inner_text())) == {"iB"}


def test_a_pairs_progress_and_loss_name_each_expert(page, server, two_experts, tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data", model_path=two_experts)
    settings = {"model_path": two_experts, "data_path": tmp_path / "data", "output_dir": tmp_path / "run"}
    run = server.start("train", QUICK | settings | {"lora_rank": 2})
    assert server.ended(run)["type"] == "COMPLETED"
    page.goto(f"{server.ui}/runs/flow-run/{run}?tab=Artifacts")
    for _ in at_both_widths(page, "pair", tmp_path):
        for expert in ("high", "low"):
            expect(page.get_by_text(f"train {expert}-noise expert: 3/3")).to_be_visible()
            expect(page.get_by_text(f"loss-{expert}-noise-expert")).to_be_visible()


def test_generated_videos_are_counted_shown_and_priced(page, server, tmp_path):
    out = tmp_path / "videos"
    settings = {"model_path": "tiny", "output_dir": out, "prompt": ["a red disc"], "num_videos": 5}
    settings |= {"height": 64, "width": 64, "num_frames": 9}
    run = server.start("generate", settings | {"num_inference_steps": 1, "gpu_hour_price": 1000})
    assert server.ended(run)["type"] == "COMPLETED"
    hours = json.loads((out / ".fvflow-hours.json").read_text())["gpu_hours"]
    assert hours > 0  # the worker has held the one GPU that the suite's Ray declares
    page.goto(f"{server.ui}/runs/flow-run/{run}?tab=Artifacts")
    for _ in at_both_widths(page, "generated", tmp_path):
        expect(page.get_by_text(f"GPU-hours now: {hours:.3g}. Cost now: {1000 * hours:.2f}.")).to_be_visible()
        expect(page.get_by_text(f"Generated 5 videos, in {out}. Here are previews of 4.")).to_be_visible()

    open_artifact(page, server, run, "videos")
    previews = page.locator("img[src^='data:image/webp']")
    for _ in at_both_widths(page, "videos", tmp_path):
        expect(previews).to_have_count(4)
        wait_until(lambda: previews.evaluate_all("all => all.every(it => it.naturalWidth > 0)"), 30)

    open_artifact(page, server, run, "costs")
    for _ in at_both_widths(page, "costs", tmp_path):
        cells = page.get_by_role("row").filter(has_text="generate").get_by_role("cell")
        expect(cells).to_have_text(["generate", *[f"{hours:.3g}", f"{1000 * hours:.2f}"] * 2])
        cells.first.scroll_into_view_if_needed()
        expect(cells.first).to_be_in_viewport(ratio=1)
        expect(cells.last).to_be_in_viewport(ratio=1)


def test_a_cancelled_training_says_what_it_saved_and_its_retry_goes_on_from_there(page, server, tmp_path):
    def cancel_after_step(step, attempt):
        wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > step, 600, 0.5)
        page.reload()
        expect(page.locator("#fvflow-banner")).to_have_count(0)
        click_menu_action(page, "Cancel", "Cancel Flow Run")
        assert server.ended(run, attempt)["type"] == "CANCELLED"
        return metrics.read_text().count("\n")

    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "data")
    metrics = tmp_path / "run/metrics.jsonl"
    settings = {"model_path": "tiny", "data_path": tmp_path / "data", "output_dir": tmp_path / "run"}
    run = server.start("train", settings | {"max_train_steps": 10**6, "wandb_mode": "disabled", "gpu_hour_price": 2})
    page.goto(f"{server.ui}/runs/flow-run/{run}")
    saved = cancel_after_step(1, attempt=1)
    assert_first_screen_says(page, f'stopped.*checkpoint at step {saved}. "Retry" goes on', "cancelled", tmp_path)
    assert server.artifacts(run)["loss"]["description"].endswith(f"at step {saved:,}.")
    assert server.artifacts(run)["progress-train"]["description"].startswith(f"train: {saved}/")
    assert [row["Stage"] for row in server.table(run, "costs")] == ["train"]
    wait_until(lambda: server.task_states(run)["train"] == "CANCELLED", 60, 0.5)
    assert [line for line in server.logs(run) if "Crash" in line] == []

    # Previews stand for those of a pipeline's dataset, which a retry does not encode again.
    server.request("/artifacts/", {"key": "previews", "type": "markdown", "data": "rows", "flow_run_id": run})
    earlier = server.artifacts(run)["progress-train"]["id"]
    click_menu_action(page, "Retry", "Retry")
    wait_until(lambda: earlier not in [each["id"] for each in server.of_run("artifacts", run)], 300, 0.5)
    progress = wait_until(lambda: server.artifacts(run).get("progress-train"), 300, 0.2)
    assert int(re.match(r"train: (\d+)/", progress["description"])[1]) >= saved
    assert "previews" in server.artifacts(run)
    assert cancel_after_step(saved, attempt=2) > saved


@pytest.mark.slow
def test_pipeline_is_submitted_cancelled_retried_and_inspected_from_the_ui(page, server, tmp_path):
    def logged_steps():
        return [json.loads(line)["step"] for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []

    # Fill in the pipeline's form and submit it.
    open_form(page, server, "pipeline")
    expect(page.get_by_text("Model Path", exact=True)).to_have_count(1)
    check_and_screenshot(page, "pipeline-form", tmp_path)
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
    check_and_screenshot(page, "pipeline-form-unfolded", tmp_path)
    run = submit_form(page, server, "pipeline")

    # Cancel the run once training has begun.
    metrics = tmp_path / "out/train/metrics.jsonl"
    page.goto(f"{server.ui}/runs/flow-run/{run}")
    wait_until(lambda: logged_steps() or server.request(f"/flow_runs/{run}")["state"]["type"] == "FAILED", 300, 0.5)
    assert fvflow("status", tmp_path / "out", "--json").json["activity"]["total"] == 1500
    page.reload()
    click_menu_action(page, "Cancel", "Cancel Flow Run")
    assert server.ended(run)["type"] == "CANCELLED"
    wait_until(lambda: folder_status(str(metrics.parent)).state == "incomplete")

    # Retry: training resumes at the cancelled step, and logs each step exactly once.
    cancelled_at = logged_steps()[-1]
    page.reload()
    click_menu_action(page, "Retry", "Retry")
    assert server.ended(run, attempt=2, seconds=700)["type"] == "COMPLETED"
    assert json.loads((tmp_path / "out/train/summary.json").read_text())["resumed_from"] == cancelled_at < 1500
    assert logged_steps() == list(range(1, 1501))

    # The pipeline's own page has the artifacts and logs of all its stages.
    expected_artifacts = {"progress-train", "shards", "rejections", "warnings", "loss", "ssim", "videos", "summary"}
    expected_artifacts.add("previews")  # of the first attempt
    assert expected_artifacts <= server.artifacts(run).keys()
    assert all("base_ssim_mean" in row for row in server.table(run, "ssim"))
    assert "1 captions are longer than 512 tokens" in server.artifacts(run)["warnings"]["data"]
    for line in ("train: started", r"train: 1500/1500 .*/s.* loss", "1 captions are longer"):
        wait_until(lambda: any(re.match(line, each) for each in server.logs(run)), 60, 0.5)  # noqa: B023
    open_artifact(page, server, run, "loss")
    page.wait_for_function("() => document.querySelector('img[alt=loss]')?.naturalWidth > 0")
    check_and_screenshot(page, "loss", tmp_path)
    open_artifact(page, server, run, "summary")
    expect(page.get_by_text("SSIM of the base model on the same cases").first).to_be_visible()
    check_and_screenshot(page, "pipeline", tmp_path)

    # The summary links to the training stage and to the report.
    links = {
        name: page.get_by_role("link", name=name, exact=True).get_attribute("href") for name in ("train", "Report")
    }
    page.goto(links["train"])
    expect(page.get_by_text("Completed").first).to_be_visible()
    page.goto(links["Report"])
    expect(page.get_by_role("heading", level=2)).to_have_text(["Dataset", "Training", "Validation"])
    assert_fits_a_phone(page, "pipeline-phone", tmp_path)
