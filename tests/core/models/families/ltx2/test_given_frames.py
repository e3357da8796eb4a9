"""LTX-2 from a first frame and from keyframes, in each command. tests/peers compares its videos with the makers'."""

import json
import shutil

import diffusers
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from benchmarks.published import write_configs
from fastvideo_core import compare_snapshots, generate_from_prompts, open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import generated_frames
from fastvideo_core.sampling.video_settings import PromptSettings, ValidationSettings
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.forecast import forecast_for
from fastvideo_core.training.monitoring.prompts import prepare_prompts
from tests.support.datasets import build
from tests.support.ltx2 import write_ltx2
from tests.support.media import window_of, write_sample
from tests.support.sharing import Exported
from tests.support.training import crashed_in_step, settings_for, trained

SIZE = {"max_height": 64, "max_width": 96, "num_frames": 33, "train_fps": 16, "frame_buckets": "1"}
LORA = {"lora_rank": 2, "export_adapter_only": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return a folder with a model, clips, two pictures, and a dataset with keyframes of two videos and a still."""
    root = tmp_path_factory.mktemp("given-frames")
    clips = root / "in"
    for number in range(2):
        write_sample(clips, f"{number}.mp4", "a disc", count=33, height=64, width=96)
    write_sample(clips, "short.mp4", "a red disc", count=3, height=64, width=96)
    Image.new("RGB", (96, 64), "red").save(root / "red.png")
    Image.new("RGB", (64, 128), "blue").save(root / "blue.png")
    build(clips, root / "data", model_path=write_ltx2(root / "model"), preprocess_task="flf2v", **SIZE)
    return root


@pytest.fixture(scope="module")
def model(root):
    return open_model(str(root / "model"), Cache())


@pytest.fixture(scope="module")
def run(root):
    options = {"max_train_steps": 1, "snapshot_steps": 1, "held_out_samples": 1}
    trained(root / "data", root / "run", model_path=root / "model", **LORA, **options)
    return root / "run"


def examples(data, model, position=0, count=1, **options):
    data = TrainingData(settings_for(data, "unused", model_path=model.name, **options), model)
    row = data.sources[0].dataset[position]
    return [data.objective.example(row, torch.Generator().manual_seed(seed)) for seed in range(count)]


def case_of(model, **flags):
    settings = {"model_path": model.name, "prompt": "a disc", "num_frames": 17}
    (case,) = prompt_cases(PromptSettings.parse(settings | flags), model)
    return case


def frames_given(case):
    return [source.frame for source in case.given_frames]


def generated(root, output, **flags):
    settings = {"model_path": root / "model", "output_dir": output, "prompt": "a disc", "num_inference_steps": 1}
    size = {"height": 64, "width": 64, "num_frames": 9, "guidance_scale": 1}
    (video,) = generate_from_prompts(settings | size | flags).videos
    return video


def test_each_trained_keyframe_is_the_clips_picture_at_its_frame(root, model):
    vae = diffusers.AutoencoderKLLTX2Video.from_pretrained(root / "model/vae").requires_grad_(False)
    with Decoders() as decoders:
        pixels = window_of(decoders, root / "in/0.mp4", frames=33) / 127.5 - 1
    keyframes = {each.frame: each for one in examples(root / "data", model, count=30) for each in one.video.appended}
    assert sorted(keyframes) == [8, 16, 24, 32]
    for frame, keyframe in keyframes.items():
        raw = vae.encode(pixels[frame][None, :, None]).latent_dist.mean
        expected = diffusers.LTX2Pipeline._normalize_latents(raw, vae.latents_mean, vae.latents_std)[0]
        assert_close(keyframe.latents, expected, atol=1e-4, rtol=0)


def test_a_sample_gets_its_last_frame_and_up_to_two_others(root, model):
    chosen = [[each.frame for each in one.video.appended] for one in examples(root / "data", model, count=30)]
    assert {frames[-1] for frames in chosen} == {32}
    assert set(map(len, chosen)) == {1, 2, 3}


def test_a_shortened_sample_gets_no_keyframe_past_its_end(root, model):
    (example,) = examples(root / "data", model, num_latent_t=2)
    assert [keyframe.frame for keyframe in example.video.appended] == [8]


def test_a_still_is_given_no_frame(root, model):
    (example,) = examples(root / "data", model, position=2)
    assert example.given_frames == 0
    assert example.video.appended == ()


@pytest.mark.parametrize(("task", "given_frames"), [("t2v", 0), ("i2v", 1)])
def test_another_task_takes_effect_without_encoding(root, model, tmp_path, task, given_frames):
    data = shutil.copytree(root / "data", tmp_path / "data")
    summary = build(root / "in", data, model_path=model.name, preprocess_task=task, **SIZE)
    (example,) = examples(data, model)
    assert not any(summary["encoded"].values())
    assert example.given_frames == given_frames
    assert example.video.appended == ()


def test_a_finished_run_notices_another_task(root, model, tmp_path):
    options = {"model_path": model.name, "max_train_steps": 1, **LORA}
    build(root / "in", tmp_path / "data", model_path=model.name, **SIZE)
    trained(tmp_path / "data", tmp_path / "run", **options)
    build(root / "in", tmp_path / "data", model_path=model.name, preprocess_task="i2v", **SIZE)
    with pytest.raises(RequestError, match="the samples are given other frames"):
        trained(tmp_path / "data", tmp_path / "run", **options)


@pytest.mark.slow
def test_an_interrupted_run_says_that_it_stays_on_the_earlier_task(root, model, tmp_path, caplog):
    options = {"model_path": model.name, "max_train_steps": 2, "checkpointing_steps": 1, **LORA}
    build(root / "in", tmp_path / "data", model_path=model.name, **SIZE)
    with crashed_in_step(2):
        trained(tmp_path / "data", tmp_path / "run", **options)
    build(root / "in", tmp_path / "data", model_path=model.name, preprocess_task="i2v", **SIZE)
    trained(tmp_path / "data", tmp_path / "run", **options)
    assert "the run stays on its version" in caplog.text


def test_flags_give_frames_in_their_order(root, model):
    keyframes = [f"{root}/red.png:9", f"{root}/blue.png:3"]
    case = case_of(model, image=root / "red.png", last_image=root / "red.png", keyframe=keyframes)
    assert frames_given(case) == [0, 3, 9, -1]


@pytest.mark.parametrize(
    ("name", "text"), [("p.csv", "caption,keyframe_5\na disc,red.png\n"), ("p.txt", "a disc --keyframe-5 red.png\n")]
)
def test_a_prompts_keyframe_outranks_the_flags(root, model, name, text):
    (root / name).write_text(text)
    case = case_of(model, prompt=[], prompt_file=root / name, keyframe=f"{root}/blue.png:5")
    assert [(source.frame, clip.file.url) for source, clip in case.sources.items()] == [(5, f"{root}/red.png")]


def test_the_memory_for_sampling_counts_keyframes(root, model):
    case = case_of(model, image=root / "red.png", last_image=root / "red.png", height=64, width=96)
    assert case.tokens(model.geometry) == (3 + 1) * 6


def test_a_keyframe_alone_sets_the_aspect_ratio(root, model):
    window = case_of(model, keyframe=f"{root}/blue.png:5").window
    assert window.height == 2 * window.width


@pytest.mark.parametrize(
    ("flag", "expected"), [("image", slice(1, None)), ("last_image", slice(0, -1)), ("negative_prompt", slice(None))]
)
def test_only_the_ends_that_were_given_are_left_out_of_scores(root, model, flag, expected):
    assert generated_frames(case_of(model, **{flag: f"{root}/red.png"}), model.geometry) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"keyframe": ["red.png"]}, "is not FILE:FRAME"),
        ({"keyframe": ["red.png:-1"]}, "is not FILE:FRAME"),
        ({"keyframe": ["red.png:0"]}, "Give it as --image"),
        ({"keyframe": ["red.png:17"]}, "the video's last frame is 16"),
        ({"keyframe": ["red.png:3", "blue.png:3"]}, "two images for frame 3"),
        ({"keyframe": ["gone.png:3"]}, "gone.png does not exist. Check --keyframe"),
        ({"keyframe": ["in/0.txt:3"]}, "0.txt cannot be used"),
        ({"keyframe": ["in/short.mp4:9"]}, "short.mp4 ends before frame 9"),
        ({"keyframe": ["red.png:16"], "last_image": "red.png"}, "both a last image and a keyframe"),
        ({"last_image": "red.png", "num_frames": 1}, "Raise --num-frames"),
    ],
)
def test_bad_frames_are_refused_without_weights(root, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(root)
    with pytest.raises(RequestError, match=message):
        case_of(open_model(str(write_configs("LTX-2", tmp_path / "model")), Cache()), **flags)


def test_wan_refuses_the_keyframe_flag(root):
    with pytest.raises(RequestError, match="Leave out --keyframe"):
        case_of(open_model("tiny", Cache()), keyframe=f"{root}/red.png:3")


def test_wan_refuses_a_validation_rows_keyframe(root, tmp_path):
    (root / "wan.txt").write_text("a disc --keyframe-5 red.png\n")
    with pytest.raises(RequestError, match="line 1 has a keyframe, but this model takes none"):
        build(root / "in", tmp_path / "data", validation_dataset_file=root / "wan.txt")


def test_a_video_is_reused_only_for_the_same_picture_at_the_same_frame(root, tmp_path):
    renamed = shutil.copy(root / "red.png", tmp_path / "renamed.png")
    keyframes = [f"{root}/red.png:3", f"{renamed}:3", f"{root}/red.png:4", f"{root}/blue.png:3"]
    reused = [generated(root, tmp_path / "out", keyframe=keyframe).reused for keyframe in keyframes]
    assert reused == [False, True, False, False]


def test_a_videos_json_repeats_it(root, tmp_path):
    video = generated(root, tmp_path, keyframe=f"{root}/red.png:3", last_image=root / "blue.png")
    settings = json.loads((tmp_path / video.settings).read_text())
    assert generate_from_prompts(settings | {"output_dir": tmp_path}).videos[0].reused


def test_validation_gives_the_frames_that_training_gave(root, model, run):
    settings = ValidationSettings.parse({"model_path": model.name, "data_path": root / "data", "output_dir": "unused"})
    assert frames_given(plan_cases(settings, open_trained(str(run), Cache()))[0]) == [0, -1]
    assert frames_given(plan_cases(settings, model)[0]) == []


def test_samples_in_training_get_the_keyframes_of_a_preprocessed_prompt(root, model, tmp_path):
    (root / "samples.txt").write_text("a disc --keyframe-5 red.png\n")
    data = shutil.copytree(root / "data", tmp_path / "data")
    options = {"preprocess_task": "flf2v", "validation_dataset_file": root / "samples.txt"}
    build(root / "in", data, model_path=model.name, **options, **SIZE)
    settings = settings_for(data, tmp_path / "run", model_path=model.name, log_validation=True)
    (prompt,) = prepare_prompts(settings, TrainingData(settings, model), model, torch.device("cpu"))
    assert [keyframe.frame for keyframe in prompt.conditions.appended] == [5]


def test_the_workflow_has_the_frames_of_the_compared_videos(root, run, tmp_path):
    settings = {"run": run, "num_inference_steps": 1, "guidance_scale": 1, "prompt": "a disc", "num_frames": 9}
    compare_snapshots(settings | {"height": 64, "width": 64, "keyframe": f"{root}/red.png:3"})
    exported = Exported(run)
    assert exported.widgets("LTXVAddGuide") == [[3, 1]]
    assert exported.widgets("LTXVCropGuides") == [[]]
    assert exported.widgets("LTXVImgToVideo") == []
    shutil.rmtree(run / "comparison")
    shutil.rmtree(run / "share")  # its samples would outlive the comparison


def test_the_workflow_of_a_run_without_samples_has_the_frames_of_its_training(run):
    exported = Exported(run)
    assert exported.widgets("LTXVImgToVideo") == [[96, 64, 33, 1, 1]]
    assert exported.widgets("LTXVAddGuide") == [[-1, 1]]
    assert exported.widgets("LTXVPreprocess") == [[33], [33]]


def test_export_shares_no_sample_that_ends_on_a_frame_of_the_dataset(root, tmp_path):
    samples = {"log_validation": True, "validation_sampling_steps": 1, "validation_guidance_scale": 1}
    options = LORA | samples | {"first_frame_rate": 0, "max_train_steps": 1}
    trained(root / "data", tmp_path, model_path=root / "model", **options)
    videos = json.loads((tmp_path / "validation/step_1.json").read_text())["videos"]
    sources = [video["sampling"]["image_source"] for video in videos]
    assert sources == ["dataset", "dataset", None]  # the last is a still
    assert len(Exported(tmp_path).summary.samples) == 1


def test_compare_gives_a_row_its_own_first_and_last_frame(run, tmp_path):
    summary = compare_snapshots({"run": run, "output_dir": tmp_path, "num_inference_steps": 1, "guidance_scale": 1})
    given = {
        (cell.sampling.image_source, cell.sampling.keyframes) for cell in summary.cells if cell.sampling.frames > 1
    }
    assert given == {("dataset", (-1,))}


def test_the_memory_plan_counts_keyframes(root, model):
    settings = settings_for(root / "data", "unused", model_path=model.name)
    shape = open_dataset(root / "data")[0]["vae_latent"].shape
    assert forecast_for(settings, model, {shape: 2}).longest_tokens == 5 * 6
    assert forecast_for(settings, model, {shape: 2}, planned_task="flf2v").longest_tokens == 8 * 6
    assert forecast_for(settings, model).longest_tokens == 8 * 6
