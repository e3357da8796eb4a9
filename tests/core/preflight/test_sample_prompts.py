"""Tests of the samples that `fvflow init` turns on."""

import re

import pytest
import yaml

from fastvideo_core.inputs.prompts.prompt_file import read_listed_prompts
from fastvideo_core.preflight.init.config import write_first_config
from fastvideo_core.preflight.settings import InitSettings
from flows.checks import dry_run
from flows.settings import PipelineSettings
from tests.support.media import write_sample


@pytest.fixture
def clips(tmp_path):
    for name, caption in {"a.mp4": 'a dog: "Rex" #1', "b.mp4": "ohwx runs", "c.mp4": "a cat --w 7"}.items():
        write_sample(tmp_path / "clips", name, caption)
    return tmp_path / "clips"


def init(source, **options):
    """Run `init`, check its config as `fvflow run --dry-run` does, and return the settings of training."""
    file = source.parent / "fvflow.yaml"
    write_first_config(str(source), InitSettings.parse({"output_file": file, "model_path": "tiny"} | options))
    settings = PipelineSettings.from_file(file)
    dry_run(settings, lambda _: None)
    return settings.train


def musubi_file(folder):
    (folder / "dataset.toml").write_text(
        '[[datasets]]\nvideo_directory = "clips"\nresolution = 32\ntarget_frames = [5]'
    )
    return folder / "dataset.toml"


def test_samples_are_on_with_captions_as_they_are_trained_on(clips):
    train = init(clips, trigger_word="ohwx")
    assert train.log_validation
    assert train.validation_prompts == ('[trigger], a dog: "Rex" #1', "ohwx runs")


def test_clips_without_captions_are_sampled_by_the_trigger_word(clips):
    for caption in clips.glob("*.txt"):
        caption.unlink()
    assert init(clips).validation_prompts == ("[trigger]",)


def test_an_image_to_video_model_gets_the_first_frames_of_clips(clips):
    rows = read_listed_prompts(init(clips, model_path="tiny-i2v").validation_prompts)
    assert [row.video_path.file.url for row in rows] == [f"{clips}/a.mp4", f"{clips}/b.mp4"]


def test_regularisation_clips_give_no_prompts(clips, tmp_path):
    write_sample(tmp_path / "others", "a.mp4", "any dog")
    file = musubi_file(tmp_path)
    file.write_text(file.read_text() + '\n[[datasets]]\nvideo_directory = "others"\nis_reg = true\nresolution = 32')
    assert "any dog" not in init(file).validation_prompts


@pytest.mark.parametrize("name", ["sample_prompts.txt", "named.txt"])
def test_musubi_tuners_prompts_are_carried_over(clips, tmp_path, name):
    (tmp_path / "training.toml").write_text('sample_prompts = "named.txt"')
    (tmp_path / name).write_text("a dog sits --w 40 --h 32 --f 10 --d 3 --s 12 --l 4\na dog runs --s 12 --l 4")
    train = init(musubi_file(tmp_path))
    first, second = read_listed_prompts(train.validation_prompts)
    assert (first.caption, first.width, first.height, first.num_frames, first.seed) == ("a dog sits", 32, 32, 9, 3)
    assert second.caption == "a dog runs"
    assert (train.validation_sampling_steps, train.validation_guidance_scale) == ((12,), 4)
    assert first.options.given() == {}  # or they would outrank the settings of a 4-step LoRA


def test_faulty_prompts_of_another_trainer_give_way_to_captions(clips, tmp_path, caplog):
    (tmp_path / "sample_prompts.txt").write_text("a dog --ar 16:9")
    assert "ohwx runs" in init(musubi_file(tmp_path)).validation_prompts
    assert "sample_prompts.txt, line 1 has the unknown option --ar" in caplog.text


def test_ai_toolkits_prompts_are_carried_over(clips, tmp_path):
    sample = {"sampler": "flowmatch", "sample_every": 250, "width": 48, "height": 32, "num_frames": 8, "neg": ""}
    sample |= {"prompts": ["[trigger] sits", "a cat"], "seed": 10, "walk_seed": True, "sample_steps": 25}
    dataset = {"folder_path": str(clips), "resolution": [32], "num_frames": 5}
    process = {"type": "sd_trainer", "trigger_word": "ohwx", "datasets": [dataset], "sample": sample}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"job": "extension", "config": {"process": [process]}}))
    rows = read_listed_prompts(init(tmp_path / "job.yaml").validation_prompts)
    assert [(row.caption, row.seed, row.width, row.num_frames) for row in rows] == [
        ("[trigger] sits", 10, 48, 5),
        ("a cat", 11, 48, 5),
    ]


def test_the_commented_keys_for_a_four_step_lora_are_valid(clips, tmp_path):
    init(clips)
    file = tmp_path / "fvflow.yaml"
    file.write_text(re.sub(r"# (validation_\w+:)", r"\1", file.read_text()))
    train = PipelineSettings.from_file(file).train
    assert (train.validation_guidance_scale, train.validation_flow_shift, train.validation_solver) == (1, 5, "euler")
