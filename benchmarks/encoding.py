"""Preprocessing, text and rollouts through the workers' own code, beside plain loops over diffusers' modules."""

import io
from contextlib import closing
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor
from transformers import AutoTokenizer, CLIPImageProcessorPil, CLIPVisionModel, UMT5EncoderModel

from benchmarks.race import DEVICE, DTYPE, ON_CUDA, largest_difference, race, report
from benchmarks.wan import Scale
from fastvideo_core.building.builder import ShardBuilder
from fastvideo_core.building.makers import Makers, seeded_noise
from fastvideo_core.calibration.measuring import calibrate
from fastvideo_core.calibration.settings import CalibrationSettings
from fastvideo_core.files.objects import Objects
from fastvideo_core.media.writer import encode_mp4
from fastvideo_core.models.model import open_model
from fastvideo_core.models.tiny.scenes import DEMO_SCENES, PRETRAINING_TEXTURES, random_scene
from fastvideo_core.planning.plan import Plan
from fastvideo_core.planning.settings import DatasetSettings
from fastvideo_core.planning.survey import Survey
from fastvideo_core.records.parquet import ParquetRows
from fastvideo_core.rollout.teacher import Conditions
from fastvideo_core.sources.detect import read_entries
from fastvideo_core.store import layout

FRAMES, ROUNDS = 77, 2
_TEXT_BATCH = DatasetSettings.model_fields["text_batch_size"].default


def plan_for(root: Path, source: Path, scale: Scale, **options: Any) -> Plan:
    size = {"max_height": scale.height, "max_width": scale.width, "num_frames": FRAMES, "samples_per_file": 1}
    places = {"model_path": root / "model", "input": source, "output_dir": root / "out", "cache_dir": root / "cache"}
    settings = DatasetSettings.parse(places | size | options)
    survey = Survey(settings, open_model(settings.model_path, settings.cache), read_entries(settings, settings.cache))
    plan = survey.plan(survey.recipe.identified())
    plan.on_device(cuda=ON_CUDA)
    return plan


class PlainLoop:
    """What a script would do. It does not pad its text, which FastVideo no longer does either."""

    def __init__(self, model: Path) -> None:
        self.vae = AutoencoderKLWan.from_pretrained(model / "vae").to(DEVICE)
        self.tokenizer = AutoTokenizer.from_pretrained(model / "tokenizer")
        self.text_encoder = UMT5EncoderModel.from_pretrained(model / "text_encoder", dtype=DTYPE).to(DEVICE)
        self.processor = CLIPImageProcessorPil.from_pretrained(model / "image_processor")
        self.clip = CLIPVisionModel.from_pretrained(model / "image_encoder").to(DEVICE)

    @torch.inference_mode()
    def text(self, caption: str, **padding: Any) -> Tensor:
        tokens = self.tokenizer(caption, return_tensors="pt", **padding).to(DEVICE)
        return self.text_encoder(**tokens).last_hidden_state[0, : int(tokens.attention_mask.sum())].float().cpu()

    @torch.inference_mode()
    def row(self, clip: Path, *, i2v: bool) -> dict[str, Tensor]:
        with av.open(str(clip)) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        video = torch.from_numpy(frames).to(DEVICE).permute(3, 0, 1, 2)[None] / 127.5 - 1
        row = {"vae_latent": self.vae.encode(video).latent_dist.mean[0].cpu()}
        row["text_embedding"] = self.text(clip.with_suffix(".txt").read_text())
        if i2v:
            condition = (
                self.vae.encode(F.pad(video[:, :, :1], (0, 0, 0, 0, 0, len(frames) - 1))).latent_dist.mean[0].cpu()
            )
            mean, std = (
                torch.tensor(self.vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std")
            )
            row["first_frame_latent"] = (condition - mean) / std
            pixels = self.processor(images=frames[0], return_tensors="pt").to(DEVICE)
            row["clip_feature"] = self.clip(**pixels, output_hidden_states=True).hidden_states[-2][0].cpu()
        pq.write_table(pa.table({name: [each.numpy().tobytes()] for name, each in row.items()}), io.BytesIO())
        return row


def preprocessing(root: Path, scale: Scale) -> None:
    clips, plain = root / "clips", PlainLoop(root / "model")
    clips.mkdir()
    for number, scene in enumerate(DEMO_SCENES[: ROUNDS + 1]):
        frames = scene.render(FRAMES if number else 5, scale.width)[:, : scale.height]
        (clips / f"{number}.mp4").write_bytes(encode_mp4(np.ascontiguousarray(frames), 16))
        (clips / f"{number}.txt").write_text(scene.caption)
    plain.row(clips / "0.mp4", i2v=True)
    for task in ("t2v", "i2v"):
        _preprocess(root, plan_for(root, clips, scale, preprocess_task=task, frame_buckets="5"), plain, task)


def _preprocess(root: Path, plan: Plan, plain: PlainLoop, task: str) -> None:
    with closing(ShardBuilder(plan.recipe)) as builder:
        builder.build(plan.jobs[0])
        ways = {
            "ours": lambda number: builder.build(plan.jobs[number + 1]).shard.file,
            "diffusers": lambda number: plain.row(root / f"clips/{number + 1}.mp4", i2v=task == "i2v"),
        }
        results = race(ways, ROUNDS)
    ours, theirs = (
        ParquetRows(layout.open_data(Objects(str(root / "out")), results["ours"].output), "row")[0],
        results["diffusers"].output,
    )
    report(
        f"{task} preprocessing, {FRAMES} frames",
        results,
        largest_difference([ours[name] for name in theirs], list(theirs.values())),
    )


def text(root: Path, scale: Scale) -> None:
    (root / "prompts.txt").write_text("a disc")
    makers = Makers(plan_for(root, root / "prompts.txt", scale, preprocess_task="text_only").recipe)
    plain = PlainLoop(root / "model")
    makers.texts(["a"]), plain.text("a")
    for tokens in (40, 200):
        captions = [" ".join(["disc"] * int(tokens * share - 1)) for share in np.linspace(0.8, 1.2, _TEXT_BATCH)]
        ways = {
            "ours": lambda _, captions=captions: makers.texts(captions),
            "padded to 512": lambda _, captions=captions: [
                plain.text(each, padding="max_length", max_length=512) for each in captions
            ],
            "one by one": lambda _, captions=captions: [plain.text(each) for each in captions],
        }
        results = race(ways, ROUNDS)
        difference = largest_difference(results["ours"].output, results["padded to 512"].output)
        report(f"text, {_TEXT_BATCH} captions of {tokens} tokens give or take a fifth", results, difference)


class _EvenEuler(FlowMatchEulerDiscreteScheduler):
    def set_timesteps(self, steps: int, device: Any = None) -> None:
        super().set_timesteps(sigmas=list(np.linspace(1, 0, steps + 1)[:-1]), device=device)


def rollout(root: Path, scale: Scale) -> None:
    """Eight steps: each costs the same, and a row's size is counted for 48."""
    (root / "prompts.txt").write_text("a disc")
    plan = plan_for(
        root, root / "prompts.txt", scale, preprocess_task="ode_trajectory", num_frames=33, num_inference_steps=8
    )
    recipe, makers, sample = plan.recipe, Makers(plan.recipe), plan.jobs[0].samples[0]
    texts = makers.texts([sample.caption, recipe.settings.negative_prompt])
    conditions, noise = (
        Conditions(*texts, None, None),
        seeded_noise(recipe.latent_shape(sample), recipe.noise_seed(sample)),
    )
    transformer = WanTransformer3DModel.from_pretrained(root / "model/transformer", torch_dtype=DTYPE).to(DEVICE)
    pipeline = WanPipeline(None, None, None, transformer=transformer, scheduler=_EvenEuler(shift=5.0))
    pipeline.set_progress_bar_config(disable=True)
    prompt, negative = (F.pad(each, (0, 0, 0, 512 - len(each)))[None].to(DEVICE) for each in texts)
    given = {
        "height": scale.height,
        "width": scale.width,
        "num_frames": 33,
        "guidance_scale": 6.0,
        "output_type": "latent",
    }
    ways = {
        "ours": lambda _: makers.rollout(sample, conditions)[0],
        "diffusers": lambda _: (
            pipeline(
                prompt_embeds=prompt,
                negative_prompt_embeds=negative,
                latents=noise[None],
                num_inference_steps=8,
                **given,
            ).frames
        ),
    }
    race(ways, 1)
    results = race(ways, 2 if ON_CUDA else 7)
    states = results["ours"].output
    report(
        "Euler rollout, 8 steps, 33 frames", results, largest_difference([states[-1]], [results["diffusers"].output[0]])
    )
    print(f"  it keeps {len(states)} states, which is 1/{48 / len(states):.1f} of the bytes of 48")


def solvers(root: Path, _: Scale) -> None:
    """On the tiny model, since random weights make no flow worth solving."""
    random = np.random.default_rng(0)
    (root / "scenes.txt").write_text("\n".join(random_scene(random, PRETRAINING_TEXTURES).caption for _ in range(4)))
    size = {"max_height": 64, "max_width": 64, "num_frames": 9, "max_samples": 4, "step_counts": "16,24"}
    settings = CalibrationSettings.parse(
        {"model_path": "tiny", "input": root / "scenes.txt", **size, "transformer_precision": "fp32"}
    )
    for trial in calibrate(settings).trials:
        print(f"{trial.solver}, {trial.model_calls} calls: error {trial.error:.4f}, at worst {trial.worst_error:.4f}")
