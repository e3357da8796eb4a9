"""Tests of report.html, read with an HTML parser and a video decoder. test_browser_reports.py uses Chromium."""

import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser

import av
import numpy as np
import pytest

from fastvideo_core.dataset.metadata_files import write_metadata_file
from fastvideo_core.downsample import bin_means, evenly_spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.tiny.demo import DEMO_SCENES
from fastvideo_core.report import charts
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.report.status import folder_status
from fastvideo_core.sampling.results import ScoredVideo
from tests.support import reference
from tests.support.datasets import build
from tests.support.deployments import HOSTILE
from tests.support.media import sidecar_folder, textured, write_sample
from tests.support.runs import write_training, write_validation


class Page(HTMLParser):
    """Writes a folder's report and parses it."""

    def __init__(self, folder, **settings):
        super().__init__()
        self.summary = write_report(str(folder), ReportSettings(**settings))
        self.elements = []
        self.texts = []
        self.feed(Storage(str(folder)).read("report.html").decode())
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def embedded(self, tag, alt=""):
        """Return the decoded data URL of each `tag` element whose alt text starts with `alt`."""
        found = (each for name, each in self.elements if name == tag and each.get("alt", "").startswith(alt))
        return [base64.b64decode(each["src"].partition(",")[2]) for each in found]

    def videos(self):
        """Return each embedded video as a float array [T, H, W, 3]."""
        containers = (av.open(io.BytesIO(data)) for data in self.embedded("video"))
        return [np.stack([f.to_ndarray(format="rgb24") for f in each.decode()]).astype(float) for each in containers]


@pytest.mark.parametrize("normalised", [False, True])
def test_decoded_latents_are_shown_beside_their_source_frames(tmp_path, normalised):
    frames = DEMO_SCENES[0].render(18, 64)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.mp4").write_bytes(encode_mp4(frames, 16))
    (tmp_path / "in/a.txt").write_text("a disc")
    size = {"max_height": 64, "max_width": 64}
    build(tmp_path / "in", tmp_path / "out", clips_per_video=2, normalize_latents=normalised, **size)
    for video, own_start, other_start in zip(Page(tmp_path / "out").videos(), (0, 9), (9, 0), strict=True):
        source, decoded = np.split(video, 2, axis=2)
        right = frames[own_start : own_start + 9]
        wrong = frames[other_start : other_start + 9]
        assert np.abs(source - right).mean() < np.abs(source - wrong).mean() / 2
        assert np.abs(decoded - source).mean() > 0
        assert np.abs(decoded - right).mean() < min(20, np.abs(decoded - wrong).mean())


def test_dataset_report_shows_counts_escapes_text_and_is_self_contained(tmp_path, output):
    folder = sidecar_folder(tmp_path / "in", 3)
    write_sample(folder, "<i>short.mp4", HOSTILE, count=5)
    write_sample(folder, "<u>empty.mp4", HOSTILE).write_bytes(b"")
    build(folder, output, frame_buckets="5", samples_per_file=1, failing=["shard-00001"])
    page = Page(output)
    for expected in ("samples 5", "t2v rows 3", "rejected 1", "failed 1", "32x32x9 2", "32x32x5 1", "empty 1"):
        assert expected in page.text
    assert "shard-00001 failed 0 1 the node was lost" in page.text
    assert re.search(r"Time in each model .* vae [\d.]+ s", page.text)
    assert len(page.embedded("img", "The mean and deviation")) == 1

    # Captions and file names are escaped.
    assert {HOSTILE, "<i>short.mp4", "<u>empty.mp4"} <= set(page.texts)
    assert {tag for tag, _ in page.elements} & {"script", "i", "u"} == set()

    # The page links to no other file.
    links = [value for _, each in page.elements for name, value in each.items() if name in ("src", "href")]
    assert [link for link in links if not link.startswith(("data:", "#"))] == []


def test_changed_or_missing_source_video_is_not_shown(tmp_path):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "out")
    write_sample(tmp_path / "in", "1.mp4", "clip number 1", seed=5)
    assert [video.shape[2] for video in Page(tmp_path / "out").videos()] == [64, 32]
    shutil.rmtree(tmp_path / "in")
    assert Page(tmp_path / "out").text.count("Its source has changed, or cannot be read") == 2


def test_second_report_shows_the_same_rows_without_decoding_them(tmp_path, monkeypatch):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "out")
    first = Page(tmp_path / "out")
    monkeypatch.setattr("fastvideo_core.preprocess.worker.previews.Previewer", None)
    second = Page(tmp_path / "out")
    assert len(second.embedded("video")) == 2
    assert second.embedded("video") == first.embedded("video")
    assert re.findall(r"SSIM [\d.]+", second.text) == re.findall(r"SSIM [\d.]+", first.text)


def test_source_edited_after_a_report_is_left_out_of_the_next(tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "out")
    assert Page(tmp_path / "out").videos()[0].shape[2] == 64
    write_sample(tmp_path / "in", "0.mp4", "clip number 0", seed=5)
    assert Page(tmp_path / "out").videos()[0].shape[2] == 32


def test_other_preview_length_is_not_taken_from_an_earlier_report(tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "out")
    assert len(Page(tmp_path / "out").videos()[0]) == 9
    assert len(Page(tmp_path / "out", preview_frames=5).videos()[0]) == 5


def test_missing_model_omits_only_the_previews(tmp_path):
    build(
        sidecar_folder(tmp_path / "in", 1), tmp_path / "out", model_path=shutil.copytree(reference.T2V, tmp_path / "m")
    )
    shutil.rmtree(tmp_path / "m")
    page = Page(tmp_path / "out")
    assert "No row is shown" in page.text
    assert "t2v rows 1" in page.text
    assert page.videos() == []


def test_trajectory_is_shown_as_its_states_with_their_timesteps(tmp_path):
    (tmp_path / "prompts.txt").write_text("a disc\n")
    build(tmp_path / "prompts.txt", tmp_path / "out", preprocess_task="ode_trajectory", num_inference_steps=4)
    page = Page(tmp_path / "out")
    assert re.findall(r"t = (\d+)", page.text) == ["1000", "938", "833", "625", "0"]  # 5000 s / (1 + 4 s)
    assert len(set(page.embedded("img", "The state"))) == 5


@pytest.mark.slow
def test_report_size_stays_small_for_a_million_rows(tmp_path):
    """The manifest lists one real shard many times over. Its file is all that the previews read."""
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "out")
    small = Page(tmp_path / "out").summary.bytes
    path = max((tmp_path / "out/_fvflow/manifests").iterdir())
    manifest = json.loads(path.read_text())
    (shard,) = manifest["shards"]
    failed = shard | {"file": None, "state": "failed", "error": "lost " * 1000, "rows": 200}
    manifest["shards"] += [failed | {"name": f"shard-{number:05d}"} for number in range(1, 5000)]
    manifest["counts"] |= {"rows": 10**6, "buckets": {f"32x32x{number}": 1000 for number in range(1000)}}
    verdict = {"file_name": "a.mp4", "caption": "long " * 100, "reason": "empty", "detail": "It is empty."}
    manifest["verdicts"] = write_metadata_file(Storage(str(tmp_path / "out")), "verdicts", [verdict] * 50_000)
    path.write_text(json.dumps(manifest))
    page = Page(tmp_path / "out")
    assert "t2v rows 1,000,000" in page.text
    assert "and 4,969 more" in page.text
    assert page.summary.bytes < small + 120_000  # most of which is the 300 rejected files that it names


def test_report_of_a_moved_training_run_shows_curves_and_the_newest_videos(tmp_path):
    write_training(tmp_path / "first", [1 / step for step in range(1, 50_001)])
    with (tmp_path / "first/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 50001, "train_loss": 0.25, "held_out_loss": 0.75}\n{"step": 500')
    for step in (20, 100):
        write_validation(
            tmp_path / "first/validation", textured(1), HOSTILE, step / 200, f"step_{step}.json", step=step
        )
    write_validation(tmp_path / "first/videos", textured(2), min_ssim=0.9, passed=False)
    page = Page((tmp_path / "first").rename(tmp_path / "run"))
    assert page.summary.sections == ["training", "validation"]
    for expected in (
        "last loss 0.25",
        "held-out loss 0.75",
        "Generated at step 100",
        "SSIM 0.500",
        "Validation outdated",
    ):
        assert expected in page.text
    assert HOSTILE in page.texts
    assert b"held out" in page.embedded("img", "Loss")[0]
    assert len(page.embedded("img", "SSIM by frame")) == 2
    assert len(page.embedded("img", "Mean SSIM")) == 1
    assert np.abs(page.videos()[1] - textured(2)).mean() < np.abs(page.videos()[1] - textured(1)).mean() / 3
    assert page.summary.bytes < 150_000


def test_report_refuses_an_unknown_folder_and_never_overwrites_a_user_file(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(RequestError, match="nothing to report on"):
        Page(tmp_path)
    write_training(tmp_path, [1.0])
    with pytest.raises(RequestError, match="never overwritten"):
        Page(tmp_path)
    write_report(str(tmp_path), ReportSettings(output_file=tmp_path / "other.html"))
    assert (tmp_path / "report.html").read_text() == "mine"
    assert (tmp_path / "other.html").exists()


def test_evenly_spaced_picks_items_up_to_the_requested_count():
    assert [evenly_spaced(range(9), count) for count in (0, 1, 3, 20)] == [[], [8], [0, 4, 8], list(range(9))]


def test_bin_means_averages_a_series_into_at_most_the_requested_bins():
    assert bin_means([1, 3, 5, 7, 9, 11], 3) == [2, 6, 10]
    assert bin_means([2], 3) == [2]
    assert bin_means([], 3) == []


@pytest.mark.parametrize("scored", [[0, 1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3]], ids=["t2v", "i2v", "flf2v"])
def test_ssim_chart_plots_each_score_at_its_frame_index(tmp_path, monkeypatch, scored):
    write_validation(tmp_path, np.zeros((5, 32, 32, 3), np.uint8))
    summary = json.loads((tmp_path / "ssim.json").read_text())
    plotted_frames = []
    summary["videos"][0]["ssim_by_frame"] = [0.5] * len(scored)
    (tmp_path / "ssim.json").write_text(json.dumps(summary))
    monkeypatch.setattr(charts, "lines", lambda series, *_, **__: plotted_frames.extend(series[""][0]))
    Page(tmp_path)
    assert plotted_frames == scored


def test_distillation_status_follows_the_latest_stage(tmp_path):
    (tmp_path / "prompts.txt").write_text("a red disc\n")
    for name in ("dataset", "rollouts"):
        build(tmp_path / "prompts.txt", tmp_path / "out" / name, preprocess_task="text_only")
        assert folder_status(str(tmp_path / "out")).output_dir == str(tmp_path / "out" / name)
    write_training(tmp_path / "out/ode_init", [1.0])
    status = folder_status(str(tmp_path / "out"))
    assert status.output_dir == str(tmp_path / "out/ode_init")
    assert status.state == "incomplete"


def test_preview_in_a_folder_named_base_is_not_the_base_models_video(tmp_path):
    folder = tmp_path / "base"
    (folder / "base").mkdir(parents=True)
    (folder / "video_0.mp4").write_bytes(encode_mp4(DEMO_SCENES[0].render(5), 16))
    (folder / "base/video_0.mp4").write_bytes(encode_mp4(DEMO_SCENES[0].render(9), 16))
    preview = ScoredVideo(caption="a cat", video=f"{folder}/video_0.mp4").preview(str(folder))
    assert len(preview.film.frames) == 5
