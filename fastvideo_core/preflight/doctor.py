"""`fvflow doctor`: runs the checks of the machine, the storage and a model, and goes on after one that fails.

The model's checks are here. They run encoding, training and sampling with the fastest kernel variant of each.
"""

import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor

from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import message_of
from fastvideo_core.models.attention import use_attention_kernel
from fastvideo_core.models.checked_vae import load_vae
from fastvideo_core.models.defaults import resolve_precision
from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.models.devices import default_device, relative_error, release_memory
from fastvideo_core.models.encoders import normalize
from fastvideo_core.models.families import open_model
from fastvideo_core.models.headers import read_header
from fastvideo_core.models.loading import WeightFiles, empty_transformer
from fastvideo_core.models.model import Model
from fastvideo_core.models.precision_check import Fp16Findings
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.tiny.demo import DEMO_SCENES
from fastvideo_core.models.variants import RaceResult
from fastvideo_core.models.velocities import load_velocity_model, random_video
from fastvideo_core.preflight import machine_checks
from fastvideo_core.preflight.settings import DoctorSettings
from fastvideo_core.process.hardware import host_memory
from fastvideo_core.summary import Block, Bullet, Summary, format_bytes
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.memory.planner import Hardware, Planner
from fastvideo_core.training.memory.step import MemoryPlan, Workload
from fastvideo_core.training.methods.flow_matching.objective import FlowMatching
from fastvideo_core.training.network import sharding
from fastvideo_core.training.network.variants import choose_variants, first_block
from fastvideo_core.training.objective import Example
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import Trainer

_CPU = torch.device("cpu")
_CPU_VIDEO_SIZE = 9, 64, 128  # frames, height and width
_TOLERANCE = {"cuda": 0.05, "cpu": 1e-3}  # several times the usual error of bf16 on a GPU, and of float32 on a CPU
_TRAINING_KINDS: dict[str, dict[str, object]] = {
    "a full fine-tune": {},
    "a LoRA": {"lora_rank": 32},
    "a LoRA with --base-precision fp8": {"lora_rank": 32, "base_precision": "fp8"},
}


class DoctorCheck(BaseModel):
    name: str
    passed: bool
    detail: str  # what it found, or the cause and the remedy


class Diagnosis(Summary):
    """The outcome of each check, and of each benchmark between kernel variants (a race)."""

    passed: bool
    checks: list[DoctorCheck]
    races: list[RaceResult]

    def describe(self) -> Iterator[Block]:
        for check in self.checks:
            yield f"{'ok' if check.passed else 'FAILED':<7}{check.name}: {check.detail}"
        for race in self.races:
            yield f"The variants of {race.path}, at {' x '.join(map(str, race.shape))} on {race.device}:"
            for result in race.variants:
                outcome = f"dropped: {result.dropped}"
                if not result.dropped:
                    outcome = f"{result.speed:5.2f}x, off by {result.error:.0e}"
                chosen = "  chosen" if result.variant == race.chosen else ""
                yield Bullet(f"{result.variant:<16}{outcome}{chosen}")


def diagnose(settings: DoctorSettings, tick: Callable[[int], None] = lambda _: None) -> Diagnosis:
    """Check the machine, the storage and the model. `tick` is called after each check, with the number of checks."""
    model = ModelChecks(settings)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    checks_needing_weights = {"encoding": model.encoding, "training": model.training, "sampling": model.sampling}
    planned: dict[str, Callable[[], str]] = {
        "torch": machine_checks.check_torch,
        **{f"gpu {index}": partial(machine_checks.check_gpu, index) for index in range(gpus)},
        "collective": partial(machine_checks.check_collective, gpus),
        "disks": partial(machine_checks.check_disks, settings.cache),
        "shared memory": partial(machine_checks.check_shared_memory, gpus),
    }
    if settings.output_dir:
        planned["store"] = partial(machine_checks.check_store, settings.output_dir)
    planned |= {"model": model.files, **checks_needing_weights}
    checks: dict[str, DoctorCheck] = {}
    for name, check in planned.items():
        if name not in checks_needing_weights or checks["model"].passed:
            checks[name] = _run_check(name, check)
            release_memory()
        tick(len(planned))
    passed = all(check.passed for check in checks.values())
    return Diagnosis(passed=passed, checks=list(checks.values()), races=model.races)


def _run_check(name: str, check: Callable[[], str]) -> DoctorCheck:
    try:
        return DoctorCheck(name=name, passed=True, detail=check())
    except Exception as error:  # noqa: BLE001 - whatever a driver or a library raises is the finding
        return DoctorCheck(name=name, passed=False, detail=message_of(error))


def drawn_clip(frames: int, height: int, width: int) -> Tensor:
    """Return uint8 [1, T, 3, H, W] of a moving disc over a texture, which is more like a video than noise is."""
    scene = torch.from_numpy(DEMO_SCENES[0].render(frames)).permute(0, 3, 1, 2)
    return F.interpolate(scene, (height, width), mode="bilinear", antialias=True)[None]


class ModelChecks:
    """The checks of one model. Each returns a line on what it found, or raises an error.

    On a GPU they use videos of the model's native size, and on a CPU small ones.
    """

    def __init__(self, settings: DoctorSettings) -> None:
        self._settings = settings
        self._device = default_device()
        self._racer = Racer(settings.variants, settings.cache, self._device)
        self.races = self._racer.races  # grows as the checks run
        self._on_cuda = self._device.type == "cuda"

    def files(self) -> str:
        """Check that every file is there, and that no weights are cut short."""
        model = self._model
        folder = model.fetch(model.files)
        paths = [folder / name for names in model.files.values() for name in names]
        weight_files = [path for path in paths if path.suffix == ".safetensors"]
        for path in weight_files:
            read_header(path).check_whole()
        model.family.text_encoder(model, "fp32", _CPU).is_truncated("")  # loads the tokenizer
        size = sum(file.stat().st_size for file in {path.resolve() for path in paths})  # components may share a file
        return f"{model.name} is whole: {len(paths)} files, {format_bytes(size)}"

    def encoding(self) -> str:
        """Check the VAE against diffusers' on the CPU, and time it."""
        findings = Fp16Findings()
        # No cache is given, because a check of fp16 on a drawn clip must not stand for the user's clips.
        vae = load_vae(self._model, "auto", self._device, None, self._racer, findings=findings)
        clip = drawn_clip(*self._video_size)
        vae.encode(clip)  # a warm-up, which is not timed
        started = time.perf_counter()
        means, _ = vae.encode(clip)
        seconds = time.perf_counter() - started
        small = clip[:, : self._model.geometry.temporal + 1, :, :64, :64]
        expected = self._model.family.vae(self._model, "fp32", _CPU).encode(small)[0]
        agreement = self._check_agreement([vae.encode(small)[0]], [expected])
        if self._on_cuda:  # only there has decoding a check and a race
            vae.decode(normalize(means[0, :, :3], self._model.geometry))
        return "; ".join([f"{self._size_text} takes {seconds:.2g} s", agreement, *map(str, findings.checks)])

    def training(self) -> str:
        """Check a training step, in which the model's first block stands for all."""
        kind, settings, plan = self._find_training_that_fits()
        model = self._model
        device = self._device
        variants = choose_variants(settings, model, plan, self._latent_shape, self._racer)
        plan = MemoryPlan(plan.checkpointing)
        video = random_video(model, (1, 8, 8), _CPU)
        settings = self._train_settings({})  # every weight then has a gradient to compare
        denoiser = first_block(settings, model, plan, device)
        denoiser.sparsity = None  # diffusers has no VSA to compare with
        channels = self._latent_shape[0]
        target = video.latents[:channels].flip(0)  # any tensor of the output's shape will do
        sharding.arrange_blocks(denoiser, plan, device, compiles=variants["training"] == "compiled")
        trainer = Trainer(settings, denoiser, FlowMatching(settings, model), World(0, 1, device), plan)
        with use_attention_kernel(variants["attention"], device):
            loss, _ = trainer.accumulate(1, Batch([Example("", video, target)], torch.ones(1)))
        weights = trainer.optimiser.weights
        gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        ours = torch.cat([gradient.flatten().cpu() for gradient in gradients.values()])
        trainer.optimiser.step(1)
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise WorkError("AdamW's step left weights that are not finite. Install another release of torch.")
        agreement = self._check_agreement([loss.cpu(), ours], self._reference_step(video, target, list(gradients)))
        speed = ""
        if race := next((race for race in self.races if race.path == "training"), None):
            speed = f" takes about {race.seconds * model.family.transformer_size(model).layers:.2g} s a step, and"
        return f"on {self._size_text}, {kind}{speed} fits; {agreement}"

    @torch.inference_mode()
    def sampling(self) -> str:
        """Check that a guided step is finite, and time it."""
        velocities = load_velocity_model(self._model, resolve_precision("auto", on_cuda=self._on_cuda), self._racer)
        videos = [random_video(self._model, self._latent_shape[1:], self._device, seed) for seed in range(2)]
        if not velocities("transformer", videos)[0].isfinite().all():
            raise WorkError("The transformer gave NaN or infinity. Download the model again.")
        started = time.perf_counter()
        velocities("transformer", videos)[-1].cpu()  # the copy waits for the GPU to finish
        return f"a guided step on {self._size_text} takes {time.perf_counter() - started:.2g} s"

    @cached_property
    def _model(self) -> Model:
        return open_model(self._settings.model_path, self._settings.cache)

    @property
    def _video_size(self) -> tuple[int, int, int]:
        height, width, frames, _ = self._model.geometry.native
        return (frames, height, width) if self._on_cuda else _CPU_VIDEO_SIZE

    @property
    def _latent_shape(self) -> tuple[int, int, int, int]:
        return self._model.geometry.latent_shape(*self._video_size)

    @property
    def _size_text(self) -> str:
        frames, height, width = self._video_size
        return f"{width}x{height}x{frames}"

    def _train_settings(self, options: dict[str, object]) -> TrainSettings:
        values = self._settings.model_dump() | {"data_path": "unused", "output_dir": "unused"}
        values["expert"] = "high" if len(self._model.transformers) > 1 else None
        return TrainSettings.parse(values | options)

    def _find_training_that_fits(self) -> tuple[str, TrainSettings, MemoryPlan]:
        """Find the first kind of training that this machine's GPUs can hold together."""
        tokens = self._model.geometry.tokens(self._latent_shape)
        gpus = torch.cuda.device_count()
        gpu_bytes = torch.cuda.get_device_properties(self._device).total_memory if self._on_cuda else None
        work = Workload(tokens, tokens, self._latent_shape[1], ranks=gpus or 1, bf16=self._on_cuda)
        for kind, options in _TRAINING_KINDS.items():
            planner = Planner(self._train_settings(options), self._model, work, Hardware(gpu_bytes, host_memory()))
            if planner.fits is not False:  # None means unknown
                return kind, planner.settings, planner.plan
        raise WorkError(f"Not even a LoRA fits at {self._size_text}. `fvflow train --dry-run` says what would.")

    def _reference_step(self, video: DenoiserInput, target: Tensor, names: list[str]) -> list[Tensor]:
        """Return the loss of diffusers' first block, and the gradients of the named weights."""
        files = WeightFiles(self._model, "transformer")
        reference = empty_transformer(self._model.with_one_block("transformer"), "transformer", _CPU)
        reference.load_state_dict({name: files.read(name) for name in reference.state_dict()})
        loss = F.mse_loss(self._model.family.stock_velocities(reference, [video])[0], target)
        gradients = torch.autograd.grad(loss, [reference.get_parameter(name) for name in names])
        return [loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])]

    def _check_agreement(self, ours: list[Tensor], expected: list[Tensor]) -> str:
        """Describe how far our results are from those of diffusers, or raise an error if they are too far."""
        error = relative_error(ours, expected)
        difference = f"{error:.0e} from diffusers on the CPU"
        if error > _TOLERANCE[self._device.type]:
            raise WorkError(f"The result is {difference}. Give --variants stock, or install another release of torch.")
        return difference
