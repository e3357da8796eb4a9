"""Times our preprocessing and text encoding against plain loops over diffusers' modules.

Preprocessing is timed from mp4 to parquet, and text at the default batch size. On any device, I2V gains from encoding
only the distinct frames of its conditioning video.
"""

import io
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from torch import Tensor
from transformers import AutoTokenizer, CLIPImageProcessorPil, CLIPVisionModel, UMT5EncoderModel

from benchmarks.race import (
    DEVICE,
    DTYPE,
    LONG_JOB,
    ON_CUDA,
    largest_difference,
    race,
    report,
    report_fp16,
    report_races,
)
from benchmarks.wan import FRAMES, Scale, plan_for
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.tiny.demo import DEMO_SCENES
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.worker.builder import ShardBuilder
from fastvideo_core.preprocess.worker.missing_parts import LoadedModels

ROUNDS = 2
_PER_SHARD = 3 if ON_CUDA else 1
_TEXT_BATCH = DatasetSettings.model_fields["text_batch_size"].default


class PlainLoop:
    """The baseline: a simple script over diffusers. Like current FastVideo, it does not pad its text."""

    def __init__(self, model: Path) -> None:
        self.vae = AutoencoderKLWan.from_pretrained(model / "vae").to(DEVICE)
        self.tokenizer = AutoTokenizer.from_pretrained(model / "tokenizer")
        self.text_encoder = UMT5EncoderModel.from_pretrained(model / "text_encoder", dtype=DTYPE).to(DEVICE)
        processor = CLIPImageProcessorPil.from_pretrained(model / "image_processor")
        self.clip_statistics = (processor.image_mean, processor.image_std)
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
            # As in Wan's own code, the frame is squeezed into CLIP's square without antialiasing.
            square = F.interpolate(video[:, :, 0], self.clip.config.image_size, mode="bicubic") / 2 + 0.5
            mean, std = (torch.tensor(each, device=DEVICE).view(3, 1, 1) for each in self.clip_statistics)
            row["clip_feature"] = self.clip((square - mean) / std, output_hidden_states=True).hidden_states[-2][0].cpu()
        pq.write_table(pa.table({name: [each.numpy().tobytes()] for name, each in row.items()}), io.BytesIO())
        return row


def write_clips(folder: Path, lengths: Sequence[int], height: int, width: int) -> list[Path]:
    """Write a distinct, captioned clip of each length."""
    folder.mkdir()
    scene = DEMO_SCENES[0]
    paths = [folder / f"{number:02d}.mp4" for number in range(len(lengths))]
    frames = scene.render(max(lengths), width)[:, :height]
    for number, (path, length) in enumerate(zip(paths, lengths, strict=True)):
        path.write_bytes(encode_mp4(np.roll(frames[:length], 3 * number, axis=2), 16))
        path.with_suffix(".txt").write_text(f"{scene.caption} {number}")
    return paths


def preprocessing(root: Path, scale: Scale) -> None:
    lengths = [5] * _PER_SHARD + [FRAMES] * _PER_SHARD * ROUNDS  # the first shard warms up
    clips = write_clips(root / "clips", lengths, scale.height, scale.width)
    plain = PlainLoop(root / "model")
    plain.row(clips[0], i2v=True)
    for task in ("t2v", "i2v"):
        options = {"preprocess_task": task, "frame_buckets": "5", "samples_per_file": _PER_SHARD}
        _preprocess(plan_for(root, root / "clips", scale, output_dir=root / f"out-{task}", **options), plain, task)


def _preprocess(plan: Plan, plain: PlainLoop, task: str) -> None:
    warm_up_job, *jobs = sorted(plan.jobs, key=lambda job: job.samples[0].clip.window.frames)
    with closing(ShardBuilder(plan.settings, LONG_JOB)) as builder:
        builder.build(warm_up_job)
        implementations = {
            "ours": lambda number: builder.build(jobs[number]).shard.file,
            "diffusers": lambda number: [
                plain.row(Path(sample.clip.file.url), i2v=task == "i2v") for sample in jobs[number].samples
            ],
        }
        results = race(implementations, ROUNDS)
    ours = ParquetRows(paths.open_data(Storage(plan.settings.output_dir), results["ours"].output), "row")[0]
    theirs = results["diffusers"].output[0]
    difference = largest_difference([ours[name] for name in theirs], list(theirs.values()))
    report(f"{task} preprocessing, {_PER_SHARD} x {FRAMES} frames", results, difference)
    models = builder.state(plan.recipe).models
    report_races(models.racer.races)
    report_fp16(models.fp16_findings)


def text(root: Path, scale: Scale) -> None:
    (root / "prompts.txt").write_text("a disc")
    models = LoadedModels(plan_for(root, root / "prompts.txt", scale, preprocess_task="text_only").recipe)
    plain = PlainLoop(root / "model")
    models.text_encoder.encode(["a"]), plain.text("a")
    for tokens in (40, 200):
        captions = [" ".join(["disc"] * int(tokens * share - 1)) for share in np.linspace(0.8, 1.2, _TEXT_BATCH)]
        ways = {
            "ours": lambda _, captions=captions: models.text_encoder.encode(captions),
            "padded to 512": lambda _, captions=captions: [
                plain.text(each, padding="max_length", max_length=512) for each in captions
            ],
            "one by one": lambda _, captions=captions: [plain.text(each) for each in captions],
        }
        results = race(ways, ROUNDS)
        difference = largest_difference(results["ours"].output, results["padded to 512"].output)
        report(f"text, {_TEXT_BATCH} captions of {tokens} tokens give or take a fifth", results, difference)
