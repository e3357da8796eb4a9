"""The store of videos, and the guide's metric on it."""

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
def flicker(tmp_path):
    with installed(tmp_path / "package", CODE, ENTRY_POINTS):
        yield


@pytest.fixture
def sampled(monkeypatch):
    """The captions of the videos that have been sampled."""
    captions = []
    latents = Sampler.latents

    def recording(sampler, case):
        captions.append(case.caption)
        return latents(sampler, case)

    monkeypatch.setattr(Sampler, "latents", recording)
    return captions


def generate(folder, **options):
    return generate_from_prompts({"model_path": "tiny", "prompt": "a red disc", "output_dir": folder} | SIZE | options)


def validate(folder, rows, **options):
    (folder / "rows.json").write_text(json.dumps(rows))
    places = {"validation_dataset_file": folder / "rows.json", "output_dir": folder / "validation"}
    return generate_videos({"model_path": "tiny"} | places | SIZE | options)


def test_a_later_metric_samples_nothing_and_sees_the_uncompressed_frames(tmp_path, flicker, sampled):
    (frames,) = generated_frames(tmp_path / "out")
    summary = generate(tmp_path / "out", metrics="flicker")
    assert sampled == ["a red disc"]
    expected = np.abs(np.diff(frames.mean(axis=(1, 2, 3)))).mean()
    assert summary.videos[0].metrics == summary.metrics == {"flicker": pytest.approx(expected, rel=1e-9)}


def test_a_value_is_measured_again_only_for_another_version(tmp_path):
    constant = CODE.replace("np.abs(np.diff(brightness))", "7")
    found = []
    for number, code in enumerate([CODE, constant, constant.replace("version = 1", "version = 2")]):
        with installed(tmp_path / f"package-{number}", code, ENTRY_POINTS):
            found.append(generate(tmp_path / "out", metrics="flicker").metrics["flicker"])
    assert found[0] == found[1] != 7
    assert found[2] == 7


def test_a_validations_metric_is_in_its_summary_its_json_and_its_page(tmp_path, flicker):
    summary = validate(tmp_path, ["a"], metrics="flicker,motion")
    assert f"flicker: mean {summary.metrics['flicker']:.4g}" in summary.describe()
    stored = json.loads((tmp_path / "validation/ssim.json").read_text())
    assert list(stored["videos"][0]["metrics"]) == ["flicker", "motion"]
    assert "mean flicker" in Path(write_report(summary.output_dir, ModelFreeReportSettings()).report).read_text()


def test_a_repeated_validation_gives_the_same_result_without_sampling(tmp_path, sampled):
    write_sample(tmp_path, "a.mp4", "a")
    rows = [{"caption": "a", "video_path": "a.mp4"}]
    assert validate(tmp_path, rows) == validate(tmp_path, rows)
    assert sampled == ["a"]


def test_a_validation_with_another_seed_is_sampled_again(tmp_path):
    assert validate(tmp_path, ["a"], seed=1).videos[0].sha256 != validate(tmp_path, ["a"], seed=2).videos[0].sha256


def test_rows_with_one_caption_share_a_video_and_keep_their_own_scores(tmp_path, sampled):
    write_sample(tmp_path, "a.mp4", "a")
    write_sample(tmp_path, "b.mp4", "b", seed=5)
    first, second = validate(tmp_path, [{"caption": "a", "video_path": name} for name in ("a.mp4", "b.mp4")]).videos
    assert sampled == ["a"]
    assert first.ssim_mean != second.ssim_mean


def test_commands_with_one_store_share_a_video(tmp_path, sampled):
    (made,) = generate(tmp_path / "out", seed=3, video_store=tmp_path / "store").videos
    (validated,) = validate(tmp_path, [{"caption": "a red disc", "seed": 3}], video_store=tmp_path / "store").videos
    assert sampled == ["a red disc"]
    assert Path(validated.video).read_bytes() == Path(made.video).read_bytes()


def test_a_released_comparison_gets_a_metric_from_its_mp4_files(tmp_path, flicker, sampled, caplog):
    run = shutil.copytree(RELEASED, tmp_path / "stored") / "lora"
    summary = compare_snapshots(SAMPLING | {"run": run, "metrics": "flicker"})
    assert sampled == []
    assert "measured on the mp4" in caplog.text
    assert summary.metrics == {cell.step: cell.metrics for cell in summary.cells}
    assert "Mean flicker" in Path(summary.report).read_text()


def test_a_metric_that_gives_nan_fails_the_command_and_keeps_the_video(tmp_path):
    code = CODE.replace("np.abs(np.diff(brightness))", "np.nan")
    with installed(tmp_path / "package", code, ENTRY_POINTS), pytest.raises(WorkError, match="'flicker' failed"):
        generate(tmp_path / "out", metrics="flicker")
    assert generate(tmp_path / "out").videos[0].reused


@pytest.mark.parametrize(("name", "message"), [("moton", "There is no metric 'moton'"), ("ssim", "needs references")])
def test_a_metric_that_cannot_be_measured_is_refused(tmp_path, name, message):
    with pytest.raises(RequestError, match=message):
        generate(tmp_path, metrics=name)
