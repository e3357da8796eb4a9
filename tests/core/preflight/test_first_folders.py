"""Tests that `fvflow init` gives folders their own settings, and carries over those of other trainers."""

import os
import re

import pytest
from prefect.utilities.schema_tools import validate

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from fastvideo_core.preflight.init.config import write_first_config
from fastvideo_core.preflight.settings import InitSettings
from flows.checks import dry_run, forecast_distillation
from flows.distill_settings import DistillSettings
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
    preprocess = dict.fromkeys(["max_height", "max_width", "num_frames"]) | preprocess  # not the tests' usual size
    return described(screened(preprocess.pop("input"), preprocess.pop("output_dir"), **preprocess).screened.samples)


@pytest.fixture
def job_config(tmp_path):
    return init(write_ai_toolkit_job(tmp_path / "job"), tmp_path)


def uncomment_folders(config):
    config.write_text(re.sub(r"^  # (folders:|  )", r"  \1", config.read_text(), flags=re.MULTILINE))


def test_ai_toolkit_job_is_carried_over(job_config):
    assert samples_under(job_config) == AI_TOOLKIT_SAMPLES


def test_editing_a_folder_in_the_config_overrides_the_job(job_config):
    uncomment_folders(job_config)
    edit(job_config, "num_repeats: 2", "num_repeats: 7")
    assert [repeats for _, _, repeats, *_ in samples_under(job_config)] == [1, 7, 7, 7, 7, 1]


def test_dry_run_counts_repeats_and_regularisation(job_config):
    assert dry_run(PipelineSettings.from_file(job_config), lambda _: None).train.samples == 2 * (4 * 2 + 1)


def test_prefects_form_accepts_the_folders(job_config):
    uncomment_folders(job_config)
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


@pytest.fixture
def dataset_file(tmp_path):
    """Return a musubi-tuner file of two clips. One is too short for its target_frames."""
    write_sample(tmp_path / "data", "a.mp4", "long", count=20)
    write_sample(tmp_path / "data", "b.mp4", "short", count=5)
    file = tmp_path / "data/dataset.toml"
    keys = "resolution = [48, 48]\ntarget_frames = [9]\nnum_repeats = 3\nbatch_size = 2"
    file.write_text(f"[[datasets]]\nvideo_directory = '{file.parent}'\n{keys}")
    return file


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("[48, 48]", "[32, 32]", [("32x32x9", 3), ("32x32x5", 3)]),
        ("[9]", "[17]", [("48x48x17", 3), ("48x48x5", 3)]),
        ("num_repeats = 3", "", [("48x48x9", 1), ("48x48x5", 1)]),
    ],
    ids=["size", "length", "repeats"],
)
def test_an_edit_to_the_dataset_file_after_init_takes_effect(dataset_file, tmp_path, old, new, expected):
    config = init(dataset_file, tmp_path)
    edit(dataset_file, old, new)
    assert [(size, repeats) for _, size, repeats, *_ in samples_under(config)] == expected


@pytest.mark.parametrize("objective", ["flow_matching", "dmd"])
def test_an_edited_batch_size_reaches_the_dry_run(dataset_file, tmp_path, objective):
    config = init(dataset_file, tmp_path, objective=objective)
    edit(dataset_file, "batch_size = 2", "batch_size = 3")
    if objective == "dmd":
        forecast = forecast_distillation(DistillSettings.from_file(config))
    else:
        forecast = dry_run(PipelineSettings.from_file(config), lambda _: None)
    assert forecast.train.global_batch == 3


def test_edits_to_a_jobs_folders_and_trigger_word_take_effect(job_config, tmp_path):
    edit(tmp_path / "job/job.yaml", "num_repeats: 2", "num_repeats: 7")
    edit(tmp_path / "job/job.yaml", "ohwx", "rex")
    assert samples_under(job_config)[1][:3] == ("rex", "64x64x1", 7)


def test_a_key_of_the_config_that_overrides_the_dataset_file_is_named(dataset_file, tmp_path):
    config = init(dataset_file, tmp_path)
    edit(config, "# num_repeats: 3", "num_repeats: 5")
    (warning,) = dry_run(PipelineSettings.from_file(config), lambda _: None).warnings
    assert "dataset.toml" in warning
    assert "num_repeats" in warning


def test_photos_keep_their_buckets_when_init_adds_some_for_the_videos(tmp_path):
    write_sample(tmp_path / "data", "a.mp4", "a clip", count=5, height=96, width=32)
    write_photo(tmp_path / "data", "b.png", "a photo", 64, 128)
    (tmp_path / "data/dataset.toml").write_text(
        "[general]\nresolution = [96, 96]\n[[datasets]]\nvideo_directory = '{0}'\ntarget_frames = [5]\n"
        "[[datasets]]\nimage_directory = '{0}'\nenable_bucket = true".format(tmp_path / "data")
    )
    _, (_, size, *_) = samples_under(init(tmp_path / "data", tmp_path))
    width, height, _ = map(int, size.split("x"))
    assert width > height


def test_photos_are_not_counted_as_clips(tmp_path):
    write_sample(tmp_path / "data", "a.mp4", "a clip")
    for name in ("b.png", "c.png"):
        write_photo(tmp_path / "data", name, "a photo")
    summary = write_first_config(str(tmp_path / "data"), InitSettings(output_file=tmp_path / "c", model_path="tiny"))
    assert next(summary.describe()).startswith("Found 1 clip and 2 photos,")


def test_prompts_may_hold_the_placeholder_for_a_jobs_trigger_word(job_config):
    assert "[trigger] sitting" in PipelineSettings.from_file(job_config).train.validation_prompts
    assert dry_run(PipelineSettings.from_file(job_config), lambda _: None).plan.kept == len(AI_TOOLKIT_SAMPLES)


def test_an_edited_folder_of_the_config_is_named_as_an_override(job_config):
    uncomment_folders(job_config)
    assert not override_warnings(job_config)
    edit(job_config, "num_repeats: 2", "num_repeats: 7")
    assert "folders" in override_warnings(job_config)[0]


def override_warnings(config):
    warnings = dry_run(PipelineSettings.from_file(config), lambda _: None).warnings
    return [warning for warning in warnings if "override" in warning]
