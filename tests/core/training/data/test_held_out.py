"""Held-out videos, the rows that validation takes, and shards that have gone."""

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


def names_of(settings):
    data = TrainingData(settings, open_model("tiny", settings.cache))
    names = open_dataset(settings.data_path).column("file_name")
    return Counter(names[row] for _, row in data.held_out), {names[row] for row in data.sources[0].training}


def in_windows(root, videos):
    for number in range(videos):
        write_sample(root / "in", f"{number}.mp4", f"video {number}", count=20)
    build(root / "in", root / "data", num_frames=5, clips_per_video=4)
    return root / "data"


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    root = tmp_path_factory.mktemp("windows")
    return in_windows(root, 4)


@pytest.mark.parametrize("has_records", [True, False])
def test_no_window_of_a_held_out_video_is_trained_on(windows, tmp_path, has_records):
    if not has_records:
        windows = shutil.copytree(windows / "combined_parquet_dataset", tmp_path / "files")
    for count, videos in ((2, 1), (5, 2)):
        held_out, learned = names_of(settings_for(windows, tmp_path, held_out_samples=count))
        assert list(held_out.values()) == [4] * videos
        assert len(learned) == 4 - videos
        assert learned & held_out.keys() == set()


def test_a_single_long_video_has_no_rows_to_hold_out(tmp_path, caplog):
    lines = trained(in_windows(tmp_path, 1), tmp_path / "run", held_out_samples=1, max_train_steps=1)
    assert "held_out_loss" not in lines[0]
    assert "0 samples are held out instead of 1" in caplog.text


def test_single_rows_of_the_first_release_stay_out_of_training_but_are_not_scored(windows, tmp_path):
    trained(windows, tmp_path, held_out_samples=2, max_train_steps=1)
    as_released(tmp_path, 1)
    lines = trained(windows, tmp_path, held_out_samples=2, max_train_steps=2)
    assert json.loads((tmp_path / "summary.json").read_text())["samples"] == 14
    assert "held_out_loss" not in lines[-1]


def test_validation_takes_rows_that_were_trained_on_and_says_so(tmp_path):
    build(clips := sidecar_folder(tmp_path / "in", 3), tmp_path / "data")
    (held_out,), _ = names_of(settings_for(tmp_path / "data", tmp_path / "run", held_out_samples=1))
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


def test_a_base_models_validation_says_whose_size_it_took_and_reads_a_named_encoding(tmp_path):
    (tmp_path / "v.txt").write_bytes("一只猫在河边跑步\n".encode("gbk"))
    given = {"model_path": "tiny", "output_dir": tmp_path / "v", "validation_dataset_file": tmp_path / "v.txt"}
    with pytest.raises(RequestError, match="--charset"):
        generate_videos(given)
    (video,) = generate_videos(given | {"charset": "gbk", "height": 32, "width": 32, "num_inference_steps": 1}).videos
    assert video.caption == "一只猫在河边跑步"
    assert video.size == "32x32x81"
    assert video.size_origin == "the flags' and the model's own; for a dataset's, give --data-path"


@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: file.write_bytes(b"PAR1")])
def test_a_shard_that_went_after_an_earlier_look_is_refused_by_name(tmp_path, harm):
    build(sidecar_folder(tmp_path / "in", 3), tmp_path / "data", samples_per_file=1)
    settings = settings_for(tmp_path / "data", tmp_path / "run", dry_run=True)
    assert forecast(settings)["samples"] == 3
    harm(sorted(tmp_path.glob("data/combined_parquet_dataset/**/*.parquet"))[-1])
    with pytest.raises(RequestError, match=r"such as shard-00002: .*`fvflow rerun`"):
        forecast(settings)
