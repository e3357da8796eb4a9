"""What `benchmarks.waiting --large` times: the commands on inputs with very many parts, each of which is tiny.

`python -m benchmarks.large_cases` writes these inputs into the working folder. A case may need the earlier ones whose
names begin with the same word.
"""

import csv
import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import write_prompts
from benchmarks.published import TINY, write_configs
from benchmarks.waiting_cases import NO_ENCODERS, TRAINING, VIDEO, Case, command, flags
from fastvideo_core import curate_clips, train_model
from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.scan import SETTINGS
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.tiny.demo import DEMO_SCENES

FOLDERS = 100
PHOTOS_IN_A_FOLDER = 10
CLIPS_IN_A_FOLDER = 3
FILMS = 8
SHOTS_IN_A_FILM = 2500
LOGGED_STEPS = 100_000
SNAPSHOTS = 300
TRAINED_CLIPS = 5000
PROMPTS = 300
BLOCKS = 40  # as in Wan's 14B models

_SHOTS_IN_THE_SOURCE = 4
_PHOTOS = {"model_path": "tiny", "input": "album", "mask_path": "album-masks", "resolutions": "32x32,48x32"}
_PHOTOS |= {"num_frames": 5}
_CONTROLS = {"model_path": "./ltx2", "input": "controls.json", "resolutions": "64x64,96x64", "num_frames": 9}
_CURATION = {"input": "films", "min_sharpness": 0, "min_motion": 0}
_LONG_RUN = TRAINING | {"snapshot_steps": 1}
_MANY_VIDEOS = VIDEO | {"prompt_file": "many-prompts.txt", "num_frames": 5, "num_inference_steps": 1}
_SAMPLING = {"prompt": "disc", "num_inference_steps": 1, **NO_ENCODERS}
_DEEP = {"transformer_path": "deep.safetensors", "lora": "deep-lora.safetensors"}


def _distinct(content: bytes, number: int) -> bytes:
    """Add bytes that decoders ignore, so that no file is a copy of another."""
    return content + b"\0\0\0\x0cfree" + number.to_bytes(4)


def _write_album() -> None:
    """Write photos and clips in many folders, each with a caption and a mask. A table names the masks as controls."""
    frames = DEMO_SCENES[0].render(9, 64)
    video = encode_mp4(frames, 16)
    photo = io.BytesIO()
    Image.fromarray(frames[0]).save(photo, "JPEG")
    Image.new("L", (64, 64), 200).save("mask.png")
    files = [(".jpg", photo.getvalue())] * PHOTOS_IN_A_FOLDER + [(".mp4", video)] * CLIPS_IN_A_FOLDER
    rows = []
    for number, (suffix, content) in enumerate(files * FOLDERS):
        name = f"day-{number // len(files)}/{number}"
        for root in ("album", "album-masks"):
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path("album", name + suffix).write_bytes(_distinct(content, number))
        Path("album", f"{name}.txt").write_text(f"a disc, number {number}")
        os.link("mask.png", f"album-masks/{name}.png")
        rows.append({"video": f"album/{name}{suffix}", "control": f"album-masks/{name}.png", "caption": "a disc"})
    Path("controls.json").write_text(json.dumps(rows))


def _write_films() -> None:
    """Curate short videos, lengthen their stored scans to those of films, and edit every fourth row of the table."""
    shots = [DEMO_SCENES[number].render(32, 64) for number in range(_SHOTS_IN_THE_SOURCE)]
    video = encode_mp4(np.concatenate(shots), 16)
    Path("films").mkdir()
    for number in range(FILMS):
        Path(f"films/{number}.mp4").write_bytes(_distinct(video, number))
    settings = _CURATION | {"output_dir": "out/films"}
    curate_clips(settings)
    folder = CurationFolder(str(Path("out/films").absolute()))
    random = np.random.default_rng(0)
    repeats = SHOTS_IN_A_FILM // _SHOTS_IN_THE_SOURCE
    for digest in folder.record().digests.values():
        scan = folder.read_scan(digest, needs_samples=True)
        frames = np.tile(scan.frames, repeats)
        frames["start"] = np.arange(len(frames)) / 16
        frames["hash"] = random.integers(2**63, size=len(frames))
        samples = np.tile(scan.samples, repeats)
        samples["frame"] += np.arange(repeats, dtype=np.int32).repeat(len(scan.samples)) * len(scan.frames)
        probe = replace(scan.probe, frames=len(frames), duration=len(frames) / 16)
        film = replace(scan, probe=probe, frames=frames, samples=samples, end=probe.duration)
        folder.storage.write(Annotation(digest, "scan", SETTINGS).path, film.as_bytes())
    table = Path("out/films/clips.csv")
    table.unlink()
    curate_clips(settings)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    for row in rows[::8]:
        row["caption"] = f"a disc at {row['start']} s"
    for row in rows[4::8]:
        row["keep"] = "false"
    for row in rows[::64]:
        row["start"] = f"{float(row['start']) + 0.25:.3f}"
    with table.open("w") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _write_long_run() -> None:
    """Train two steps, and give the run the log and the snapshots of a long one."""
    train_model(_LONG_RUN | {"output_dir": "out/long-run"})
    run = Path("out/long-run")
    logged = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    with (run / "metrics.jsonl").open("a") as stream:
        for step in range(3, LOGGED_STEPS + 1):
            print(json.dumps(logged | {"step": step, "train_loss": 1 / step**0.1}), file=stream)
    metadata = json.loads((run / "export-1/fvflow.json").read_text())
    metadata["trained_on"] += "".join(f" {number:012x}" for number in range(2 * TRAINED_CLIPS))
    for step in range(100, 100 * SNAPSHOTS + 1, 100):
        snapshot = run / f"export-{step}"
        shutil.copytree(run / "export-1", snapshot, symlinks=True)
        (snapshot / "fvflow.json").write_text(json.dumps(metadata | {"steps": step}))


def _write_deep_model() -> None:
    """Write a single file and a LoRA that are one head wide, and have as many tensors as real ones."""
    import torch
    from diffusers import WanTransformer3DModel
    from safetensors.torch import save_file

    from fastvideo_core.models.families.wan.names import original_name

    config = json.loads((TINY / "t2v/transformer/config.json").read_text())
    config |= {"num_attention_heads": 1, "attention_head_dim": 128, "num_layers": BLOCKS}
    transformer = WanTransformer3DModel.from_config(config)
    weights = {original_name(name): weight for name, weight in transformer.state_dict().items()}
    save_file(weights, "deep.safetensors")
    lora = {}
    for name, weight in weights.items():
        if name.startswith("blocks.") and weight.ndim == 2:
            layer = f"diffusion_model.{name.removesuffix('.weight')}"
            lora[f"{layer}.lora_A.weight"] = torch.full((4, weight.shape[1]), 0.01)
            lora[f"{layer}.lora_B.weight"] = torch.full((weight.shape[0], 4), 0.01)
    save_file(lora, "deep-lora.safetensors")


CASES: list[Case] = [
    command("album: init", "init album --model-path tiny --output-file out/album.yaml"),
    command("album: plan", f"plan {flags(_PHOTOS, 'album')}", is_repeated=True),
    command("album: plan, controls", f"plan {flags(_CONTROLS, 'controls')}", is_repeated=True),
    command("album: preprocess", f"preprocess {flags(_PHOTOS, 'album')}", is_repeated=True),
    command("album: preprocess, new repeats", f"preprocess {flags(_PHOTOS | {'num_repeats': 2}, 'album')}"),
    *(command(f"album: {name}", f"{name} out/album") for name in ("status", "verify", "gc")),
    command("album: report", "report out/album", is_repeated=True),
    command("album: train", f"train {flags(TRAINING | {'data_path': 'out/album'}, 'album-run')}"),
    command("films: curate", f"curate {flags(_CURATION, 'films')}", is_repeated=True),
    command("films: status", "status out/films"),
    command("films: report", "report out/films"),
    command("long run: status", "status out/long-run"),
    command("long run: report", "report out/long-run"),
    command("long run: compare", f"compare out/long-run {flags(_SAMPLING, 'compared')}", is_repeated=True),
    command("long run: export", "export out/long-run --output-dir out/shared"),
    command("prompts: generate", f"generate {flags(_MANY_VIDEOS, 'videos')}", is_repeated=True),
    command("prompts: evaluate", f"evaluate out/videos {flags(NO_ENCODERS, 'evaluated')}", is_repeated=True),
    command("deep model: generate", f"generate --prompt disc {flags(VIDEO | _DEEP, 'deep')}", is_repeated=True),
]

if __name__ == "__main__":
    write_prompts(Path("many-prompts.txt"), PROMPTS)
    write_configs("LTX-2", Path("ltx2"))
    _write_album()
    _write_films()
    _write_long_run()
    _write_deep_model()
