"""Show that sound is learned in step with the picture: `python -m tools.proving.sound MODEL OUTPUT_DIR`.

MODEL is the small LTX-2 of `tools.proving.ltx2`, whose audio branch is untrained. Every clip flashes and beeps at a
random time, and all have one caption, so only the picture can tell a model when to beep. The vocoder is untrained, so
the beep is looked for in the decoded mel spectrogram. The script fails unless beeps fall on their own flashes.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
import torch
from numpy.typing import NDArray

from fastvideo_core import build_dataset, open_dataset, train_model
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.evaluation.generation import generate_planned, plan_generation
from fastvideo_core.executor import LocalExecutor
from fastvideo_core.files.cache import Cache
from fastvideo_core.media.encoding import PreviewVideo, encode_mp4
from fastvideo_core.models.audio import split_audio, with_row_audio
from fastvideo_core.models.denoiser import row_conditions
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.ltx2.audio_codec import Ltx2AudioCodec
from fastvideo_core.models.velocities import DenoiserVelocities
from tools.proving.beeps import HOP, RATE, beep_at
from tools.proving.discs import CAPTION, FLASH_FRAMES, FPS, FRAMES, SIDE, Disc

_CPU = torch.device("cpu")
_UNSEEN = 24
_SIGMA = 0.9  # at which the beep of a held-out clip is predicted. The audio then is pure noise
_MAX_ERROR_SHARE = 0.5  # of the distance from the other samples' flashes


def prove(model: Path, output_dir: Path, *, clips: int = 192, steps: int = 1500) -> None:
    """Fine-tune on clips with sound. Then time the beeps of held-out clips, and those of generated videos."""
    rng = np.random.default_rng(1)
    _build(model, output_dir / "trained", clips, rng)
    flashes = _build(model, output_dir / "held-out", _UNSEEN, rng)
    options = {"learning_rate": 3e-3, "lr_scheduler": "cosine", "lr_warmup_steps": 50, "train_batch_size": 2}
    options |= {"max_train_steps": steps, "flow_shift": 3, "variants": "stock", "exact_backward": True}
    places = {"model_path": model, "data_path": output_dir / "trained/data", "output_dir": output_dir / "run"}
    export = Path(train_model(places | options).export)

    shares = {}
    for name, folder in (("base model", model), ("fine-tune", export)):
        held_out = _report(f"{name}, held-out clips", _predicted_beeps(folder, output_dir / "held-out/data"), flashes)
        generated = _report(f"{name}, generated videos", *_generated(folder, output_dir / "videos"))
        shares[name] = held_out, generated
    if not max(shares["fine-tune"]) < _MAX_ERROR_SHARE < min(shares["base model"]):
        raise SystemExit("The beeps do not fall on their flashes.")


def _build(model: Path, folder: Path, clips: int, rng: np.random.Generator) -> list[float]:
    """Write clips and preprocess them. Return the second at which each row's flash begins."""
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    flashes = {}
    for number in range(clips):
        disc = Disc.random(rng, flashes=True)
        assert disc.flash is not None
        sound = beep_at(disc.flash, rng)
        path = folder / f"clips/{number}.mp4"
        if not path.exists():
            path.write_bytes(encode_mp4(disc.render(), FPS, sound=sound))
        flashes[path.name] = disc.flash / FPS
    settings = {"model_path": model, "input": folder / "clips", "output_dir": folder / "data"}
    size = {"max_height": SIDE, "max_width": SIDE, "num_frames": FRAMES, "train_fps": FPS}
    build_dataset(settings | size | {"default_caption": CAPTION})
    return [flashes[row["file_name"]] for row in open_dataset(folder / "data")]


@torch.no_grad()
def _predicted_beeps(folder: Path, data: Path) -> list[float]:
    """Predict each clip's clean audio in one pass, from its noisy picture and from noise in place of its sound."""
    model = open_model(str(folder), Cache()).with_audio(True)
    velocities = DenoiserVelocities(model, "fp32", _CPU)
    codec = Ltx2AudioCodec(model, _CPU)
    random = torch.Generator().manual_seed(0)
    beeps = []
    for row in open_dataset(data):
        clean = row["vae_latent"]
        noisy = torch.lerp(clean, torch.randn(clean.shape, generator=random), _SIGMA)
        video = model.family.condition(model, noisy, torch.tensor([1000 * _SIGMA]), row_conditions(row, model.geometry))
        video, _ = with_row_audio(video, row, model, random)
        noise = _SIGMA * torch.randn(row["audio_latent"].shape, generator=random)
        (velocity,) = velocities("transformer", [replace(video, audio=noise)])
        _, audio_velocity = split_audio(velocity, clean.shape)
        assert audio_velocity is not None
        beeps.append(_beep_start(codec, noise.flatten() - _SIGMA * audio_velocity))
    return beeps


def _generated(folder: Path, output_dir: Path) -> tuple[list[float], list[float]]:
    """Generate videos with sound as `fvflow generate` does, and return when each beeps and when it flashes."""
    settings: dict[str, Any] = {"model_path": folder, "output_dir": output_dir, "prompt": CAPTION}
    settings |= {"height": SIDE, "width": SIDE, "num_frames": FRAMES, "fps": FPS, "num_videos": _UNSEEN}
    plan = plan_generation(GenerationSettings.parse(settings | {"guidance_scale": 1, "num_inference_steps": 12}))
    generate_planned(plan, LocalExecutor())
    codec = Ltx2AudioCodec(plan.model, _CPU)
    beeps = []
    flashes = []
    for request in plan.requests:
        beeps.append(_beep_start(codec, torch.from_numpy(plan.store.audio_latents(request))))
        frames = PreviewVideo.from_mp4(Path(plan.store.mp4(request)).read_bytes()).frames
        flashes.append(_start_of_peak(frames.mean(axis=(1, 2, 3)), FPS))
    return beeps, flashes


def _beep_start(codec: Ltx2AudioCodec, latents: torch.Tensor) -> float:
    return _start_of_peak(codec.spectrogram(latents).mean((0, 2)).numpy(), RATE / HOP)


def _start_of_peak(levels: NDArray[Any], per_second: float) -> float:
    """Return the second at which the highest stretch of a flash's length begins."""
    length = round(FLASH_FRAMES / FPS * per_second)
    return float(np.convolve(levels, np.ones(length), "valid").argmax() / per_second)


def _report(name: str, beeps: list[float], flashes: list[float]) -> float:
    """Print how far the beeps are from the flashes, and return the own flash's distance as a share of the others'."""
    distances = np.abs(np.subtract.outer(beeps, flashes))
    own = distances.diagonal()
    others = distances[~np.eye(len(beeps), dtype=bool)].mean()
    hits = f"{(own <= 2 / FPS).sum()}/{len(own)} within two frames"
    print(f"{name}: {1000 * own.mean():.0f} ms from its own flash, {1000 * others:.0f} from the others'; {hits}")
    return float(own.mean() / others)


if __name__ == "__main__":
    cyclopts.run(prove)
