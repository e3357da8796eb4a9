"""Tests of the starter config that `fvflow init` writes, and of its dry run."""

import re
import shutil

import pytest
import yaml
from PIL import Image

from benchmarks.published import write_configs
from fastvideo_core.errors import RequestError
from fastvideo_core.preflight.init.config import write_first_config
from fastvideo_core.preflight.settings import InitSettings
from flows.checks import dry_run
from flows.settings import PipelineSettings
from tests.support.datasets import screened
from tests.support.ltx2 import write_ltx2
from tests.support.media import sidecar_folder, write_sample


def init(folder, **options):
    """Run `fvflow init` on a folder and return the parsed config."""
    file = folder.parent / f"{len(list(folder.parent.iterdir()))}.yaml"
    write_first_config(str(folder), InitSettings.parse({"output_file": file} | options))
    return yaml.safe_load(file.read_text())


@pytest.fixture(scope="module")
def large_clips(tmp_path_factory):
    """Return a folder with one 480x832 clip of 90 frames."""
    write_sample(folder := tmp_path_factory.mktemp("large") / "clips", "a.mp4", "a", count=90, height=480, width=832)
    return folder


def test_generated_config_keeps_every_clip_of_a_mixed_folder(tmp_path):
    clips = sidecar_folder(tmp_path / 'my: "dog" #1', 3, height=64, width=96)
    write_sample(clips, "upright.mp4", "short", count=6, height=96, width=48)
    (clips / "0.txt").unlink()
    config = init(clips, model_path="tiny")
    assert config["preprocess"].items() >= {"trigger_word": "mydog1", "max_height": 64, "max_width": 96}.items()
    forecast_result = dry_run(PipelineSettings.parse(config), lambda _: None).as_dict()
    assert forecast_result["plan"]["kept"] == 4
    assert forecast_result["train"]["held_out"] == 1
    assert forecast_result["warnings"] == []
    assert not (tmp_path / "runs").exists()

    # A second `init` refuses to overwrite the config.
    with pytest.raises(RequestError, match="never overwritten"):
        write_first_config(str(clips), InitSettings(output_file=tmp_path / "1.yaml"))


@pytest.mark.parametrize(
    ("gpu", "host", "model", "frames", "base_precision"),
    [
        (80, 128, "Wan2.2-T2V-A14B", 81, None),
        ("rtx4090", 32, "Wan2.2-T2V-A14B", 81, "fp8"),
        ("rtx4090", 64, "Wan2.2-T2V-A14B", 81, None),
        ("rtx3060-12gb", 32, "Wan2.2-T2V-A14B", 33, "fp8"),
        (6, 32, "Wan2.1-T2V-1.3B", 33, None),
    ],
)
def test_generated_config_fits_the_machine(large_clips, tmp_path, gpu, host, model, frames, base_precision):
    config = init(large_clips, gpu_memory=gpu, host_memory=host)
    assert config["model_path"] == f"Wan-AI/{model}-Diffusers"
    assert config["preprocess"]["num_frames"] >= frames
    assert config["train"].get("base_precision") == base_precision
    assert dry_run_without_weights(config, tmp_path)["fits"]


def test_tiny_model_gets_videos_that_a_cpu_trains_on_in_minutes(large_clips):
    preprocess = init(large_clips, model_path="tiny")["preprocess"]
    assert preprocess["max_height"] * preprocess["max_width"] * preprocess["num_frames"] < 480 * 832 * 81 / 200


def test_a_machine_that_nothing_fits_is_refused(large_clips):
    with pytest.raises(RequestError, match=r"4 GiB of host memory.*--host-memory"):
        init(large_clips, gpu_memory=8, host_memory=4)


def test_another_trainers_sample_prompt_loses_a_size_that_does_not_fit(large_clips, tmp_path):
    shutil.copytree(large_clips, tmp_path / "clips")
    (tmp_path / "clips/sample_prompts.txt").write_text("a dog --w 1280 --h 720 --f 81 --d 7")
    config = init(tmp_path / "clips", gpu_memory=12, host_memory=32)
    assert config["train"]["validation_prompts"] == [{"prompt": "a dog", "seed": 7}]
    assert dry_run_without_weights(config, tmp_path)["fits"]


def test_the_run_is_never_named_after_the_user(tmp_path, monkeypatch):
    home = sidecar_folder(tmp_path / "alice", 1)
    monkeypatch.setenv("HOME", str(home))
    assert init(home, model_path="tiny")["output_dir"].endswith("runs/subject")


def dry_run_without_weights(config, folder):
    """Dry-run the config against the published model's config files, with empty weight files."""
    model = write_configs(config["model_path"], folder / "model")
    for component in ("vae", "text_encoder", "transformer", "transformer_2"):
        if (model / component).exists():
            (model / component / "model.safetensors").touch()
    return dry_run(PipelineSettings.parse(config | {"model_path": model}), lambda _: None).as_dict()


def test_time_estimate_is_close_to_h100_measurements(large_clips, tmp_path):
    """docs/performance.md: 2.52 s for a step with every block recomputed, and 2.17 s to encode, at 77 frames."""
    config = {
        "model_path": "Wan2.1-T2V-1.3B",
        "output_dir": tmp_path / "out",
        "preprocess": {"input": large_clips, "num_frames": 77},
    }
    config["train"] = {"gpu_memory": 80, "gradient_checkpointing": True, "max_train_steps": 3600}
    hours = dry_run_without_weights(config, tmp_path)["stage_hours"]
    assert (hours["train"], 3600 * hours["preprocess"]) == pytest.approx((2.52, 2.17), rel=0.2)


def test_long_footage_adds_a_curation_stage(tmp_path):
    write_sample(tmp_path / "raw", "film.mp4", "a film", count=16 * 40)
    config = init(tmp_path / "raw", model_path="tiny")
    assert config["curate"] == {"input": str(tmp_path / "raw")}
    assert "input" not in config["preprocess"]
    assert "not cut yet" in dry_run(PipelineSettings.parse(config), lambda _: None).as_dict()["warnings"][0]


def test_small_clips_get_the_models_minimum_size(tmp_path):
    clips = sidecar_folder(tmp_path / "clips", 2, height=32, width=96)
    config = init(clips, model_path=write_ltx2(tmp_path / "model"))
    assert config["preprocess"].items() >= {"max_height": 64, "max_width": 192}.items()
    assert dry_run(PipelineSettings.parse(config), lambda _: None).as_dict()["plan"]["kept"] == 2


def test_ltx2_learns_first_frames_on_half_of_its_videos(tmp_path):
    config = init(sidecar_folder(tmp_path / "clips", 2, height=64, width=64), model_path=write_ltx2(tmp_path / "model"))
    assert config["train"]["first_frame_rate"] == 0.5


def write_photos(folder, count, width, height):
    for number in range(count):
        Image.effect_noise((width, height), 50 + number).save(folder / f"{width}x{height}-{number}.png")


def training_sizes(clips, **options):
    """Return the (width, height) at which each file would be trained under the config that `init` writes."""
    preprocess = init(clips, model_path="tiny", gpu_memory=24, **options)["preprocess"]
    samples = screened(preprocess.pop("input"), "/nowhere", **preprocess).screened.samples
    return {each.file_name: (each.clip.window.width, each.clip.window.height) for each in samples}


def test_photos_do_not_affect_the_training_size_of_clips(tmp_path):
    write_sample(clips := tmp_path / "clips", "a.mp4", "a", height=256, width=144)
    write_photos(clips, 3, 768, 1024)
    sizes = training_sizes(clips)
    assert sizes["a.mp4"] == (144, 256)
    assert sizes["768x1024-0.png"][0] / sizes["768x1024-0.png"][1] == pytest.approx(3 / 4, rel=0.1)


def test_clip_is_probed_even_when_photos_exceed_the_probe_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("fastvideo_core.preflight.init.survey._PROBED", 2)
    write_sample(clips := tmp_path / "clips", "m.mp4", "a", height=256, width=144)
    write_photos(clips, 3, 300, 400)
    write_photos(clips, 1, 304, 400)
    (clips / "304x400-0.png").rename(clips / "z.png")
    assert training_sizes(clips)["m.mp4"] == (144, 256)


def test_each_aspect_ratio_is_kept_within_ten_percent(tmp_path):
    (clips := tmp_path / "clips").mkdir()
    shapes = [(640, 360), (360, 640), (560, 420), (740, 310)]
    for width, height in shapes:
        write_photos(clips, 1, width, height)
    sizes = training_sizes(clips)
    for width, height in shapes:
        trained_width, trained_height = sizes[f"{width}x{height}-0.png"]
        assert trained_width / trained_height == pytest.approx(width / height, rel=0.1)


def test_small_images_lower_the_training_size_to_limit_upscaling(tmp_path):
    (clips := tmp_path / "clips").mkdir()
    write_photos(clips, 3, 640, 640)
    write_photos(clips, 2, 128, 128)
    assert training_sizes(clips)["128x128-0.png"] == (160, 160)


def test_thumbnail_is_dropped_rather_than_lowering_the_size_for_all(tmp_path):
    (clips := tmp_path / "clips").mkdir()
    write_photos(clips, 5, 320, 320)
    write_photos(clips, 1, 64, 64)
    assert training_sizes(clips) == {f"320x320-{number}.png": (320, 320) for number in range(5)}


DATASET_FILE = """[general]
resolution = [64, 48]
batch_size = 2
[[datasets]]
video_directory = "."
target_frames = [5, 9]
num_repeats = 10
"""


@pytest.mark.parametrize("given", ["clips", "clips/dataset.toml"])
def test_dataset_toml_settings_are_shown_in_the_config_as_comments(tmp_path, given):
    clips = sidecar_folder(tmp_path / "clips", 2, height=96, width=128)
    (clips / "dataset.toml").write_text(DATASET_FILE.replace('"."', f"'{clips}'"))
    config = init(tmp_path / given, model_path="tiny")
    assert config["preprocess"] == {"input": str(clips / "dataset.toml")}
    (file,) = tmp_path.rglob("*.yaml")
    config = yaml.safe_load(re.sub(r"# (.*# from the dataset file)", r"\1", file.read_text()))
    assert config["preprocess"] == {
        "input": str(clips / "dataset.toml"),
        "max_width": 64,
        "max_height": 48,
        "num_frames": 9,
        "frame_buckets": [5],
        "all_frame_buckets": True,
        "num_repeats": 10,
    }
    assert config["train"]["train_batch_size"] == 2


def test_dry_run_counts_repeats(tmp_path):
    preprocess = {"input": sidecar_folder(tmp_path / "clips", 2), "max_height": 32, "max_width": 48, "num_frames": 5}
    config = {"model_path": "tiny", "output_dir": tmp_path / "out", "preprocess": preprocess | {"num_repeats": 10}}
    run = dry_run(PipelineSettings.parse(config | {"train": {"max_train_epochs": 3}}), lambda _: None).as_dict()[
        "train"
    ]
    assert run["samples"] == 20
    assert run["steps"] == 60


def test_unsupported_dataset_toml_writes_no_config(tmp_path):
    clips = sidecar_folder(tmp_path / "clips", 1)
    (clips / "dataset.toml").write_text(DATASET_FILE.replace('"."', f"'{clips}'") + "control_directory = 'c'")
    with pytest.raises(RequestError, match="control_directory"):
        init(clips, model_path="tiny")
    assert not list(tmp_path.glob("*.yaml"))


@pytest.mark.parametrize("word", ["no", "007", "a #1", r"C:\new", "犬\u2028\x7fa"])
def test_trigger_word_survives_the_yaml_round_trip(large_clips, tmp_path, word):
    file = tmp_path / "a.yaml"
    write_first_config(str(large_clips), InitSettings(output_file=file, model_path="tiny", trigger_word=word))
    assert PipelineSettings.from_file(file).preprocess.trigger_word == word


def test_ignore_columns_is_carried_into_the_config(tmp_path):
    write_sample(clips := tmp_path / "clips", "a.mp4", "a")
    (clips / "a.txt").unlink()
    (clips / "metadata.csv").write_text("file_name,caption,num_repeats\na.mp4,a kite,3")
    assert list(training_sizes(clips, ignore_columns="num_repeats")) == ["a.mp4"]


def test_dry_run_counts_a_snapshot_for_each_epoch_whatever_the_repeats(tmp_path):
    preprocess = {"input": sidecar_folder(tmp_path / "clips", 2), "max_height": 32, "max_width": 48, "num_frames": 5}

    def disk_bytes(repeats):
        config = {"model_path": "tiny", "output_dir": tmp_path / "out", "preprocess": preprocess | repeats}
        config["train"] = {"max_train_epochs": 3, "snapshot_epochs": 1, "lora_rank": 2}
        return dry_run(PipelineSettings.parse(config), lambda _: None).as_dict()["disk_bytes"]

    assert disk_bytes({"num_repeats": 10}) == disk_bytes({})


@pytest.mark.parametrize(("gpu_memory", "words"), [(None, "No GPU was found"), (24, "Memory on each GPU")])
def test_dry_run_speaks_of_each_gpu_only_if_it_plans_for_one(tmp_path, monkeypatch, gpu_memory, words):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    preprocess = {"input": sidecar_folder(tmp_path / "clips", 1), "max_height": 32, "max_width": 48, "num_frames": 5}
    config = {"model_path": "tiny", "output_dir": tmp_path / "out", "preprocess": preprocess}
    forecast = dry_run(PipelineSettings.parse(config | {"train": {"gpu_memory": gpu_memory}}), lambda _: None)
    assert any(line.startswith(words) for line in forecast.train.describe())


def test_dry_run_gives_each_time_in_a_fitting_unit(tmp_path):
    forecast = dry_run(
        PipelineSettings.parse(init(sidecar_folder(tmp_path / "in", 1), model_path="tiny")), lambda _: None
    )
    timed = forecast.model_copy(update={"hours": 3.1, "stage_hours": {"preprocess": 0.15, "train": 3}})
    assert any("roughly 3.1 h (preprocess 9.0 min, train 3.0 h)" in str(line) for line in timed.describe())
