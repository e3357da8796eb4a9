"""Tests of held-out samples, of the rows that validation uses, and of missing shards."""

import json
import shutil
from collections import Counter

import pytest

from fastvideo_core import generate_videos, open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.models.families import open_model
from fastvideo_core.training.data.datasets import TrainingData
from tests.support.datasets import build
from tests.support.media import sidecar_folder, write_sample
from tests.support.released_runs import as_released
from tests.support.training import forecast, settings_for, trained


def split_file_names(settings):
    """Return the number of held-out rows for each file, and the set of files that are trained on."""
    data = TrainingData(settings, open_model("tiny", settings.cache))
    names = open_dataset(settings.data_path).column("file_name")
    return Counter(names[row] for _, row in data.held_out), {names[row] for row in data.sources[0].training}


def build_windowed_dataset(root, videos):
    """Build a dataset with four clips (windows) from each video."""
    for number in range(videos):
        write_sample(root / "in", f"{number}.mp4", f"video {number}", count=20)
    build(root / "in", root / "data", num_frames=5, clips_per_video=4)
    return root / "data"


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    root = tmp_path_factory.mktemp("windows")
    return build_windowed_dataset(root, 4)


@pytest.mark.parametrize("has_records", [True, False])
def test_no_window_of_a_held_out_video_is_trained_on(windows, tmp_path, has_records):
    if not has_records:
        windows = shutil.copytree(windows / "combined_parquet_dataset", tmp_path / "files")
    for count, videos in ((2, 1), (5, 2)):
        held_out, training = split_file_names(settings_for(windows, tmp_path, held_out_samples=count))
        assert list(held_out.values()) == [4] * videos
        assert len(training) == 4 - videos
        assert training & held_out.keys() == set()


def test_dataset_from_a_single_video_holds_out_nothing(tmp_path, caplog):
    lines = trained(build_windowed_dataset(tmp_path, 1), tmp_path / "run", held_out_samples=1, max_train_steps=1)
    assert "held_out_loss" not in lines[0]
    assert "0 samples are held out instead of 1" in caplog.text


def test_rows_held_out_by_the_first_release_stay_excluded_but_are_not_scored(windows, tmp_path):
    trained(windows, tmp_path, held_out_samples=2, max_train_steps=1)
    as_released(tmp_path, 1)
    lines = trained(windows, tmp_path, held_out_samples=2, max_train_steps=2)
    assert json.loads((tmp_path / "summary.json").read_text())["samples"] == 14
    assert "held_out_loss" not in lines[-1]


def test_validation_uses_trained_rows_and_labels_their_origin(tmp_path):
    build(clips := sidecar_folder(tmp_path / "in", 3), tmp_path / "data")
    (held_out,), _ = split_file_names(settings_for(tmp_path / "data", tmp_path / "run", held_out_samples=1))
    trained(tmp_path / "data", tmp_path / "run", held_out_samples=1, max_train_steps=1)
    write_sample(clips, "!first.mp4", "never trained on")
    build(clips, tmp_path / "data")
    options = {"output_dir": tmp_path / "v", "num_inference_steps": 1, "compare_with_base": True}
    videos = generate_videos({"model_path": tmp_path / "run/export", **options}).videos
    expected = [(clips / f"{number}.txt").read_text() for number in range(3) if f"{number}.mp4" != held_out]
    assert [each.caption for each in videos] == expected
    assert {(each.origin, each.size, each.size_origin) for each in videos} == {
        ("a row that was trained on", "32x32x9", "the dataset's")
    }
    assert [each["caption"] for each in json.loads((tmp_path / "v/base/ssim.json").read_text())["videos"]] == expected


def test_base_model_validation_honours_charset_and_reports_its_size_source(tmp_path):
    (tmp_path / "v.txt").write_bytes("一只猫在河边跑步\n".encode("gbk"))
    settings_dict = {"model_path": "tiny", "output_dir": tmp_path / "v", "validation_dataset_file": tmp_path / "v.txt"}
    with pytest.raises(RequestError, match="--charset"):
        generate_videos(settings_dict)
    (video,) = generate_videos(
        settings_dict | {"charset": "gbk", "height": 32, "width": 32, "num_inference_steps": 1}
    ).videos
    assert video.caption == "一只猫在河边跑步"
    assert video.size == "32x32x21"
    assert video.size_origin == "the flags' and the model's own; for a dataset's, give --data-path"


@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: file.write_bytes(b"PAR1")])
def test_shard_deleted_or_damaged_after_a_dry_run_is_refused_by_name(tmp_path, harm):
    build(sidecar_folder(tmp_path / "in", 3), tmp_path / "data", samples_per_file=1)
    settings = settings_for(tmp_path / "data", tmp_path / "run", dry_run=True)
    assert forecast(settings)["samples"] == 3
    harm(sorted(tmp_path.glob("data/combined_parquet_dataset/**/*.parquet"))[-1])
    with pytest.raises(RequestError, match=r"such as shard-00002: .*`fvflow rerun /\S+`"):
        forecast(settings)
