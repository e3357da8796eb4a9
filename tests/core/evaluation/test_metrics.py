"""Tests of the cache of generated videos and of custom metrics, using the example metric from the guide."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastvideo_core import compare_snapshots, generate_from_prompts, generate_videos
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ModelFreeReportSettings
from fastvideo_core.sampling.sampler import Sampler
from tests.released.recipes import SAMPLING
from tests.support.extensions import example, installed
from tests.support.loras import SIZE, generated_frames
from tests.support.media import write_sample

CODE, ENTRY_POINTS = example("A metric")
RELEASED = Path(__file__).parents[2] / "released/format-2-jobs"


@pytest.fixture
def flashing_plugin(tmp_path):
    """Install the guide's `flashing` metric as a plugin."""
    with installed(tmp_path / "package", CODE, ENTRY_POINTS):
        yield


@pytest.fixture
def sampled_captions(monkeypatch):
    """Record the caption of every video that is sampled, as opposed to read from the cache."""
    captions = []
    latents = Sampler.latents

    def recording(sampler, case, *rest):
        captions.append(case.caption)
        return latents(sampler, case, *rest)

    monkeypatch.setattr(Sampler, "latents", recording)
    return captions


def generate(folder, **options):
    return generate_from_prompts({"model_path": "tiny", "prompt": "a red disc", "output_dir": folder} | SIZE | options)


def validate(folder, rows, **options):
    (folder / "rows.json").write_text(json.dumps(rows))
    paths = {"validation_dataset_file": folder / "rows.json", "output_dir": folder / "validation"}
    return generate_videos({"model_path": "tiny"} | paths | SIZE | options)


def test_metric_added_later_reads_cached_uncompressed_frames_without_sampling(
    tmp_path, flashing_plugin, sampled_captions
):
    (frames,) = generated_frames(tmp_path / "out")
    summary = generate(tmp_path / "out", metrics="flashing")
    assert sampled_captions == ["a red disc"]
    expected = np.abs(np.diff(frames.mean(axis=(1, 2, 3)))).mean()
    assert summary.videos[0].metrics == summary.metrics == {"flashing": pytest.approx(expected, rel=1e-9)}


def test_metric_is_recomputed_only_when_its_version_changes(tmp_path):
    constant = CODE.replace("np.abs(np.diff(brightness))", "7")
    values = []
    for number, code in enumerate([CODE, constant, constant.replace("version = 1", "version = 2")]):
        with installed(tmp_path / f"package-{number}", code, ENTRY_POINTS):
            values.append(generate(tmp_path / "out", metrics="flashing").metrics["flashing"])
    assert values[0] == values[1] != 7
    assert values[2] == 7


def test_validation_metrics_appear_in_the_summary_json_and_report(tmp_path, flashing_plugin):
    summary = validate(tmp_path, ["a"], metrics="flashing,motion")
    assert f"flashing: mean {summary.metrics['flashing']:.4g}" in summary.describe()
    stored = json.loads((tmp_path / "validation/ssim.json").read_text())
    assert list(stored["videos"][0]["metrics"]) == ["flashing", "motion"]
    assert "mean flashing" in Path(write_report(summary.output_dir, ModelFreeReportSettings()).report).read_text()


def test_repeated_validation_gives_the_same_result_without_sampling(tmp_path, sampled_captions):
    write_sample(tmp_path, "a.mp4", "a")
    rows = [{"caption": "a", "video_path": "a.mp4"}]
    assert validate(tmp_path, rows) == validate(tmp_path, rows)
    assert sampled_captions == ["a"]


def test_validation_with_a_different_seed_samples_a_new_video(tmp_path):
    assert validate(tmp_path, ["a"], seed=1).videos[0].sha256 != validate(tmp_path, ["a"], seed=2).videos[0].sha256


def test_rows_with_the_same_caption_share_a_video_but_are_scored_separately(tmp_path, sampled_captions):
    write_sample(tmp_path, "a.mp4", "a")
    write_sample(tmp_path, "b.mp4", "b", seed=5)
    first, second = validate(tmp_path, [{"caption": "a", "video_path": name} for name in ("a.mp4", "b.mp4")]).videos
    assert sampled_captions == ["a"]
    assert first.ssim_mean != second.ssim_mean


def test_generate_and_validate_share_videos_through_a_common_video_store(tmp_path, sampled_captions):
    (generated,) = generate(tmp_path / "out", seed=3, video_store=tmp_path / "store").videos
    (validated,) = validate(tmp_path, [{"caption": "a red disc", "seed": 3}], video_store=tmp_path / "store").videos
    assert sampled_captions == ["a red disc"]
    assert Path(validated.video).read_bytes() == Path(generated.video).read_bytes()


def test_comparison_from_an_earlier_release_is_measured_on_its_mp4_files(
    tmp_path, flashing_plugin, sampled_captions, caplog
):
    run = shutil.copytree(RELEASED, tmp_path / "stored") / "lora"
    summary = compare_snapshots(SAMPLING | {"run": run, "metrics": "flashing"})
    assert sampled_captions == []
    assert "measured on the mp4" in caplog.text
    assert summary.metrics == {cell.step: cell.metrics for cell in summary.cells}
    assert "Mean flashing" in Path(summary.report).read_text()


def test_nan_metric_fails_the_command_but_the_video_stays_cached(tmp_path):
    code = CODE.replace("np.abs(np.diff(brightness))", "np.nan")
    with installed(tmp_path / "package", code, ENTRY_POINTS), pytest.raises(WorkError, match="'flashing' failed"):
        generate(tmp_path / "out", metrics="flashing")
    assert generate(tmp_path / "out").videos[0].reused


@pytest.mark.parametrize(("name", "message"), [("moton", "There is no metric 'moton'"), ("ssim", "needs references")])
def test_unknown_or_inapplicable_metric_is_refused(tmp_path, name, message):
    with pytest.raises(RequestError, match=message):
        generate(tmp_path, metrics=name)
