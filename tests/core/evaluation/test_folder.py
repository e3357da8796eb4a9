"""Tests that validation replaces or deletes only files that an earlier validation wrote."""

import json

import pytest

from fastvideo_core import generate_videos
from fastvideo_core.errors import RequestError
from tests.support.media import write_sample

QUICK = {"model_path": "tiny", "height": 16, "width": 16, "num_frames": 1, "num_inference_steps": 1}


def validate(tmp_path, prompts, on_progress=None):
    """Validate the prompts and return the names of the files in the output folder."""
    (tmp_path / "p.json").write_text(json.dumps(list(prompts)))
    places = {"validation_dataset_file": tmp_path / "p.json", "output_dir": tmp_path / "out"}
    generate_videos(QUICK | places, on_progress=on_progress)
    return sorted(path.name for path in (tmp_path / "out").iterdir() if path.name != ".fvflow-videos")


def test_smaller_validation_deletes_stale_videos_except_those_the_user_replaced(tmp_path):
    validate(tmp_path, "abc")
    (tmp_path / "out/video_2.mp4").write_bytes(b"mine")
    assert validate(tmp_path, "a") == ["ssim.json", "video_0.mp4", "video_2.mp4"]


@pytest.mark.slow
def test_videos_of_an_interrupted_validation_are_deleted_but_user_files_are_kept(tmp_path):
    def interrupt(_, done, __):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        validate(tmp_path, "abc", interrupt)
    (tmp_path / "out/video_7.mp4").write_bytes(b"mine")
    assert validate(tmp_path, "a") == ["ssim.json", "video_0.mp4", "video_7.mp4"]


@pytest.mark.parametrize("name", ["video_0.mp4", "ssim.json"])
def test_validation_refuses_to_overwrite_a_file_it_did_not_write(tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"mine": 1}')
    with pytest.raises(RequestError, match=f"{name} was not written by fvflow"):
        validate(tmp_path, "a")


def test_validation_refuses_to_delete_an_earlier_video_now_used_as_a_reference(tmp_path):
    write_sample(tmp_path / "out", "video_0.mp4", "a")
    (tmp_path / "out/ssim.json").write_text(json.dumps({"passed": True, "videos": [{"video": "video_0.mp4"}]}))
    with pytest.raises(RequestError, match="is a reference"):
        validate(tmp_path, [{"caption": "a", "video_path": "out/video_0.mp4"}])


def test_unwritable_output_folder_is_refused(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(RequestError, match="Cannot write to"):
        validate(tmp_path, "a")
