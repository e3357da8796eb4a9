"""`fvflow init`, and the dry run of what it writes."""

import pytest
import yaml

from benchmarks.published import write_configs
from fastvideo_core.errors import RequestError
from fastvideo_core.sizing.first_config import write_first_config
from fastvideo_core.sizing.settings import InitSettings
from flows.dry_run import dry_run
from flows.settings import PipelineSettings
from tests.support.ltx2 import write_ltx2
from tests.support.media import sidecar_folder, write_sample


def init(folder, **options):
    file = folder.parent / f"{len(list(folder.parent.iterdir()))}.yaml"
    write_first_config(str(folder), InitSettings.parse({"output_file": file} | options))
    return yaml.safe_load(file.read_text())


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    write_sample(folder := tmp_path_factory.mktemp("large") / "clips", "a.mp4", "a", count=90, height=480, width=832)
    return folder


def test_every_clip_of_a_mixed_folder_is_kept_by_the_config(tmp_path):
    clips = sidecar_folder(tmp_path / 'my: "dog" #1', 3, height=64, width=96)
    write_sample(clips, "upright.mp4", "short", count=6, height=96, width=48)
    (clips / "0.txt").unlink()
    config = init(clips, model_path="tiny")
    assert config["preprocess"].items() >= {"trigger_word": "mydog1", "max_height": 64, "max_width": 96}.items()
    found = dry_run(PipelineSettings.parse(config), lambda _: None)
    assert (found["plan"]["kept"], found["train"]["held_out"], found["warnings"]) == (4, 1, [])
    assert not (tmp_path / "runs").exists()
    with pytest.raises(RequestError, match="never overwritten"):
        write_first_config(str(clips), InitSettings(output_file=tmp_path / "1.yaml"))


@pytest.mark.parametrize(("gib", "size", "is_whole"), [(80, "14B", True), (24, "1.3B", True), (6, "1.3B", False)])
def test_the_config_fits_the_card_by_the_published_models_own_configs(large, tmp_path, gib, size, is_whole):
    config = init(large, gpu_memory=gib)
    assert config["model_path"] == f"Wan-AI/Wan2.1-T2V-{size}-Diffusers"
    assert (config["preprocess"]["num_frames"] == 81) == is_whole
    assert sized(config, tmp_path)["fits"]


def sized(config, folder):
    model = write_configs(config["model_path"], folder / "model")
    for component in ("vae", "text_encoder", "transformer"):
        (model / component / "model.safetensors").touch()
    return dry_run(PipelineSettings.parse(config | {"model_path": model}), lambda _: None)


def test_the_hours_are_near_those_that_an_h100_took(large, tmp_path):
    """docs/performance.md: 2.52 s for a step with every block recomputed, and 2.17 s to encode, at 77 frames."""
    config = {
        "model_path": "Wan2.1-T2V-1.3B",
        "output_dir": tmp_path / "out",
        "preprocess": {"input": large, "num_frames": 77},
    }
    config["train"] = {"gpu_memory": 80, "gradient_checkpointing": True, "max_train_steps": 3600}
    hours = sized(config, tmp_path)["stage_hours"]
    assert (hours["train"], 3600 * hours["preprocess"]) == pytest.approx((2.52, 2.17), rel=0.2)


def test_long_footage_is_curated_first(tmp_path):
    write_sample(tmp_path / "raw", "film.mp4", "a film", count=16 * 40)
    config = init(tmp_path / "raw", model_path="tiny")
    assert (config["curate"], "input" in config["preprocess"]) == ({"input": str(tmp_path / "raw")}, False)
    assert "not cut yet" in dry_run(PipelineSettings.parse(config), lambda _: None)["warnings"][0]


def test_small_clips_get_the_least_size_that_the_model_takes(tmp_path):
    clips = sidecar_folder(tmp_path / "clips", 2, height=32, width=96)
    config = init(clips, model_path=write_ltx2(tmp_path / "model"))
    assert config["preprocess"].items() >= {"max_height": 64, "max_width": 192}.items()
    assert dry_run(PipelineSettings.parse(config), lambda _: None)["plan"]["kept"] == 2
