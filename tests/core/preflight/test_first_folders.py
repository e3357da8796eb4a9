"""Tests that `fvflow init` gives folders their own settings, and carries over those of other trainers."""

import os

import pytest
from prefect.utilities.schema_tools import validate

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from fastvideo_core.preflight.init.config import write_first_config
from fastvideo_core.preflight.settings import InitSettings
from flows.checks import dry_run
from flows.pipeline import pipeline
from flows.settings import PipelineSettings
from tests.support.datasets import screened
from tests.support.folders import (
    AI_TOOLKIT_SAMPLES,
    described,
    left_half,
    write_ai_toolkit_job,
    write_photo,
    write_picture,
)
from tests.support.media import write_sample


def init(source, tmp_path, **options):
    file = tmp_path / "fvflow.yaml"
    settings = {"output_file": file, "model_path": "tiny", "gpu_memory": 24} | options
    write_first_config(str(source), InitSettings.parse(settings))
    return file


def samples_under(file):
    preprocess = PipelineSettings.from_file(file).preprocess.model_dump(exclude_unset=True)
    return described(screened(preprocess.pop("input"), preprocess.pop("output_dir"), **preprocess).screened.samples)


@pytest.fixture
def job_config(tmp_path):
    return init(write_ai_toolkit_job(tmp_path / "job"), tmp_path)


def test_ai_toolkit_job_is_carried_over(job_config):
    assert samples_under(job_config) == AI_TOOLKIT_SAMPLES


def test_editing_a_folder_in_the_config_overrides_the_job(job_config):
    job_config.write_text(job_config.read_text().replace("num_repeats: 2", "num_repeats: 7"))
    assert [repeats for _, _, repeats, *_ in samples_under(job_config)] == [1, 7, 7, 7, 7, 1]


def test_dry_run_counts_repeats_and_regularisation(job_config):
    assert dry_run(PipelineSettings.from_file(job_config), lambda _: None).train.samples == 2 * (4 * 2 + 1)


def test_prefects_form_accepts_the_folders(job_config):
    assert not validate({"settings": read_config(job_config)}, pipeline.parameters.model_dump_for_openapi())


def test_musubi_photos_and_clips_of_one_folder_keep_their_own_sizes(tmp_path):
    write_sample(tmp_path / "data", "a.mp4", "a clip", count=12)
    write_photo(tmp_path / "data", "b.png", "a photo")
    (tmp_path / "data/dataset.toml").write_text(
        "[[datasets]]\nimage_directory = '{0}'\nresolution = [128, 128]\nnum_repeats = 3\n"
        "[[datasets]]\nvideo_directory = '{0}'\nresolution = [48, 48]\ntarget_frames = [5]".format(tmp_path / "data")
    )
    assert samples_under(init(tmp_path / "data", tmp_path)) == [
        ("a clip", "48x48x5", 1, False, None),
        ("a photo", "128x128x1", 3, False, None),
    ]


def test_a_clip_does_not_take_the_mask_of_a_photo_with_its_name(tmp_path):
    write_sample(tmp_path / "data/clips", "1.mp4", "a clip", count=17, height=64, width=64)
    write_photo(tmp_path / "data/photos", "1.png", "a photo", 128, 128)
    write_picture(tmp_path / "data/masks/1.png", left_half(128, 128))
    with pytest.raises(RequestError, match=r"mask of clips/1.mp4 or of photos/1.png.*masks/photos/1.png"):
        init(tmp_path / "data", tmp_path)
    os.renames(tmp_path / "data/masks/1.png", tmp_path / "data/masks/photos/1.png")
    assert [(caption, mask) for caption, *_, mask in samples_under(init(tmp_path / "data", tmp_path))] == [
        ("a clip", None),
        ("a photo", 0),
    ]


def test_folder_of_footage_is_no_mask_path(tmp_path):
    write_photo(tmp_path / "data/face_masks", "1.png", "a face mask")
    write_picture(tmp_path / "data/face_masks/1-masklabel.png", left_half())
    assert [caption for caption, *_ in samples_under(init(tmp_path / "data", tmp_path))] == ["a face mask"]


def test_plain_folder_gets_large_photos_and_its_masks(tmp_path):
    write_sample(tmp_path / "data", "a.mp4", "a clip", count=17, height=64, width=64)
    write_photo(tmp_path / "data", "b.png", "a photo", 128, 128)
    write_picture(tmp_path / "data/masks/b.png", left_half(128, 128))
    assert samples_under(init(tmp_path / "data", tmp_path)) == [
        ("a clip", "64x64x17", 1, False, None),
        ("a photo", "128x128x1", 1, False, 0),
    ]
