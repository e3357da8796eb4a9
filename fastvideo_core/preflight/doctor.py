"""Runs every check, whatever became of those before it."""

import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from rich.filesize import decimal
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastvideo_core.errors import FvflowError, RequestError, WorkError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.models.attention import use_attention_kernel
from fastvideo_core.models.defaults import resolve_precision
from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.models.devices import default_device, relative_error, release_memory
from fastvideo_core.models.families import open_model
from fastvideo_core.models.loading import WeightFiles, empty_transformer
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.variants import RaceResult
from fastvideo_core.models.velocities import load_velocity_model, random_video
from fastvideo_core.preflight.machine_checks import (
    check_collective,
    check_disks,
    check_gpu,
    check_shared_memory,
    check_store,
    check_torch,
)
from fastvideo_core.preflight.settings import DoctorSettings
from fastvideo_core.process.hardware import host_memory
from fastvideo_core.summary import Block, Bullet, Summary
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
_ON_A_CPU = 9, 64, 128  # frames, height and width
_TOLERANCE = {"cuda": 0.05, "cpu": 1e-3}  # several times what bf16 and TF32, or float32, are off by
_KINDS: dict[str, dict[str, object]] = {
    "a full fine-tune": {},
    "a LoRA": {"lora_rank": 32},
    "a LoRA with --base-precision fp8": {"lora_rank": 32, "base_precision": "fp8"},
}


class DoctorCheck(BaseModel):
    """The outcome of one check."""

    name: str
    passed: bool
    detail: str  # what it found, or the cause and the remedy


class Diagnosis(Summary):
    """All that `fvflow doctor` found."""

    passed: bool
    checks: list[DoctorCheck]
    races: list[RaceResult]

    def describe(self) -> Iterator[Block]:
        for check in self.checks:
            yield f"{'ok' if check.passed else 'FAILED':<7}{check.name}: {check.detail}"
        for race in self.races:
            yield f"The variants of {race.path}, at {' x '.join(map(str, race.shape))} on {race.device}:"
            for each in race.variants:
                outcome = f"dropped: {each.dropped}" if each.dropped else f"{each.speed:5.2f}x, off by {each.error:.0e}"
                chosen = "  chosen" if each.variant == race.chosen else ""
                yield Bullet(f"{each.variant:<16}{outcome}{chosen}")


def diagnose(settings: DoctorSettings, tick: Callable[[int], None] = lambda _: None) -> Diagnosis:
    """Check the machine, the store and the model. `tick` is called after each check, with their number."""
    model = ModelChecks(settings)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    with_weights = {"encoding": model.encoding, "training": model.training, "sampling": model.sampling}
    planned: dict[str, Callable[[], str]] = {
        "torch": check_torch,
        **{f"gpu {index}": partial(check_gpu, index) for index in range(gpus)},
        "collective": partial(check_collective, gpus),
        "disks": partial(check_disks, settings.cache),
        "shared memory": partial(check_shared_memory, gpus),
        **({"store": partial(check_store, settings.output_dir)} if settings.output_dir else {}),
        "model": model.files,
        **with_weights,
    }
    checks: dict[str, DoctorCheck] = {}
    for name, check in planned.items():
        if name not in with_weights or checks["model"].passed:
            checks[name] = _outcome(name, check)
            release_memory()
        tick(len(planned))
    passed = all(check.passed for check in checks.values())
    return Diagnosis(passed=passed, checks=list(checks.values()), races=model.races)


def _outcome(name: str, check: Callable[[], str]) -> DoctorCheck:
    try:
        return DoctorCheck(name=name, passed=True, detail=check())
    except FvflowError as error:
        return DoctorCheck(name=name, passed=False, detail=str(error))
    except Exception as error:  # noqa: BLE001 - whatever a driver or a library raises is the finding
        return DoctorCheck(name=name, passed=False, detail=describe_error(error))


class ModelChecks:
    """The checks of one model. Each returns what it found, or raises. A GPU works at the model's native size."""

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
        for path in (path for path in paths if path.suffix == ".safetensors"):
            try:
                safe_open(path, "pt")
            except SafetensorError as error:
                raise RequestError(f"Cannot load {path} ({error}). Download the model again.") from None
        model.family.text_encoder(model, "fp32", _CPU).is_truncated("")  # loads the tokenizer
        return f"{model.name} is whole: {len(paths)} files, {decimal(sum(path.stat().st_size for path in paths))}"

    def encoding(self) -> str:
        """Check the VAE against diffusers' on the CPU, and time it."""
        precision = resolve_precision("auto", on_cuda=self._on_cuda, is_vae=True)
        vae = self._model.family.vae(self._model, precision, self._device, self._racer)
        clip = torch.randint(256, (1, self._size[0], 3, *self._size[1:]), dtype=torch.uint8)
        vae.encode(clip)
        started = time.perf_counter()
        vae.encode(clip)
        seconds, small = time.perf_counter() - started, clip[:, : self._model.geometry.temporal + 1, :, :64, :64]
        expected = self._model.family.vae(self._model, "fp32", _CPU).encode(small)[0]
        agreement = self._agreement([vae.encode(small)[0]], [expected])
        return f"{self._video} takes {seconds:.2g} s; {agreement}"

    def training(self) -> str:
        """Check a training step, in which the model's first block stands for all."""
        (kind, settings, plan), model, device = self._what_fits(), self._model, self._device
        variants = choose_variants(settings, model, plan, self._shape, self._racer)
        plan, video = MemoryPlan(plan.checkpointing), random_video(model, (1, 8, 8), _CPU)
        settings = self._train_settings({})  # every weight then has a gradient to compare
        denoiser, target = first_block(settings, model, plan, device), video.latents[: self._shape[0]].flip(0)
        sharding.arrange_blocks(denoiser, plan, device, compiles=variants["training"] == "compiled")
        trainer = Trainer(settings, denoiser, FlowMatching(settings, model), World(0, 1, device), plan)
        with use_attention_kernel(variants["attention"], device):
            loss, _ = trainer.accumulate(1, Batch([Example("", video, target)], torch.ones(1)))
        weights = trainer.optimiser.weights
        ours = torch.cat([weight.grad.flatten().cpu() for weight in weights.values() if weight.grad is not None])
        trainer.optimiser.step(1)
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise WorkError("AdamW's step left weights that are not finite. Install another release of torch.")
        agreement = self._agreement([loss.cpu(), ours], self._reference_step(video, target, list(weights)))
        speed = ""
        if race := next((race for race in self._racer.races if race.path == "training"), None):
            speed = f" takes about {race.seconds * model.family.transformer_size(model).layers:.2g} s a step, and"
        return f"on {self._video}, {kind}{speed} fits; {agreement}"

    @torch.inference_mode()
    def sampling(self) -> str:
        """Check that a guided step is finite, and time it."""
        model, device = self._model, self._device
        velocities = load_velocity_model(model, resolve_precision("auto", on_cuda=self._on_cuda), self._racer)
        videos = [random_video(model, self._shape[1:], device, seed) for seed in range(2)]
        if not velocities("transformer", videos)[0].isfinite().all():
            raise WorkError("The transformer gave NaN or infinity. Download the model again.")
        started = time.perf_counter()
        velocities("transformer", videos)[-1].cpu()
        return f"a guided step on {self._video} takes {time.perf_counter() - started:.2g} s"

    @cached_property
    def _model(self) -> Model:
        return open_model(self._settings.model_path, self._settings.cache)

    @property
    def _size(self) -> tuple[int, int, int]:
        height, width, frames, _ = self._model.geometry.native
        return (frames, height, width) if self._on_cuda else _ON_A_CPU

    @property
    def _shape(self) -> tuple[int, int, int, int]:
        return self._model.geometry.latent_shape(*self._size)

    @property
    def _video(self) -> str:
        return "{2}x{1}x{0}".format(*self._size)

    def _train_settings(self, options: dict[str, object]) -> TrainSettings:
        given = self._settings.model_dump(exclude={"output_dir"}) | {"data_path": "unused", "output_dir": "unused"}
        return TrainSettings.parse(given | {"expert": "high" if len(self._model.transformers) > 1 else None} | options)

    def _what_fits(self) -> tuple[str, TrainSettings, MemoryPlan]:
        """Find the first kind of training that this machine's GPUs can hold together."""
        tokens, gpus = self._model.geometry.tokens(self._shape), torch.cuda.device_count()
        card = torch.cuda.get_device_properties(self._device).total_memory if self._on_cuda else None
        work = Workload(tokens, tokens, self._shape[1], ranks=gpus or 1, bf16=self._on_cuda)
        for kind, options in _KINDS.items():
            planner = Planner(self._train_settings(options), self._model, work, Hardware(card, host_memory()))
            if planner.fits is not False:
                return kind, planner.settings, planner.plan
        raise WorkError(f"Not even a LoRA fits at {self._video}. `fvflow train --dry-run` says what would.")

    def _reference_step(self, video: DenoiserInput, target: Tensor, names: list[str]) -> list[Tensor]:
        """Return the loss of diffusers' first block, and the gradients of the named weights."""
        model, files = self._model, WeightFiles(self._model, "transformer")
        stock = empty_transformer(model.with_one_block("transformer"), "transformer", _CPU)
        stock.load_state_dict({name: files.read(name) for name in stock.state_dict()})
        loss = F.mse_loss(model.family.stock_velocities(stock, [video])[0], target)
        gradients = torch.autograd.grad(loss, [stock.get_parameter(name) for name in names])
        return [loss.detach(), torch.cat([each.flatten() for each in gradients])]

    def _agreement(self, ours: list[Tensor], expected: list[Tensor]) -> str:
        told = f"{(error := relative_error(ours, expected)):.0e} from diffusers on the CPU"
        if error > _TOLERANCE[self._device.type]:
            raise WorkError(f"The result is {told}. Give --variants stock, or install another release of torch.")
        return told
