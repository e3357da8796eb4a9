"""Tests of inline options in prompt files (`--w 48`) and of the [trigger] placeholder, in each command that samples."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from fastvideo_core import compare_snapshots, generate_from_prompts, generate_videos, judge_student
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.exports import ExportMetadata, LoraMetadata
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.files import LoraFile
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.sampling.video_settings import PromptSettings, ValidationSettings
from tests.support import reference
from tests.support.datasets import build
from tests.support.ltx2 import write_ltx2
from tests.support.media import sidecar_folder
from tests.support.published import write_published
from tests.support.training import trained

LINE = "a red disc --w 48 --h 32 --f 5 --fps 8 --d 7 --s 3 --l 2.5 --fs 9 --n a blue square"
FLAGS = {"prompt": "a red disc", "width": 48, "height": 32, "num_frames": 5, "fps": 8, "seed": 7}
FLAGS |= {"num_inference_steps": 3, "guidance_scale": 2.5, "flow_shift": 9, "negative_prompt": "a blue square"}
STUDENT = {"student": {"timesteps": [1000, 500], "flow_shift": 5.0}}


@pytest.fixture
def prompt_file(tmp_path):
    (tmp_path / "p.txt").write_text(LINE)
    return tmp_path / "p.txt"


def tiny_model(**changes):
    return replace(open_model("tiny", Cache()), **changes)


def cases_for_line(tmp_path, line, model, **flags):
    (tmp_path / "line.txt").write_text(line)
    settings = PromptSettings.parse({"model_path": "tiny", "prompt_file": tmp_path / "line.txt"} | flags)
    return prompt_cases(settings, model)


def frames(video):
    return np.asarray(reference.frames(video, 99), float)


def generate_with_flags(tmp_path, model="tiny", **flags):
    """Generate a video with FLAGS, the command-line equivalent of LINE, and return its path."""
    settings = {"model_path": model, "output_dir": tmp_path / "by-flags"} | FLAGS | flags
    return generate_from_prompts(settings).videos[0].video


@pytest.mark.parametrize("variants", ["stock", pytest.param("sampling=paired", marks=pytest.mark.slow)])
def test_inline_options_match_the_diffusers_pipeline(prompt_file, variants):
    overridden_flags = {"guidance_scale": 5, "flow_shift": 2, "negative_prompt": "dots", "seed": 1}  # LINE wins
    settings = PromptSettings(model_path="tiny", prompt_file=prompt_file, variants=variants, **overridden_flags)
    (case,) = prompt_cases(settings, tiny_model())
    pipeline = diffusers.WanPipeline.from_pretrained(reference.T2V)
    pipeline.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipeline.scheduler.config, flow_shift=9.0)
    expected = pipeline(
        **{name: value for name, value in FLAGS.items() if name not in ("fps", "seed", "flow_shift")},
        generator=torch.Generator().manual_seed(7),
        output_type="latent",
    ).frames[0]
    torch.testing.assert_close(Sampler(settings, tiny_model(), [case]).latents(case), expected, atol=1e-3, rtol=0)


def test_video_sidecar_records_the_inline_options(prompt_file, tmp_path):
    (video,) = generate_from_prompts({"model_path": "tiny", "output_dir": tmp_path, "prompt_file": prompt_file}).videos
    sidecar = json.loads(Path(video.settings).read_text())
    assert {name: sidecar[name] for name in FLAGS} == FLAGS


def test_lines_that_differ_in_one_option_give_separate_videos(tmp_path):
    (tmp_path / "p.txt").write_text("\n".join(f"a {each}" for each in ("", "--d 1", "--g 2", "--fs 9", "--n b")))
    quick = {"height": 16, "width": 16, "num_frames": 1, "num_inference_steps": 1}
    paths = {"model_path": "tiny", "output_dir": tmp_path, "prompt_file": tmp_path / "p.txt"}
    assert len(generate_from_prompts(paths | quick).videos) == 5


def test_size_and_step_flags_override_inline_options(tmp_path):
    (case,) = cases_for_line(tmp_path, LINE, tiny_model(), width=16, num_inference_steps=1)
    assert case.window.width == 16
    assert case.window.height == 32
    assert case.steps == 1


@pytest.mark.slow
def test_validate_uses_inline_options(prompt_file, tmp_path):
    settings = {"model_path": "tiny", "output_dir": tmp_path / "out", "validation_dataset_file": prompt_file}
    (video,) = generate_videos(settings).videos
    assert Path(video.video).read_bytes() == Path(generate_with_flags(tmp_path)).read_bytes()


@pytest.mark.slow
def test_training_samples_use_the_inline_options_stored_in_the_dataset(prompt_file, tmp_path):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data", validation_dataset_file=prompt_file)
    prompt_file.unlink()
    trained(tmp_path / "data", tmp_path / "run", max_train_steps=1, validation_steps=1)
    before_training = tmp_path / "run/validation/validation_step_0_inference_steps_3_video_0.mp4"
    assert np.abs(frames(before_training) - frames(generate_with_flags(tmp_path))).mean() < 1


@pytest.mark.slow
def test_compare_uses_inline_options(prompt_file, tmp_path):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data")
    trained(tmp_path / "data", tmp_path / "run", max_train_steps=1, lora_rank=2)
    compare_snapshots({"run": tmp_path / "run", "prompt_file": prompt_file})
    cells = [path.read_bytes() for path in (tmp_path / "run/comparison").rglob("*.mp4")]
    assert Path(generate_with_flags(tmp_path)).read_bytes() in cells


@pytest.mark.slow
def test_judge_samples_the_teacher_with_inline_options(prompt_file, tmp_path):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data")
    trained(tmp_path / "data", tmp_path / "run", max_train_steps=1, objective="dmd", student_timesteps="1000,500")
    paths = {"model_path": tmp_path / "run", "output_dir": tmp_path / "out", "prompt_file": prompt_file}
    with pytest.raises(WorkError):  # one step makes no good student
        judge_student(paths | {"num_videos": 2, "max_distance": 0})
    videos = [path.read_bytes() for path in (tmp_path / "out").rglob("*.mp4")]
    assert Path(generate_with_flags(tmp_path)).read_bytes() in videos


@pytest.mark.slow
def test_explicit_flow_shift_overrides_the_size_dependent_shift_of_ltx2(tmp_path):
    model = open_model(str(write_ltx2(tmp_path / "model")), Cache())
    scheduler = model.family.scheduler(model, 4, 30_000, torch.device("cpu"), 3.0)
    shifted = np.array([1, 0.9, 0.75, 0.5])  # 3s / (1 + 2s) for s = 1, 3/4, 1/2 and 1/4
    end = scheduler.config.shift_terminal or 0.5
    assert scheduler.sigmas[:4].tolist() == pytest.approx(1 - (1 - shifted) * (1 - end) / 0.5, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{"lora_rank": 2}, {}])
def test_low_noise_expert_samples_with_the_trained_high_noise_expert(prompt_file, tmp_path, lora):
    model = write_published(tmp_path / "model", "2.2-t2v")
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data", model_path=model)
    options = {"model_path": model, "max_train_steps": 1, "learning_rate": 0.05, "validation_dataset_file": prompt_file}
    for expert in ("high", "low"):
        trained(tmp_path / "data", tmp_path / "run" / expert, expert=expert, **options, **lora)

    def sample(expert, step):
        return frames(tmp_path / f"run/{expert}/validation/validation_step_{step}_inference_steps_3_video_0.mp4")

    assert np.abs(sample("high", 1) - sample("high", 0)).mean() > 1
    assert np.abs(sample("low", 0) - sample("high", 1)).mean() < 0.1


@pytest.mark.parametrize(
    ("line", "note", "message"),
    [
        ("a --i a.png", {}, "has an image_path"),
        ("a --ei a.png", {}, "has a last_image_path"),
        ("a --guidance_scale_2 3", {}, "has a guidance_scale_2"),
        ("a --l 5", STUDENT, "has a guidance_scale"),
        ("a --s 30", STUDENT, "asks for 30 steps"),
        ("[trigger] waves", {}, "no trigger word is known"),
    ],
)
def test_inline_option_that_the_model_does_not_support_is_refused(tmp_path, line, note, message):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    with pytest.raises(RequestError, match=message):
        cases_for_line(tmp_path, line, tiny_model(metadata=ExportMetadata(**note)))


def loras_with_trigger_words(*words):
    return tuple(LoraFile("lora", None, Cache(), metadata=LoraMetadata(trigger_word=word)) for word in words)


def test_trigger_placeholder_is_replaced_by_the_loras_trigger_word(tmp_path):
    (case,) = cases_for_line(
        tmp_path, "[trigger] waves --n no [trigger]", tiny_model(loras=loras_with_trigger_words("ohwx", "ohwx"))
    )
    assert case.caption == "ohwx waves"
    assert case.options.negative_prompt == "no ohwx"


def test_trigger_placeholder_is_refused_when_loras_have_different_trigger_words(tmp_path):
    with pytest.raises(RequestError, match="several trigger words: ohwx, sks"):
        cases_for_line(tmp_path, "[trigger] waves", tiny_model(loras=loras_with_trigger_words("ohwx", "sks")))


@pytest.mark.slow
def test_validation_uses_the_models_trigger_word_after_the_dataset_is_rebuilt(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 1)
    build(clips, tmp_path / "data", trigger_word="ohwx")
    trained(tmp_path / "data", tmp_path / "run", max_train_steps=1, lora_rank=2)
    build(clips, tmp_path / "data", trigger_word="sks", force=True)
    shutil.move(next(clips.glob("*.mp4")), clips / "renamed.mp4")
    shutil.move(next(clips.glob("*.txt")), clips / "renamed.txt")
    (tmp_path / "p.txt").write_text("[trigger] waves")
    model = open_trained(str(tmp_path / "run"), Cache())

    def caption(**flags):
        settings = ValidationSettings(model_path=tmp_path / "run", output_dir=tmp_path / "out", **flags)
        return plan_cases(settings, model)[0].caption

    assert caption(validation_dataset_file=tmp_path / "p.txt") == "ohwx waves"
    assert caption().startswith("ohwx, ")
