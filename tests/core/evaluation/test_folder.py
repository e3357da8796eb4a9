"""A validation replaces and removes its own earlier files, and no others."""

import json

import pytest

from fastvideo_core import generate_videos
from fastvideo_core.errors import RequestError
from tests.support.media import write_sample

QUICK = {"model_path": "tiny", "height": 16, "width": 16, "num_frames": 1, "num_inference_steps": 1}


def validate(tmp_path, prompts, on_progress=None):
    (tmp_path / "p.json").write_text(json.dumps(list(prompts)))
    places = {"validation_dataset_file": tmp_path / "p.json", "output_dir": tmp_path / "out"}
    generate_videos(QUICK | places, on_progress=on_progress)
    return sorted(path.name for path in (tmp_path / "out").iterdir() if path.name != ".fvflow-videos")


def test_a_smaller_validation_removes_the_earlier_videos_but_not_one_that_the_user_replaced(tmp_path):
    validate(tmp_path, "abc")
    (tmp_path / "out/video_2.mp4").write_bytes(b"mine")
    assert validate(tmp_path, "a") == ["ssim.json", "video_0.mp4", "video_2.mp4"]


@pytest.mark.slow
def test_the_videos_of_an_interrupted_validation_are_removed_but_not_one_that_the_user_added(tmp_path):
    def interrupt(_, done, __):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        validate(tmp_path, "abc", interrupt)
    (tmp_path / "out/video_7.mp4").write_bytes(b"mine")
    assert validate(tmp_path, "a") == ["ssim.json", "video_0.mp4", "video_7.mp4"]


@pytest.mark.parametrize("name", ["video_0.mp4", "ssim.json"])
def test_someone_elses_file_is_not_overwritten(tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"mine": 1}')
    with pytest.raises(RequestError, match=f"{name} was not written by fvflow"):
        validate(tmp_path, "a")


def test_an_earlier_video_that_is_now_the_reference_is_not_removed(tmp_path):
    write_sample(tmp_path / "out", "video_0.mp4", "a")
    (tmp_path / "out/ssim.json").write_text(json.dumps({"passed": True, "videos": [{"video": "video_0.mp4"}]}))
    with pytest.raises(RequestError, match="is a reference"):
        validate(tmp_path, [{"caption": "a", "video_path": "out/video_0.mp4"}])


def test_an_output_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(RequestError, match="Cannot write to"):
        validate(tmp_path, "a")
