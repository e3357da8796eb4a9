"""A stored video or value is reused only by a command that would have made the same one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from fastvideo_core import generate_from_prompts, generate_videos
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation import comparison_plan
from fastvideo_core.evaluation.command_settings import ComparisonSettings, JudgingSettings
from fastvideo_core.evaluation.judging import plan_judging
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.conditions import FIRST_FRAME, LAST_FRAME
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.video_settings import ValidationSettings
from fastvideo_core.sampling.video_store import VideoRecord, key_of_video
from flows.settings import NightlySettings
from flows.work.nightly import NightlyConfig
from tests.released.recipes import SAMPLING
from tests.support import reference
from tests.support.loras import SIZE, generated_frames
from tests.support.media import write_sample

RELEASED = Path(__file__).parents[2] / "released/format-2-jobs"


def as_student(folder):
    (folder / "fvflow.json").write_text(json.dumps({"student": {"timesteps": [1000, 750, 500], "flow_shift": 5}}))
    return folder


def validation_options(folder, row):
    (folder / "rows.json").write_text(json.dumps([row]))
    return {"model_path": "tiny", "validation_dataset_file": folder / "rows.json", "output_dir": folder / "out"} | SIZE


def test_prompts_that_share_a_key_give_a_student_the_same_video(tmp_path):
    student = as_student(shutil.copytree(reference.T2V, tmp_path / "student"))
    (clean,) = generated_frames(tmp_path / "clean", model_path=student, prompt="a red disc")
    (spaced,) = generated_frames(tmp_path / "spaced", model_path=student, prompt="a  red disc")
    assert (clean == spaced).all()


@pytest.mark.parametrize(("changed", "is_shared"), [("transformer", True), ("vae", False)])
def test_two_teachers_share_a_students_video_only_if_they_decode_it_alike(tmp_path, changed, is_shared):
    student = as_student(shutil.copytree(reference.T2V, tmp_path / "student"))
    options = SIZE | {"model_path": student, "prompt": "a disc", "video_store": tmp_path / "store"}
    keys = []
    for teacher in ("tiny", reference.altered(reference.T2V, tmp_path / "teacher", changed)):
        settings = JudgingSettings.parse(options | {"teacher_path": teacher, "output_dir": tmp_path / "out"})
        keys.append(plan_judging(settings).requests["student"][0][0].key)
    assert (keys[0] == keys[1]) == is_shared


def test_an_outline_with_the_first_frame_does_not_serve_a_run_that_skips_it(tmp_path, monkeypatch):
    run = shutil.copytree(RELEASED, tmp_path / "stored") / "lora"
    settings = ComparisonSettings.parse(SAMPLING | {"run": run})
    plan = comparison_plan.plan_comparison(settings)
    (request,) = plan.requests({(0,)}).values()
    record = VideoRecord(values=dict.fromkeys(plan.store.missing_values(request, None).values(), ""))
    base = replace(plan.run.base, metadata=plan.run.base.metadata.replace(first_frame_rate=1.0))
    monkeypatch.setattr(comparison_plan, "open_run", lambda *_: replace(plan.run, base=base))
    store = comparison_plan.plan_comparison(settings).store
    assert store.missing_values(request, record)
    assert not store.missing_values(request, store.record(request))  # the one that release 0.2.0 stored


@pytest.mark.parametrize("source", [FIRST_FRAME, LAST_FRAME], ids=["first", "last"])
def test_the_key_of_a_seeded_row_covers_the_colour_correction_of_a_given_frame(tmp_path, source):
    write_sample(tmp_path, "a.mp4", "a")
    options = validation_options(tmp_path, {"caption": "a", "seed": 1, "video_path": "a.mp4"})
    settings = ValidationSettings.parse(options)
    model = open_model("tiny", Cache())
    (planned,) = plan_cases(settings, model)
    clip = planned.reference
    plain = replace(planned, reference=None, sources={source: clip})
    window = replace(clip.window, corrections=("bt709",))
    corrected = replace(plain, sources={source: replace(clip, window=window)})
    if source == FIRST_FRAME:
        corrected = replace(corrected, window=window)
    assert key_of_video(settings, model, "", plain) != key_of_video(settings, model, "", corrected)


def test_a_validation_that_names_a_kernel_samples_with_it(tmp_path):
    options = validation_options(tmp_path, {"caption": "a"})
    generate_videos(options)
    (video,) = generate_videos(options | {"variants": "sampling=paired"}).videos
    assert video.variants["sampling"] == "paired"


def test_a_value_from_the_mp4_is_dropped_once_the_video_is_sampled_again(tmp_path):
    options = SIZE | {"model_path": "tiny", "prompt": "a red disc", "output_dir": tmp_path, "metrics": "detail"}
    exact = generate_from_prompts(options)
    shutil.rmtree(tmp_path / ".fvflow-videos")
    assert generate_from_prompts(options).metrics != exact.metrics
    Path(exact.videos[0].video).unlink()
    assert generate_from_prompts(options).metrics == exact.metrics


def test_the_nightly_refuses_a_store_that_would_outlive_its_run(tmp_path):
    (tmp_path / "c.yaml").write_text(json.dumps({"t2v": {"validation": {"video_store": "/store"}}}))
    with pytest.raises(RequestError, match="Remove video_store from 't2v'"):
        NightlyConfig.of(NightlySettings(output_dir="/n", config=tmp_path / "c.yaml"), "/n/runs/1")
