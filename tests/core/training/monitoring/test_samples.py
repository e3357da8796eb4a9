"""Tests of the samples during training that have prompts in the config and extra LoRAs."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import save_file

from fastvideo_core import train_model
from fastvideo_core.errors import RequestError
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.lora.weights import read_loras
from fastvideo_core.models.velocities import random_video
from fastvideo_core.sampling.side_loras import add_side_loras
from fastvideo_core.sampling.ssim import read_video_file
from fastvideo_core.training import forecast
from fastvideo_core.training.checks import check_request
from fastvideo_core.training.memory.planner import Planner
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.monitoring.prompts import largest_sample_tokens
from fastvideo_core.training.network import sharding
from fastvideo_core.training.settings import TrainSettings
from tests.support import reference
from tests.support.datasets import build
from tests.support.folders import write_photo
from tests.support.loras import (
    assert_same_frames,
    differ,
    generated_frames,
    pipeline_frames,
    random_lora,
    write_lora,
)
from tests.support.ltx2 import write_ltx2
from tests.support.media import sidecar_folder, write_sample
from tests.support.training import CPU, assert_identical, on_ranks, settings_for, slow, trained

SMALL = "a red disc --w 16 --h 16 --f 1"
FEW_STEPS = {"validation_sampling_steps": 2, "validation_guidance_scale": 1}
LORA = {"lora_rank": 2, "learning_rate": 0.02, "variants": "stock"}


@pytest.fixture(scope="module")
def extra(tmp_path_factory):
    return write_lora(tmp_path_factory.mktemp("extra"), random_lora(seed=1), alpha=4, format="comfyui")


@pytest.fixture(scope="module")
def extracted(tmp_path_factory):
    """Return a LoRA with a difference for every parameter, as if extracted from a fine-tune, and that fine-tune."""
    transformer = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer").requires_grad_(False)
    random = torch.Generator().manual_seed(0)
    tensors = {}
    for name, parameter in transformer.named_parameters():
        key = (
            name.removesuffix(".bias") + ".diff_b" if name.endswith(".bias") else name.removesuffix(".weight") + ".diff"
        )
        tensors[key] = 0.02 * torch.randn(parameter.shape, generator=random)
        parameter += tensors[key]
    save_file(tensors, file := tmp_path_factory.mktemp("extracted") / "lora.safetensors")
    return file, transformer


def sampled_frames(data, run, **options):
    """Train, and return the frames of each sample before mp4 encoding."""
    written = []

    def encode(frames, fps, sound):
        written.append(np.array(frames))
        return encode_mp4(frames, fps, sound=sound)

    with mock.patch("fastvideo_core.sampling.sampler.encode_mp4", encode):
        train_model(settings_for(data, run, **options))
    return written


def captions(run, step):
    return [video["caption"] for video in json.loads((run / f"validation/step_{step}.json").read_text())["videos"]]


def velocity_with(lora, tmp_path, **options):
    """Return a training denoiser's velocity with the LoRA beside it, and that denoiser's input."""
    settings = settings_for(tmp_path, tmp_path / "run", lora_rank=2, **options)
    model = open_model("tiny", settings.cache)
    denoiser = sharding.load(settings, model, "transformer", CPU)
    loras = read_loras(replace(model, loras=tuple(open_loras([str(lora)], settings.cache))))["transformer"]
    video = random_video(model, (2, 4, 4), CPU.device)
    with torch.no_grad(), add_side_loras(denoiser, loras, torch.float32):
        return denoiser([video])[0], video


def test_a_sample_equals_diffusers_with_both_loras(data, extra, tmp_path):
    prompt = {"prompt": "a red disc", "seed": 7, "height": 32, "width": 48, "num_frames": 5}
    sampling = {"validation_sampling_steps": 3, "validation_guidance_scale": 1, "validation_solver": "scheduler"}
    options = LORA | sampling | {"validation_prompts": [prompt], "validation_lora": f"{extra}:0.8"}
    *_, last = sampled_frames(data / "one", tmp_path, **options)

    pipeline = WanPipeline.from_pretrained(reference.T2V)
    pipeline.load_lora_weights(tmp_path / "export/pytorch_lora_weights.safetensors")
    assert differ(last, pipeline_frames(pipeline, "a red disc", 7, guidance_scale=1))
    for name, (down, up) in random_lora(seed=1).items():
        pipeline.transformer.get_submodule(name).base_layer.weight.data += 0.8 * up @ down
    assert_same_frames(last, pipeline_frames(pipeline, "a red disc", 7, guidance_scale=1))


def test_a_pairs_sample_on_streamed_8_bit_blocks_equals_generate_at_four_steps(
    data, two_experts, tmp_path, monkeypatch
):
    monkeypatch.setattr(Planner, "plan", MemoryPlan("full", streamed_blocks=3, streams_other_expert=True))
    loras = [
        f"{write_lora(tmp_path / expert, random_lora(seed=seed), 4, 'kohya')}:{strength}:{expert}"
        for seed, (expert, strength) in enumerate({"high": 1.5, "low": 1}.items())
    ]
    sampling = {"guidance_scale": 1, "flow_shift": 5, "solver": "euler", "lora": loras}
    options = {f"validation_{name}": value for name, value in sampling.items()} | {"validation_sampling_steps": 4}
    options |= {"validation_prompts": "a red disc --w 48 --h 32 --f 5", "model_path": two_experts, "max_train_steps": 1}
    *_, last = sampled_frames(data / "one", tmp_path / "run", **LORA, **options, base_precision="fp8")
    sampling["base_precision"] = "fp8"
    (generated,) = generated_frames(tmp_path / "videos", model_path=tmp_path / "run", num_inference_steps=4, **sampling)
    assert_same_frames(last, generated)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("fp8", 0.05)])
def test_differences_of_norms_tables_and_whole_weights_take_effect(extracted, tmp_path, precision, tolerance):
    file, fine_tune = extracted
    velocity, video = velocity_with(file, tmp_path, base_precision=precision)
    expected = fine_tune(video.latents[None], video.timesteps, video.text[None]).sample[0]
    assert (velocity - expected).norm() < tolerance * expected.norm()
    without, _ = velocity_with(f"{file}:0", tmp_path, base_precision=precision)
    assert (without - expected).norm() > 0.15 * expected.norm()


@pytest.mark.parametrize(
    "options",
    [{"ema_decay": 0.5}, LORA | {"base_precision": "fp8"}, slow(LORA | {"base_precision": "nf4"})],
    ids=["full", "fp8", "nf4"],
)
def test_extra_loras_do_not_change_training_or_the_export(data, extra, extracted, tmp_path, options):
    sampling = FEW_STEPS | {
        "validation_prompts": SMALL,
        "validation_lora": [extra, extracted[0]],
        "validation_steps": 1,
    }
    trained(data / "one", tmp_path / "with", **options, **sampling)
    trained(data / "one", tmp_path / "without", **options)
    assert_identical(tmp_path / "with", tmp_path / "without")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded", "compiled"])
def test_extra_loras_work_on_sharded_and_on_compiled_blocks(data, extra, extracted, tmp_path, kind):
    sampling = FEW_STEPS | {
        "validation_prompts": SMALL,
        "validation_lora": [extra, extracted[0]],
        "validation_steps": 1,
    }
    options = LORA | {"max_train_steps": 2, "variants": "training=compiled" if kind == "compiled" else "stock"}
    options["base_precision"] = "fp8" if kind == "sharded" else None
    if kind == "sharded":
        runs = {"with": sampling, "without": {}}
        on_ranks(2, *(settings_for(data / "t2v", tmp_path / name, **options, **more) for name, more in runs.items()))
    else:
        trained(data / "t2v", tmp_path / "with", **options, **sampling)
        trained(data / "t2v", tmp_path / "without", **options)
    assert_identical(tmp_path / "with", tmp_path / "without")

    trained(data / "t2v", tmp_path / "plain", **options | LORA | {"max_train_steps": 1}, **sampling)
    name = "validation/validation_step_0_inference_steps_2_video_0.mp4"
    with Decoders() as decoders:
        ours, theirs = (read_video_file(decoders, str(tmp_path / run / name)).numpy() for run in ("with", "plain"))
    assert not differ(ours, theirs)


@pytest.mark.slow
def test_an_ltx2_sample_equals_generate(tmp_path):
    model = write_ltx2(tmp_path / "model")
    clips = sidecar_folder(tmp_path / "in", 1, height=64, width=64)
    build(clips, tmp_path / "data", model_path=model, max_height=64, max_width=64, num_frames=1)
    options = LORA | {"model_path": model, "max_train_steps": 1, "export_adapter_only": True}
    trained(tmp_path / "data", tmp_path / "extra", **options)
    sampling = FEW_STEPS | {"validation_prompts": "a red disc", "validation_lora": f"{tmp_path}/extra:20"}
    first, _ = sampled_frames(tmp_path / "data", tmp_path / "run", **options, **sampling)

    video = {
        "model_path": model,
        "height": 64,
        "width": 64,
        "num_frames": 1,
        "num_inference_steps": 2,
        "guidance_scale": 1,
    }
    assert differ(first, *generated_frames(tmp_path / "videos", **video))
    assert_same_frames(first, *generated_frames(tmp_path / "videos", **video, lora=sampling["validation_lora"]))


def test_a_run_resumes_with_other_prompts_and_loras(data, extra, plain, tmp_path):
    trained(data / "t2v", tmp_path, max_train_steps=2, validation_prompts=SMALL, **FEW_STEPS)
    trained(data / "t2v", tmp_path, validation_prompts="a blue disc --w 16 --h 16", validation_lora=extra, **FEW_STEPS)
    assert [captions(tmp_path, step) for step in (2, 3)] == [["a red disc"], ["a blue disc"]]
    assert_identical(tmp_path, plain)


def test_prompts_get_the_trigger_word_at_their_placeholder(data, tmp_path):
    build(data / "one-in", tmp_path / "data", trigger_word="ohwx")
    prompts = ["[trigger] rolls", "a disc"]
    trained(tmp_path / "data", tmp_path / "run", max_train_steps=1, validation_prompts=prompts, **FEW_STEPS)
    assert captions(tmp_path / "run", 1) == ["ohwx rolls", "a disc"]


def test_prompts_follow_those_of_a_given_file(data, tmp_path):
    (tmp_path / "prompts.txt").write_text("from the file")
    options = {"validation_prompts": SMALL, "validation_dataset_file": tmp_path / "prompts.txt"}
    trained(data / "one", tmp_path / "run", max_train_steps=1, **options, **FEW_STEPS)
    assert captions(tmp_path / "run", 1) == ["from the file", "a red disc"]


def test_a_student_samples_the_prompts(data, extra, tmp_path):
    options = {"objective": "dmd", "max_train_steps": 1, "student_every": 1, "validation_lora": extra}
    trained(data / "text", tmp_path, validation_prompts=SMALL, **options)
    assert captions(tmp_path, 1) == ["a red disc"]


def test_prompts_in_a_config_keep_their_text_and_get_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["model_path: tiny", "data_path: data", "output_dir: run", "validation_prompts:"]
    lines += ["- no", "- a cat --i cat.png --d 3", "- {prompt: 007, image: dog.png, seed: 5}"]
    (tmp_path / "train.yaml").write_text("\n".join(lines))
    assert TrainSettings.from_file(tmp_path / "train.yaml").validation_prompts == (
        "no",
        f"a cat --i {tmp_path}/cat.png --d 3",
        {"prompt": "007", "image": f"{tmp_path}/dog.png", "seed": "5"},
    )


def test_the_memory_plan_counts_the_largest_prompt(tmp_path):
    settings = settings_for(tmp_path, tmp_path / "run", validation_prompts=["small", "large --w 64 --h 48 --f 9"])
    assert largest_sample_tokens(settings, open_model("tiny", settings.cache), None, (16, 1, 2, 2)) == 4 * 3 * 3


def planned_tokens(tmp_path, **options):
    """Return the tokens that a dry run plans to sample. A token is 16x16 pixels of one latent frame."""
    settings = settings_for(tmp_path / "data", tmp_path / "run", validation_steps=1, **options)
    with mock.patch.object(forecast, "Planner", wraps=Planner) as planner:
        forecast.forecast_training(settings)
    return planner.call_args.args[2].validation_tokens


@pytest.mark.parametrize("given_to", ["training", "preprocessing"])
@pytest.mark.parametrize(
    ("row", "tokens"), [({}, 5 * 4 * 6), ({"video_path": "in/a.mp4"}, 3 * 2 * 2)], ids=["prompt", "reference"]
)
def test_the_memory_plan_counts_the_sizes_in_a_file_of_prompts(tmp_path, given_to, row, tokens):
    write_sample(tmp_path / "in", "a.mp4", "a")
    (tmp_path / "p.json").write_text(json.dumps([{"caption": "a", "width": 96, "height": 64, "num_frames": 17} | row]))
    file = {"validation_dataset_file": tmp_path / "p.json"}
    build(tmp_path / "in", tmp_path / "data", **file if given_to == "preprocessing" else {})
    assert planned_tokens(tmp_path, **file if given_to == "training" else {}) == tokens


def test_the_memory_plan_counts_whole_videos_for_a_dataset_of_photos(tmp_path):
    write_photo(tmp_path / "in", "a.png", "a")
    build(tmp_path / "in", tmp_path / "data")
    assert planned_tokens(tmp_path, validation_prompts="a cat") == 3 * 2 * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_prompts": ["a", "b --w 30"]}, "row 2: width"),
        ({"validation_prompts": [{"prompt": "a", "widht": 32}]}, "unknown field 'widht'"),
        ({"validation_prompts": "a --i missing.png"}, "missing.png does not exist"),
        ({"validation_lora": "/missing.safetensors"}, "There is no LoRA at"),
    ],
)
def test_a_mistake_is_refused_before_training(tmp_path, options, message):
    settings = settings_for(tmp_path, tmp_path / "run", **options)
    with pytest.raises(RequestError, match=message):
        check_request(settings, open_model("tiny", settings.cache))


def test_a_copy_of_the_initial_lora_is_refused(data, extra, tmp_path):
    copy = shutil.copy(extra, tmp_path / "copy.safetensors")
    with pytest.raises(RequestError, match="would take effect twice"):
        trained(data / "one", tmp_path / "run", init_lora=extra, validation_lora=copy, validation_prompts=SMALL)
