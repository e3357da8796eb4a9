"""Tests the pages of `fvflow serve` over HTTP. test_live_pages.py uses them in Chromium."""

import base64
import html
import json
import os
import re
import shutil
import time
from pathlib import Path
from uuid import uuid4

import pytest

from fastvideo_core import compare_snapshots, export_run, generate_from_prompts, generate_videos
from fastvideo_core.curation.folder import RECORD, CurationFolder
from fastvideo_core.evaluation.nightly.evidence import NightlyResult
from fastvideo_core.evaluation.nightly.folder import NightlyFolder
from fastvideo_core.files.storage import Storage
from fastvideo_core.report.live import index_page
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ModelFreeReportSettings
from fastvideo_core.report.status import folder_status
from fastvideo_core.training.chosen_step import read_chosen_step
from tests.support.datasets import build
from tests.support.deployments import HOSTILE
from tests.support.footage import curate, film, rows_of, shot
from tests.support.media import sidecar_folder, textured, write_video
from tests.support.pages import PUBLIC_URL, at_work, pages_client, plan_steps, text_of, write_snapshot
from tests.support.runs import write_training, write_validation
from tests.support.training import trained

QUICK = {"prompt": "a disc", "num_inference_steps": 1, "height": 32, "width": 32, "num_frames": 1}


@pytest.fixture
def client(tmp_path):
    return pages_client(tmp_path / "records")


def url_of(client, folder, **fields):
    return client.post("/api/pages", json={"location": str(folder), **fields}).json()["url"]


def report_of(folder):
    return Path(write_report(str(folder), ModelFreeReportSettings()).report).read_text()


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    root = tmp_path_factory.mktemp("curated")
    film(root / "in/a.mp4", shot(1), shot(2))
    (root / "in/a.txt").write_text(f"</textarea>{HOSTILE}")
    curate(root / "in", root / "out")
    return root / "out"


@pytest.fixture
def sheet(client, curated, tmp_path):
    """Return the address of the contact sheet of tmp_path/out."""
    overview = client.get(url_of(client, shutil.copytree(curated, tmp_path / "out"))).text
    return re.search(r'href="([^"]+/clips)\?', overview)[1]


@pytest.fixture
def clip(client, sheet):
    return re.search(r'data-clip="([^"]+)"', client.get(sheet).text)[1]


@pytest.mark.parametrize("authorization", ["", "Basic bWU6d3Jvbmc="])
def test_nothing_is_shown_or_changed_without_the_password(client, sheet, clip, tmp_path, authorization):
    headers = {"Authorization": authorization}
    answers = [client.get(path, headers=headers) for path in ("/pages/", sheet)]
    answers += [client.post(path, headers=headers, json={"keep": False}) for path in (clip, "/api/pages")]
    assert [answer.status_code for answer in answers] == [401] * 4
    assert not any(str(tmp_path) in answer.text for answer in answers)
    assert rows_of(tmp_path / "out")[0]["keep"] == "true"


@pytest.mark.parametrize("origin", ["https://other.example", "http://testserver:81", "null"])
def test_edit_from_another_site_is_refused_even_with_the_password(client, clip, tmp_path, origin):
    assert client.post(clip, json={"keep": False}, headers={"Origin": origin}).status_code == 403
    assert rows_of(tmp_path / "out")[0]["keep"] == "true"


@pytest.mark.parametrize("origin", ["http://testserver", PUBLIC_URL])
def test_edit_from_the_servers_own_or_public_address_is_saved(client, clip, tmp_path, origin):
    client.post(clip, json={"keep": False}, headers={"Origin": origin})
    assert rows_of(tmp_path / "out")[0]["keep"] == "false"


def test_other_sites_may_not_frame_a_page(client):
    answer = client.get("/pages/", headers={"Authorization": ""})
    assert answer.headers["Content-Security-Policy"] == "frame-ancestors 'none'"


def test_caption_is_sent_as_text(client, sheet):
    (caption, _) = re.findall(r"<textarea[^>]*>([^<]*)</textarea>", client.get(sheet).text)
    assert html.unescape(caption) == f"</textarea>{HOSTILE}"


def test_only_the_changed_card_is_sent_again(client, sheet, clip):
    known = ",".join(re.findall(r'data-digest="(\w+)"', client.get(sheet).text))
    client.post(clip, json={"keep": False})
    assert re.findall(r'data-clip="([^"]+)"', client.get(sheet, headers={"X-Known-Parts": known}).text) == [clip]


def test_damaged_table_gives_its_cause(client, sheet, tmp_path):
    table = tmp_path / "out/clips.csv"
    table.write_text(table.read_text().replace(",true,", ",perhaps,", 1))
    assert "Write true or false" in client.get(sheet).json()["error"]


def test_malformed_edit_is_refused(client, clip):
    assert "malformed" in client.post(clip, json={"file_name": "b.mp4"}).json()["error"]


@pytest.mark.parametrize(("location", "remedy"), [("out", "full path"), ("{}", "nothing to report on")])
def test_wrong_folder_is_refused(client, tmp_path, location, remedy):
    assert remedy in client.post("/api/pages", json={"location": location.format(tmp_path)}).json()["error"]


def test_list_has_each_folder_once_with_its_state_and_latest_job(tmp_path):
    job = {"id": str(uuid4()), "name": "bold-fox", "state_type": "CANCELLED"}
    client = pages_client(tmp_path / "records", [job])
    for run in (tmp_path / "rex/train", tmp_path / "tom"):
        write_training(run, [1.0] * 3)
        plan_steps(run, 10)
    url_of(client, tmp_path / "rex")
    url_of(client, tmp_path / "rex/train")
    url_of(client, tmp_path / "tom", run=job["id"])
    with at_work(tmp_path / "rex/train"):
        text = text_of(client.get("/pages/").text).replace(str(tmp_path), "")
    assert "tom /tom Training stopped step 3 of 10 Latest job: bold-fox cancelled" in text
    assert "rex /rex Training running train 3 of 10 3.50 s left" in text
    assert text.count("Training") == 2


def listed(client, folder):
    """Return what the list says of a folder's stages."""
    url_of(client, folder)
    return text_of(client.get("/pages/").text).partition(str(folder))[2].strip()


@pytest.mark.parametrize(
    ("min_ssim", "passed", "badge"), [(0.9, False, "failed"), (0.5, True, "passed"), (None, True, "complete")]
)
def test_list_has_the_outcome_of_a_validations_gate(client, tmp_path, min_ssim, passed, badge):
    write_validation(tmp_path, textured(1), min_ssim=min_ssim, passed=passed)
    assert listed(client, tmp_path) == f"Validation {badge}"


@pytest.mark.parametrize(("passed", "badge"), [(False, "failed"), (True, "passed")])
def test_list_has_the_outcome_of_a_students_gate(client, tmp_path, passed, badge):
    (tmp_path / "judgement.json").write_text(json.dumps({"passed": passed}))
    assert listed(client, tmp_path) == f"Judgement {badge}"


@pytest.mark.parametrize(
    ("statuses", "accepted", "badge"),
    [
        (["passed", "regressed"], False, "regressed"),
        (["regressed", "passed"], False, "passed"),
        (["regressed"], True, "accepted"),
        ([], False, "incomplete"),
    ],
)
def test_list_has_the_outcome_of_the_newest_nightly(client, tmp_path, statuses, accepted, badge):
    folder = NightlyFolder(str(tmp_path / "nightly"))
    folder.claim()
    for day, status in enumerate(statuses, 1):
        result = NightlyResult(run=f"2026010{day}-000000-000abc", status=status, checks=[], accepted=accepted)
        folder.storage.write(f"history/{result.run}.json", result.model_dump_json().encode())
    assert listed(client, tmp_path / "nightly") == f"Nightly {badge}"


def test_dataset_with_a_failed_shard_is_listed_as_failed(client, tmp_path):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data", samples_per_file=1, failing=["shard-00001"])
    assert listed(client, tmp_path / "data") == "Dataset failed 1 rows and 1 failed"


def test_curation_with_a_failed_clip_is_listed_as_failed(client, curated, tmp_path):
    folder = CurationFolder(str(shutil.copytree(curated, tmp_path / "out")))
    record = json.loads(folder.storage.read(RECORD))
    record["summary"]["failed"] = 1
    folder.storage.write(RECORD, json.dumps(record).encode())
    assert listed(client, tmp_path / "out") == "Curation failed 2 clips and 1 failed"


def test_training_that_ended_early_is_stopped_on_its_page_and_incomplete_in_json(client, tmp_path):
    write_training(tmp_path, [1.0] * 3)
    plan_steps(tmp_path, 10)
    assert "Training stopped" in text_of(client.get(url_of(client, tmp_path)).text)
    assert folder_status(str(tmp_path)).model_dump()["state"] == "incomplete"


def test_validation_is_running_while_its_job_is(tmp_path):
    job = {"id": str(uuid4()), "name": "bold-fox", "state_type": "RUNNING"}
    client = pages_client(tmp_path / "records", [job])
    (tmp_path / "ssim.json").write_text("{}")
    assert "Validation running" in text_of(client.get(url_of(client, tmp_path, run=job["id"])).text)


def test_each_jobs_progress_is_listed_once_with_its_run(tmp_path):
    jobs = {name: {"id": str(uuid4()), "name": name, "state_type": "RUNNING"} for name in ("train", "validation")}
    client = pages_client(tmp_path / "records", jobs.values())
    write_training(tmp_path / "rex/train", [1.0] * 3)
    plan_steps(tmp_path / "rex/train", 10)
    (tmp_path / "rex/validation").mkdir()
    (tmp_path / "rex/validation/ssim.json").write_text("{}")
    url_of(client, tmp_path / "rex")
    for name, job in jobs.items():
        url_of(client, tmp_path / "rex" / name, run=job["id"])
        client.put(f"/api/pages/activity/{job['id']}", json={"step": name, "done": 3, "total": 10})
    with at_work(tmp_path / "rex/train"):
        assert re.findall(r"(\w+) 3 of 10", text_of(client.get("/pages/").text)) == ["train", "validation"]


def test_sent_sheet_says_how_many_clips_it_leaves_out(curated, tmp_path, monkeypatch):
    out = shutil.copytree(curated, tmp_path / "out")
    assert "This file shows" not in report_of(out)
    monkeypatch.setattr("fastvideo_core.report.curation._CLIPS_IN_A_REPORT", 1)
    assert re.search("This file shows 1 of the 2 clips.*fvflow serve", text_of(report_of(out)))


def test_report_of_a_running_run_has_its_state_and_time_left(tmp_path):
    write_training(tmp_path, [1.0] * 10, step_time=3)
    plan_steps(tmp_path, 110)
    with at_work(tmp_path):
        assert "train 10 of 110 5.0 min left Training running" in text_of(report_of(tmp_path))


@pytest.mark.parametrize(
    ("is_finished", "checksum", "state"), [(True, 7, "passed"), (False, 7, "outdated"), (True, 8, "outdated")]
)
def test_validation_is_current_only_for_the_runs_final_weights(tmp_path, is_finished, checksum, state):
    write_training(tmp_path / "train", [1.0])
    write_snapshot(tmp_path / "train", 1, checksum, name="export")
    if is_finished:
        (tmp_path / "train/summary.json").write_text("{}")
    write_validation(tmp_path / "validation", textured(1), min_ssim=0.5, passed=True, weights_checksum=7)
    assert f"Validation {state}" in text_of(report_of(tmp_path))


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """A run of three snapshots. Without a held-out loss, the last is the best."""
    root = tmp_path_factory.mktemp("compared")
    build(sidecar_folder(root / "in", 2), root / "data")
    trained(root / "data", root / "rex", lora_rank=2, snapshot_steps=1)
    compare_snapshots({"run": root / "rex", **QUICK})
    return root / "rex"


@pytest.fixture
def run(compared, tmp_path):
    return shutil.copytree(compared, tmp_path / "rex", symlinks=True)


def choose(client, run, step):
    page = client.get(url_of(client, run / "comparison")).text
    return client.post(re.search(r'data-post="([^"]+)"', page)[1], json={"step": step})


def exported_step(run):
    return str(export_run({"run": run, "output_dir": run.parent / uuid4().hex}).step)


def test_export_takes_the_chosen_step_even_after_another_comparison(client, run):
    choose(client, run, 1)
    compare_snapshots({"run": run, **QUICK})
    assert exported_step(run) == "1"


def test_undoing_the_choice_gives_the_best_step_again(client, run):
    choose(client, run, 1)
    choose(client, run, None)
    assert exported_step(run) == "3"


def test_export_warns_if_the_chosen_snapshot_is_gone(client, run, caplog):
    choose(client, run, 1)
    shutil.rmtree(run / "export-1")
    assert exported_step(run) == "3"
    assert "You chose step 1, whose snapshot has since been deleted" in caplog.text


def test_choice_in_a_copied_run_leaves_the_original_alone(client, run, compared):
    choose(client, run, 1)
    assert read_chosen_step(str(compared), by_user=True) is None


def test_commands_on_a_copied_runs_page_name_the_copy(client, run):
    text = text_of(client.get(url_of(client, run / "comparison")).text)
    assert f"--model-path {run}/export-3 " in text
    assert f"fvflow export {run} --step 3" in text


def test_earlier_comparison_is_not_shown_as_the_result_of_the_running_one(run, tmp_path):
    job = {"id": str(uuid4()), "name": "bold-fox", "state_type": "RUNNING"}
    client = pages_client(tmp_path / "records", [job])
    assert "these results may be replaced" in client.get(url_of(client, run / "comparison", run=job["id"])).text


def test_step_that_was_trained_anew_cannot_be_chosen_by_its_old_videos(client, run):
    write_snapshot(run, 1, checksum=99)
    assert "Compare it again" in choose(client, run, 1).json()["error"]


def test_comparison_is_outdated_once_the_run_has_gone_on(run):
    assert "Comparison outdated" not in text_of(report_of(run / "comparison"))
    write_snapshot(run, 4, checksum=4)
    assert "Comparison outdated" in text_of(report_of(run / "comparison"))


def test_list_of_folders_calls_an_outdated_comparison_outdated(run):
    write_snapshot(run, 4, checksum=4)
    folder = str(run / "comparison")
    assert "outdated" in text_of(index_page({folder: None}, {folder: "page"})).split()


def test_validation_records_the_weights_that_it_is_of(run):
    generate_videos({"model_path": run, "output_dir": run / "videos", "num_inference_steps": 1, "max_samples": 1})
    exported = json.loads((run / "export/fvflow.json").read_text())
    assert json.loads((run / "videos/ssim.json").read_text())["weights_checksum"] == exported["weights_checksum"]


def captions_of_videos(page):
    return re.findall(r'<video src="data:video/mp4.*?class="caption"[^>]*>([^<]*)', page, re.DOTALL)


@pytest.mark.parametrize(
    ("generate", "flag"), [(generate_from_prompts, "prompt_file"), (generate_videos, "validation_dataset_file")]
)
def test_videos_appear_with_their_prompts_as_they_are_made(client, compared, tmp_path, generate, flag):
    def look(stage, done, total):
        shown[done] = captions_of_videos(client.get(url).text)

    shown = {}
    url = url_of(client, tmp_path / "out", run=str(uuid4()))
    (tmp_path / "prompts.txt").write_text("a disc\na <b>square\n")
    settings = {name: value for name, value in QUICK.items() if name != "prompt"}
    settings |= {"model_path": compared, flag: tmp_path / "prompts.txt", "output_dir": tmp_path / "out"}
    generate(settings, on_progress=look)
    assert shown[1] == ["a disc"]
    assert shown[2] == ["a &lt;b&gt;square", "a disc"]


def test_generation_shows_its_newest_videos_and_no_others(client, tmp_path):
    for seed in range(8):
        video = write_video(tmp_path / f"disc-{seed}-0123abcd.mp4", textured(1))
        os.utime(video, (0, 100 - seed))
        video.with_suffix(".json").write_text(json.dumps({"prompt": f"disc {seed}"}))
    write_video(tmp_path / "holiday.mp4", textured(1))
    page = client.get(url_of(client, tmp_path)).text
    assert captions_of_videos(page) == [f"disc {seed}" for seed in range(6)]
    assert "the newest 6 of 8 videos" in page


@pytest.mark.slow
def test_files_in_an_object_store_are_listed_from_the_newest(bucket):
    storage = Storage(bucket)
    storage.write("a", b"older")
    time.sleep(1.1)  # S3 records whole seconds
    storage.write("b", b"newer")
    storage.write("folder/c", b"below")
    assert storage.newest_first() == ["b", "a"]


def test_report_shows_the_choice_and_has_no_controls_to_change_it(client, run):
    choose(client, run, 2)
    page = report_of(run / "comparison")
    assert "You chose step 2." in text_of(page)
    assert "data-post" not in page
    assert "connect-src" not in page


def test_report_is_titled_by_its_run(run):
    assert "<title>rex / comparison · fvflow report</title>" in report_of(run / "comparison")


def test_chart_has_labels_a_tick_at_each_snapshot_and_a_mark_on_the_best(run):
    file = run / "comparison/comparison.json"
    losses = {"held_out_loss": {"0": [9.5], "130": [8.5], "470": [9.0]}, "sigmas": [0.5], "best_step": 130}
    file.write_text(json.dumps(json.loads(file.read_text()) | losses))
    chart = base64.b64decode(re.search(r'svg\+xml;base64,([^"]+)"', report_of(file.parent))[1]).decode()
    assert {"0", "130", "470", "step", "loss", "best: 130"} <= set(re.findall(r">([^<]+)</text>", chart))


def test_comparison_of_some_steps_leaves_the_full_page_and_its_best_step(run):
    full_page = (run / "comparison/report.html").read_bytes()
    some = compare_snapshots({"run": run, "steps": 1, **QUICK})
    assert "The best step is 1" in Path(some.report).read_text()
    assert (run / "comparison/report.html").read_bytes() == full_page
    assert read_chosen_step(str(run)) == (3, 3)


def test_export_takes_its_samples_from_a_comparison_of_some_steps_too(run):
    compare_snapshots({"run": run, "steps": 1, **QUICK, "prompt": "a square"})
    assert len(export_run({"run": run, "step": 1}).samples) == 2
