"""Tests an in-context LoRA from training to its shared file: the control is taken, shown, and never ignored."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fastvideo_core import (
    compare_snapshots,
    evaluate_videos,
    export_run,
    generate_from_prompts,
    generate_videos,
    open_dataset,
)
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.evaluation.generation import plan_generation
from fastvideo_core.evaluation.scoring.sampling import plan_videos
from fastvideo_core.evaluation.scoring.settings import EvaluationSettings
from fastvideo_core.files.cache import Cache
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.models.lora.files import DIFFUSERS_FILE
from fastvideo_core.preflight.init.config import write_first_config
from fastvideo_core.preflight.settings import InitSettings
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.inputs import ConditionEncoder, read_control
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.sampling.record import SamplingRecord
from fastvideo_core.sampling.video_settings import ValidationSettings
from fastvideo_core.training.monitoring.tracking import Tracker
from flows.checks import dry_run
from flows.settings import PipelineSettings
from tests.support.controls import SIZE, paired_folder, write_lossless, write_table
from tests.support.datasets import build, screened
from tests.support.folders import write_picture
from tests.support.ltx2 import write_ltx2
from tests.support.media import solid, textured
from tests.support.training import forecast, settings_for, steps_of, trained

QUICK = {"num_inference_steps": 1, "guidance_scale": 1, "with_audio": False}
LORA = {"lora_rank": 2, "max_train_steps": 1, "export_adapter_only": True, "variants": "stock"}
SAMPLES = {"log_validation": True, "validation_sampling_steps": 1, "validation_guidance_scale": 1}
CLIP_LEVEL = 40
CONTROL_LEVEL = 200


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return a folder with a model, a dataset of plain clips with plain controls of half the size, and a LoRA."""
    root = tmp_path_factory.mktemp("in_context")
    paired_folder(root / "in", 2, side=128)
    for number in range(2):
        write_lossless(root / f"in/videos/{number}.mkv", solid([CLIP_LEVEL + number] * 3, 9, 128, 128))
        write_lossless(root / f"in/references/{number}.mkv", solid([CONTROL_LEVEL] * 3, 9, 64, 64))
    size = SIZE | {"max_height": 128, "max_width": 128}
    build(root / "in", root / "data", model_path=write_ltx2(root / "model"), control_downscale=2, **size)
    trained(root / "data", root / "run", model_path=root / "model", held_out_samples=1, **LORA, **SAMPLES)
    return root


def pane_levels(file):
    """Return the mean level of each pane of an mp4, from the left."""
    with open(file, "rb") as stream:
        frames = PreviewVideo.from_mp4(stream.read()).frames
    return [pane.mean() for pane in np.split(frames, frames.shape[2] // frames.shape[1], axis=2)]


def near(level):
    return pytest.approx(level, abs=4)


def planned(root, tmp_path, **options):
    """Plan `generate` with the run, without loading weights."""
    places = {"model_path": root / "run", "output_dir": tmp_path / "videos"}
    prompt = {} if "prompt_file" in options else {"prompt": "a disc"}
    (request,) = plan_generation(GenerationSettings.parse(places | prompt | options)).requests
    return request


def other_trainers_lora(root, file, **header):
    save_file(load_file(root / "run/export" / DIFFUSERS_FILE), file, header)
    return {"model_path": root / "model", "lora": str(file)}


def test_training_appends_the_control_at_its_scale(root, tmp_path):
    ((example,),) = steps_of(settings_for(root / "data", tmp_path, model_path=root / "model", num_latent_t=1, **LORA))
    (control,) = example.video.appended
    assert control.scale == 2
    assert torch.equal(control.latents, open_dataset(root / "data")[0]["control_latent"][:, :1])


def test_memory_plan_counts_the_controls_tokens(root, tmp_path):
    settings = settings_for(root / "data", tmp_path, model_path=root / "model", gpu_memory=24, **LORA)
    assert forecast(settings)["longest_tokens"] == 2 * 4 * 4 + 2 * 2 * 2


def test_datasets_that_disagree_about_controls_are_refused(root, tmp_path):
    build(root / "in", tmp_path / "plain", model_path=root / "model", ignore_columns="reference_video", **SIZE)
    with pytest.raises(RequestError, match=r"has controls at 1/2 of the clips' size, and .*plain has no controls"):
        trained(f"{root / 'data'},{tmp_path / 'plain'}", tmp_path / "run", model_path=root / "model", **LORA)


def test_initial_lora_for_another_control_size_is_refused(root, tmp_path):
    lora = other_trainers_lora(root, tmp_path / "a.safetensors", reference_downscale_factor="1")["lora"]
    with pytest.raises(RequestError, match="--control-downscale 1, or leave out --init-lora"):
        trained(root / "data", tmp_path / "run", model_path=root / "model", init_lora=lora, **LORA)


def test_run_does_not_resume_on_an_edited_control_unnoticed(root, tmp_path):
    options = {"model_path": root / "model", **SIZE}
    build(paired_folder(tmp_path / "in", 1), tmp_path / "data", **options)
    trained(tmp_path / "data", tmp_path / "run", model_path=root / "model", **LORA)
    write_lossless(tmp_path / "in/references/0.mkv", textured(7, 9, 64, 64))
    build(tmp_path / "in", tmp_path / "data", **options)
    with pytest.raises(RequestError, match="--on-change"):
        trained(tmp_path / "data", tmp_path / "run", model_path=root / "model", **LORA | {"max_train_steps": 2})


def test_trainings_sample_is_shown_beside_its_control_and_its_clip(root):
    (video,) = json.loads((root / "run/validation/step_1.json").read_text())["videos"]
    assert pane_levels(video["beside_control"])[1:] == [near(CONTROL_LEVEL), near(CLIP_LEVEL)]


def test_wandb_gets_the_generated_video_and_none_of_the_footage(root, tmp_path, monkeypatch):
    uploaded = []

    def log_validation(tracker, step, videos, ssim):
        uploaded.extend(file.read_bytes() for file, _ in videos[1])

    monkeypatch.setattr(Tracker, "log_validation", log_validation)
    trained(root / "data", tmp_path, model_path=root / "model", held_out_samples=1, **LORA, **SAMPLES)
    assert uploaded == [file.read_bytes() for file in sorted(tmp_path.glob("validation/*_video_0.mp4"))] != []


def test_training_samples_the_controls_of_the_datasets_validation_file(root, tmp_path):
    write_picture(tmp_path / "face.png", solid([120] * 3, 1, 64, 64)[0])
    (tmp_path / "prompts.txt").write_text("a disc --cn face.png")
    options = {"model_path": root / "model", "validation_dataset_file": tmp_path / "prompts.txt", **SIZE}
    build(paired_folder(tmp_path / "in", 1), tmp_path / "data", **options)
    trained(tmp_path / "data", tmp_path / "run", model_path=root / "model", **LORA, **SAMPLES)
    (video,) = json.loads((tmp_path / "run/validation/step_1.json").read_text())["videos"]
    assert pane_levels(video["beside_control"])[1:] == [near(120)]


def test_validation_prompt_without_a_control_is_refused_before_preprocessing(root, tmp_path):
    (tmp_path / "prompts.txt").write_text("a disc")
    options = {"model_path": root / "model", "validation_dataset_file": tmp_path / "prompts.txt", **SIZE}
    with pytest.raises(RequestError, match="line 1 has no control"):
        screened(root / "in", tmp_path / "data", **options)


def test_validate_shows_the_control_for_the_lora_and_its_base(root, tmp_path):
    settings = {"model_path": root / "run", "output_dir": tmp_path, "compare_with_base": True, **QUICK}
    generate_videos(settings)
    (video,) = generate_videos(settings).videos  # a second validation replaces the files of the first
    for file in (video.beside_control, tmp_path / "base/video_0_beside_control.mp4"):
        assert pane_levels(file)[1:] == [near(CONTROL_LEVEL), near(CLIP_LEVEL)]
    assert video.preview(str(tmp_path)).labels == ("generated", "control", "reference")


@pytest.mark.parametrize("options", [{}, {"compute_control": "edges"}], ids=["file", "edges of the file"])
def test_sampling_prepares_a_control_as_preprocessing_did(root, tmp_path, options):
    write_lossless(tmp_path / "in/clip.mkv", textured(0, 36, 128, 256), fps=32)
    write_lossless(tmp_path / "in/depth.mkv", textured(1, 36, 128, 256), fps=25)
    row = {"video": "clip.mkv", "reference_video": "depth.mkv", "start": 0.5, "end": 1.1, "crop": "128x128+32+0"}
    options = options | SIZE | {"max_height": 128, "max_width": 128, "control_downscale": 2}
    build(
        write_table(tmp_path / "in", [row | {"caption": "a"}]), tmp_path / "data", model_path=root / "model", **options
    )
    model = open_trained(str(root / "run"), Cache())
    places = {"model_path": model.name, "data_path": tmp_path / "data", "output_dir": tmp_path / "unused"}
    (case,) = plan_cases(ValidationSettings.parse(places), model)
    (control,) = ConditionEncoder(model, torch.device("cpu"), Cache()).conditions(case, torch.ones(1), None).appended
    torch.testing.assert_close(control.latents, open_dataset(tmp_path / "data")[0]["control_latent"])


def test_generate_shows_the_control_and_can_be_repeated_from_its_settings(root, tmp_path):
    control = write_lossless(tmp_path / "depth.mkv", solid([120] * 3, 9, 64, 64))
    settings = {"model_path": root / "run", "prompt": "a disc", "control": control, "output_dir": tmp_path / "videos"}
    (video,) = generate_from_prompts(settings | QUICK).videos
    assert pane_levels(video.beside_control)[1:] == [near(120)]
    with open(video.settings) as stream:
        (again,) = generate_from_prompts(json.load(stream) | {"output_dir": tmp_path / "videos"}).videos
    assert (again.video, again.reused) == (video.video, True)


def test_video_is_stored_by_its_controls_content(root, tmp_path):
    first = write_lossless(tmp_path / "a.mkv", textured(0, 9, 64, 64))
    key = planned(root, tmp_path, control=first).key
    assert planned(root, tmp_path, control=shutil.copy(first, tmp_path / "b.mkv")).key == key
    assert planned(root, tmp_path, control=first, compute_control="edges").key != key
    assert planned(root, tmp_path, control=write_lossless(first, textured(1, 9, 64, 64))).key != key


def test_control_sets_the_aspect_ratio_and_limits_the_length(root, tmp_path):
    control = write_lossless(tmp_path / "a.mkv", textured(0, 20, 32, 96), fps=24)
    lora = other_trainers_lora(root, tmp_path / "a.safetensors", reference_downscale_factor="2")
    case = planned(root, tmp_path, control=control, **lora).case
    assert (case.window.frames, case.window.height, case.window.width) == (17, 384, 1088)  # the area of 512x768
    assert (case.control.clip.window.height, case.control.clip.window.width) == (192, 544)


def test_control_is_computed_once_for_sampling_and_showing(root, tmp_path, monkeypatch):
    computed = []
    monkeypatch.setattr("fastvideo_core.models.control.compute_control", lambda _, frames: computed.append(1) or frames)
    settings = {"model_path": root / "run", "prompt": "a", "output_dir": tmp_path, "height": 128, "width": 128}
    control = {"control": root / "in/videos/0.mkv", "compute_control": "edges"}
    assert generate_from_prompts(settings | control | QUICK).videos[0].beside_control
    assert computed == [1]


def test_folder_of_frames_gives_a_picture_to_each_frame(root, tmp_path):
    frames = textured(0, 9, 64, 64)
    for number, frame in enumerate(frames):
        write_picture(tmp_path / f"depth/{number}.png", frame)
    control = planned(root, tmp_path, control=tmp_path / "depth", fps=29.97).case.control
    assert np.array_equal(read_control(control, Cache()).permute(0, 2, 3, 1), frames)


@pytest.mark.parametrize(("flag", "computed"), [({}, "edges"), ({"compute_control": "none"}, None)])
def test_edges_are_computed_for_a_lora_that_learned_on_computed_edges(root, tmp_path, flag, computed):
    lora = other_trainers_lora(root, tmp_path / "a.safetensors", fvflow='{"control": {"computed": "edges"}}')
    request = planned(root, tmp_path, control=root / "in/videos/0.mkv", **lora, **flag)
    assert request.case.control.format.computed == computed


def test_lora_of_strength_0_needs_no_control_and_may_be_given_one(root, tmp_path):
    lora = other_trainers_lora(root, tmp_path / "a.safetensors", reference_downscale_factor="2")
    lora["lora"] += ":0"
    assert planned(root, tmp_path, **lora).case.control is None
    assert planned(root, tmp_path, control=root / "in/videos/0.mkv", **lora).case.control.format.downscale == 2


@pytest.mark.parametrize(("strength", "filled"), [(1, "second"), (0, "first")])
def test_trigger_word_of_a_lora_of_strength_0_yields_to_another(root, tmp_path, strength, filled):
    off = other_trainers_lora(root, tmp_path / "a.safetensors", fvflow='{"trigger_word": "first"}')
    loras = [f"{off['lora']}:0"]
    if strength:
        loras.append(other_trainers_lora(root, tmp_path / "b.safetensors", fvflow='{"trigger_word": "second"}')["lora"])
    assert planned(root, tmp_path, prompt="[trigger]", **off | {"lora": loras}).case.caption == filled


def test_other_trainers_lora_that_records_nothing_may_take_a_control(root, tmp_path):
    lora = other_trainers_lora(root, tmp_path / "a.safetensors", format="pt")
    assert planned(root, tmp_path, control=root / "in/videos/0.mkv", **lora).case.control.format.downscale == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"control": None}, "has no control, and this in-context LoRA"),
        ({"model_path": "model"}, "was trained to follow one. Add an in-context LoRA"),
        ({"model_path": "tiny"}, "Wan cannot follow one"),
        ({"control": "missing.mp4"}, "is no file"),
        ({"control": "in/dataset.json"}, "dataset.json cannot be used"),
        ({"num_frames": 17}, "gives 9 frames at 16 fps, and 17 are to be generated"),
        ({"height": 160}, "with a control at 1/2 of the size, needs a multiple of 64"),
        ({"compute_control": "depth"}, "There is no control 'depth'.* --compute-control none"),
    ],
)
def test_generate_refuses_a_control_that_is_missing_or_unusable(root, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(root)
    with pytest.raises(RequestError, match=message):
        planned(root, tmp_path, **{"control": "in/references/0.mkv"} | options)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"reference_downscale_factor": "1"}, "has no control"),
        ({"reference_downscale_factor": "half"}, "no positive whole number"),
        ({"reference_temporal_scale_factor": "2"}, "at a lower frame rate"),
    ],
)
def test_header_of_lightricks_lora_is_not_ignored(root, tmp_path, header, message):
    with pytest.raises(RequestError, match=message):
        planned(root, tmp_path, **other_trainers_lora(root, tmp_path / "a.safetensors", **header))


def test_compare_follows_the_rows_controls(root, tmp_path):
    summary = compare_snapshots({"run": root / "run", "output_dir": tmp_path, **QUICK})
    assert {len(pane_levels(cell.beside_control)) for cell in summary.cells} == {2}
    assert "with the control on the right" in (tmp_path / "report.html").read_text()


def test_compare_does_not_resize_a_rows_control(root, tmp_path):
    with pytest.raises(RequestError, match="Give --prompt and --control"):
        compare_snapshots({"run": root / "run", "output_dir": tmp_path, "height": 256, **QUICK})


@pytest.fixture(scope="module")
def shared(root):
    return export_run({"run": root / "run", "output_dir": root / "shared"})


def test_every_lora_file_has_the_downscale_factor(root, shared):
    for file in (*root.glob("run/export/*.safetensors"), root / "shared" / shared.weights[0]):
        with safe_open(file, "pt") as opened:
            assert opened.metadata()["reference_downscale_factor"] == "2"


def test_export_shares_no_video_that_follows_the_dataset(shared):
    assert shared.samples == []


def test_any_video_as_a_control_may_be_footage_of_the_dataset(root, tmp_path):
    write_picture(tmp_path / "face.png", solid([120] * 3, 1, 64, 64)[0])
    requests = [planned(root, tmp_path, control=file) for file in (root / "in/videos/0.mkv", tmp_path / "face.png")]
    records = [SamplingRecord.of(each.settings, each.model, each.case, None) for each in requests]
    assert [record.shows_dataset for record in records] == [True, False]


def test_export_writes_no_workflow_that_lacks_the_control(root, shared):
    assert shared.workflow is None
    assert "--control FILE" in (root / "shared/README.md").read_text()


def test_evaluate_gives_the_lora_and_its_base_the_datasets_controls(root, tmp_path):
    places = {"videos": root / "run", "model_path": root / "model", "reference": root / "in", "output_dir": tmp_path}
    evaluate_videos(places | QUICK | {"num_videos": 1, "picture_model": "none", "text_model": "none"})
    shown = list(tmp_path.rglob("*-beside-control.mp4"))
    assert [pane_levels(file)[1] for file in shown] == [near(CONTROL_LEVEL)] * 2


def evaluated_cases(root, tmp_path, trained_with, **flags):
    """Plan `evaluate` for the run, as if its metadata had these fields, and for its base."""
    lora, base = (open_trained(str(root / name), Cache()) for name in ("run", "model"))
    lora = replace(lora, metadata=lora.metadata.replace(**trained_with))
    settings = EvaluationSettings.parse({"videos": root / "run", "output_dir": tmp_path, "num_videos": 1} | flags)
    return [request.case for (request,) in plan_videos(settings, {"lora": lora, "base": base}, [], None).values()]


def test_evaluate_gives_the_base_the_frames_that_the_lora_gets(root, tmp_path):
    cases = evaluated_cases(root, tmp_path, {"first_frame_rate": 1, "has_keyframes": True})
    assert [[source.frame for source in case.given_frames] for case in cases] == [[0, -1], [0, -1]]


@pytest.mark.parametrize("flag", [{"image": "a.png"}, {"last_image": "a.png"}, {"keyframe": "a.png:3"}])
def test_evaluate_refuses_a_picture_that_the_datasets_clips_would_ignore(root, tmp_path, flag):
    with pytest.raises(RequestError, match="Give --control too"):
        evaluated_cases(root, tmp_path, {}, **flag)


def pipeline_of(root, tmp_path, **sections):
    config = {"model_path": root / "model", "output_dir": tmp_path, "preprocess": SIZE | {"input": root / "in"}}
    return PipelineSettings.parse(config | {"train": LORA | {"gpu_memory": 24}} | sections)


def test_pipeline_refuses_a_prompt_without_a_control_before_it_trains(root, tmp_path):
    with pytest.raises(RequestError, match="compare's prompt has no control"):
        dry_run(pipeline_of(root, tmp_path, compare={"prompt": "a disc"}), lambda _: None)


def test_pipelines_dry_run_counts_the_controls_tokens(root, tmp_path):
    compare = {"prompt": "a disc", "control": root / "in/references/0.mkv"}
    assert dry_run(pipeline_of(root, tmp_path, compare=compare), lambda _: None).train.longest_tokens == 2 * 8


def initialised(folder, tmp_path, **options):
    write_first_config(str(folder), InitSettings.parse({"output_file": tmp_path / "fvflow.yaml"} | options))
    return yaml.safe_load((tmp_path / "fvflow.yaml").read_text())


def test_init_leaves_the_samples_to_the_datasets_controls(root, tmp_path):
    config = initialised(root / "in", tmp_path, model_path=root / "model", compute_control="edges")
    assert config["preprocess"]["compute_control"] == "edges"
    assert "validation_prompts" not in config["train"]


def test_init_does_not_suggest_a_model_that_would_ignore_the_controls(root, tmp_path):
    with pytest.raises(RequestError, match="Give LTX-2 as --model-path"):
        initialised(root / "in", tmp_path)
