"""Tests of still images in image-to-video training, where a single frame leaves nothing to predict."""

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.dataset.parquet import write_rows
from fastvideo_core.errors import RequestError
from tests.support.datasets import build
from tests.support.media import write_sample
from tests.support.published import write_published
from tests.support.training import forecast, settings_for, steps_of


def stored_rows(data, path, lengths):
    """Write I2V rows with so many latent frames, each named after its length."""
    row = open_dataset(data / "i2v")[0]
    tensors = {name: row[name] for name in ("text_embedding", "clip_feature")}
    rows = [
        tensors
        | {name: row[name][:, :length].contiguous() for name in ("vae_latent", "first_frame_latent")}
        | {"id": str(length), "file_name": f"{length}.mp4"}
        for length in lengths
    ]
    write_rows(path, "i2v", rows)
    return path


def test_i2v_training_skips_stills_among_videos(data, tmp_path):
    rows = stored_rows(data, tmp_path / "rows.parquet", [1, 2, 3])
    steps = steps_of(settings_for(rows, tmp_path / "run", model_path="tiny-i2v", max_train_steps=6))
    assert {example.name for step in steps for example in step} == {"2.mp4", "3.mp4"}


def test_i2v_dataset_of_only_stills_is_refused(data, tmp_path):
    rows = stored_rows(data, tmp_path / "rows.parquet", [1])
    with pytest.raises(RequestError, match="holds only stills"):
        forecast(settings_for(rows, tmp_path / "run", model_path="tiny-i2v"))


def test_i2v_training_with_one_latent_frame_is_refused(data, tmp_path):
    with pytest.raises(RequestError, match="learns nothing from --num-latent-t 1"):
        forecast(settings_for(data / "i2v", tmp_path, model_path="tiny-i2v", num_latent_t=1))


@pytest.mark.slow
def test_first_frame_rate_is_refused_for_a_dataset_of_only_stills(tmp_path):
    write_published(model := tmp_path / "model", "2.2-ti2v")
    write_sample(tmp_path / "in", "still.mp4", "a still", count=1, height=32, width=32)
    build(tmp_path / "in", tmp_path / "data", model_path=model, frame_buckets="1")
    with pytest.raises(RequestError, match="--first-frame-rate needs videos"):
        forecast(settings_for(tmp_path / "data", tmp_path / "run", model_path=model, first_frame_rate=0.5))
