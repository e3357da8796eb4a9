"""Tests of Wan models conditioned on frames: TI2V (first frame) and FLF2V (first and last frame)."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import torch
from PIL import Image

from fastvideo_core import compare_snapshots, generate_from_prompts, generate_videos
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.conditions import CLEAN_FIRST_FRAME
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.sampling.video_store import key_of_video
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.monitoring.prompts import prepare_prompts
from tests.support import reference
from tests.support.datasets import build
from tests.support.media import sidecar_folder, textured, write_sample
from tests.support.published import write_published
from tests.support.training import settings_for, slow, trained

SIZE = {"max_height": 32, "max_width": 32, "num_frames": 9}
QUICK = {"num_inference_steps": 2, "guidance_scale": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return a folder with clips, two images, a TI2V and an FLF2V model, and a dataset for each model."""
    root = tmp_path_factory.mktemp("given")
    clips = sidecar_folder(root / "in", 2, height=32, width=32)
    for name, seed in (("first", 1), ("last", 2)):
        Image.fromarray(textured(seed, count=1, height=32, width=32)[0]).save(root / f"{name}.png")
    for name, task in (("2.2-ti2v", "t2v"), ("2.1-flf2v", "flf2v")):
        last = "last.png" if task == "flf2v" else None
        rows = [
            {"caption": "a clip", "video_path": "in/0.mp4"},
            {"caption": "two pictures", "image_path": "first.png", "last_image_path": last},
        ]
        (root / f"{task}.json").write_text(json.dumps(rows))
        options = {"preprocess_task": task, "validation_dataset_file": root / f"{task}.json"}
        build(clips, root / task, model_path=write_published(root / name, name), **options, **SIZE)
    return root


def test_ti2v_first_frame_conditioning_is_applied_at_the_set_rate_and_has_no_loss(root, tmp_path):
    model = open_model(str(root / "2.2-ti2v"), Cache())

    def examples(dataset, position=0, **options):
        data = TrainingData(settings_for(dataset, "unused", model_path=model.name, **options), model)
        row = data.sources[0].dataset[position]
        return data.objective, [data.objective.example(row, torch.Generator().manual_seed(seed)) for seed in range(200)]

    # About 30% of 200 examples get a clean first frame.
    objective, drawn = examples(root / "t2v", first_frame_rate=0.3)
    given = [each for each in drawn if each.video.timesteps[0] == 0]
    assert len(given) == pytest.approx(60, abs=20)
    assert all(each.video.latents[:, 0].equal(given[0].video.latents[:, 0]) for each in given)

    # The error of 100 in the first frame is ignored, which leaves 2 squared.
    prediction = given[0].target + torch.tensor([100.0, 2, 2]).view(3, 1, 1)
    assert objective.loss(prediction, given[0]) == pytest.approx(4)

    # By default a t2v dataset conditions on no frame.
    assert {each.given_frames for each in examples(root / "t2v")[1]} == {0}

    # In an i2v dataset a clip always conditions on its first frame, and a still image never does.
    write_sample(
        clips := sidecar_folder(tmp_path / "in", 1, height=32, width=32), "z.mp4", "still", count=1, height=32, width=32
    )
    built = build(clips, tmp_path / "i2v", model_path=model.name, preprocess_task="i2v", frame_buckets="1", **SIZE)
    assert "cannot be trained" not in str(built["warnings"])
    kinds = {(each.target.shape[1], each.given_frames) for at in (0, 1) for each in examples(tmp_path / "i2v", at)[1]}
    assert kinds == {(3, 1), (1, 0)}


@pytest.mark.parametrize(("layout", "flags"), [("2.2-ti2v", ["image"]), ("2.1-flf2v", ["image", "last_image"])])
@pytest.mark.parametrize("variants", ["stock", "sampling=paired"])
def test_image_conditioned_generation_matches_the_diffusers_pipeline(root, layout, flags, variants):
    files = dict(zip(flags, (root / "first.png", root / "last.png"), strict=False))
    size = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 2, "guidance_scale": 2}
    settings = GenerationSettings(
        model_path=root / layout,
        output_dir="unused",
        prompt="a disc",
        variants=variants,
        solver="scheduler",
        **files,
        **size,
    )
    model = open_model(settings.model_path, Cache())
    (case,) = prompt_cases(settings, model)
    sampler = Sampler(settings, model, [case])
    pipeline = diffusers.WanImageToVideoPipeline.from_pretrained(root / layout)
    reference.resize_like_wan(pipeline)
    texts = [torch.nn.functional.pad(each, (0, 0, 0, 512 - len(each)))[None] for each in sampler._embeddings_for(case)]
    expected = pipeline(
        **{name: Image.open(file) for name, file in files.items()},
        prompt_embeds=texts[0],
        negative_prompt_embeds=texts[1],
        generator=torch.Generator().manual_seed(5),
        output_type="latent",
        **size,
    ).frames[0]
    torch.testing.assert_close(sampler.latents(replace(case, seed=5)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("layout", "task", "options", "scored"),
    [
        ("2.1-flf2v", "flf2v", {}, 7),
        slow("2.2-ti2v", "t2v", {"first_frame_rate": 0.5}, 8),
        slow("2.2-ti2v", "t2v", {}, 9),
    ],
)
def test_lora_validation_scores_exclude_the_conditioning_frames(root, tmp_path, layout, task, options, scored):
    options = options | {"lora_rank": 2, "validation_steps": 9, "validation_sampling_steps": "1", "held_out_samples": 1}
    trained(root / task, tmp_path / "run", model_path=root / layout, **options)
    during_training = json.loads((tmp_path / "run/validation/step_3.json").read_text())["videos"]
    after_training = generate_videos(
        {"model_path": tmp_path / "run", "output_dir": tmp_path / "out", "compare_with_base": True} | QUICK
    )
    base = json.loads((tmp_path / "out/base/ssim.json").read_text())["videos"]
    assert [
        len(each[0]["ssim_by_frame"]) for each in (during_training, after_training.model_dump()["videos"], base)
    ] == [scored] * 3
    assert len(during_training) == 2
    assert len(after_training.videos) == 2
    compared = compare_snapshots({"run": tmp_path / "run"} | QUICK)
    assert len(compared.cells) == 4
    assert list(compared.held_out_loss) == [0, 3]


def test_validation_uses_a_first_frame_only_if_the_run_trains_with_it(root, tmp_path):
    model = open_model(str(root / "2.2-ti2v"), Cache())
    (rows := tmp_path / "validation.json").write_text(json.dumps([{"caption": "a", "video_path": f"{root}/in/0.mp4"}]))
    for task in ("t2v", "i2v"):
        options = {"preprocess_task": task, "validation_dataset_file": rows}
        build(root / "in", tmp_path / task, model_path=model.name, **options, **SIZE)

    def validates_with_first_frame(start, **options):
        settings = settings_for(tmp_path / "t2v", tmp_path / "run", model_path=model.name, **options)
        settings = settings.with_model_defaults(start)
        (prompt,) = prepare_prompts(settings, TrainingData(settings, start), start, torch.device("cpu"))
        return CLEAN_FIRST_FRAME in prompt.conditions.tensors

    assert validates_with_first_frame(model, first_frame_rate=0.5)
    assert not validates_with_first_frame(replace(model, metadata=ExportMetadata(first_frame_rate=0.5)))
    assert validates_with_first_frame(model, validation_preprocessed_path=tmp_path / "i2v")
    assert not validates_with_first_frame(model, validation_preprocessed_path=tmp_path / "i2v", objective="dmd")


def test_flf2v_requires_a_last_image_that_affects_the_video(root, tmp_path):
    settings = {
        "model_path": root / "2.1-flf2v",
        "output_dir": tmp_path,
        "prompt": "a disc",
        "image": root / "first.png",
    }
    settings |= QUICK | {"height": 32, "width": 32, "num_frames": 5}
    videos = [
        generate_from_prompts(settings | {"last_image": root / f"{each}.png"}).videos[0] for each in ("first", "last")
    ]
    assert len({Path(each.video).read_bytes() for each in videos}) == 2
    with pytest.raises(RequestError, match="Give --last-image"):
        generate_from_prompts(settings)
    with pytest.raises(RequestError, match="takes no last frame"):
        generate_from_prompts(settings | {"model_path": "tiny-i2v", "last_image": root / "last.png"})


def test_image_encoder_is_loaded_once_for_all_videos(root, tmp_path):
    family = type(open_model("tiny-i2v", Cache()).family)
    settings = {"model_path": "tiny-i2v", "output_dir": tmp_path, "prompt": "a disc", "image": root / "first.png"}
    settings |= QUICK | {"height": 32, "width": 32, "num_frames": 5, "num_videos": 3}
    with mock.patch.object(family, "image_encoder", autospec=True, side_effect=family.image_encoder) as load:
        generate_from_prompts(settings)
    assert load.call_count == 1


def test_video_cache_key_includes_the_first_frames_colour_correction(root):
    settings = GenerationSettings(model_path="tiny-i2v", output_dir=".", prompt="a disc", image=str(root / "first.png"))
    model = open_model("tiny-i2v", Cache())
    (case,) = prompt_cases(settings, model)
    corrected = replace(case, window=replace(case.window, corrections=("bt709",)))
    assert key_of_video(settings, model, "weights", case) != key_of_video(settings, model, "weights", corrected)


def test_settings_incompatible_with_frame_conditioning_are_refused(root, tmp_path):
    for dataset, options, message in (
        ("flf2v", {"model_path": root / "2.1-flf2v", "num_latent_t": 2}, "--num-latent-t, which would cut it off"),
        ("flf2v", {"model_path": "tiny-i2v"}, "holds flf2v rows"),
        ("t2v", {"first_frame_rate": 0.5}, "is for fine-tuning a TI2V model"),
    ):
        with pytest.raises(RequestError, match=message):
            trained(root / dataset, tmp_path / "run", **options)
    for model, task in ((root / "2.1-flf2v", "i2v"), ("tiny-i2v", "flf2v")):
        with pytest.raises(RequestError, match=f"makes no {task} rows"):
            build(root / "in", tmp_path / "out", model_path=model, preprocess_task=task)
