"""The tests that every family must pass, against diffusers and its makers' code. pytest runs them in a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.testing import assert_close

from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.executor import LocalExecutor
from fastvideo_core.files.cache import Cache
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.models.denoiser import row_conditions
from fastvideo_core.models.families import open_model
from fastvideo_core.models.loading import load_module
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE, open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.tiny.demo import DEMO_SCENES, FPS, write_clips
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.stage import preprocess_dataset
from fastvideo_core.sampling.cases import Case, plan_cases
from fastvideo_core.sampling.inputs import noise_for
from fastvideo_core.sampling.loop import sample_with_scheduler, scheduler_for
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.sampling.schedule import Stepping
from fastvideo_core.sampling.settings import Guidance
from fastvideo_core.sampling.ssim import read_video_file
from fastvideo_core.sampling.video_settings import SamplingSettings, ValidationSettings
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.objective import Example
from fastvideo_core.training.run import train_model
from fastvideo_core.training.settings import TrainSettings

_CPU, _SIDE, _STEPS, _GUIDANCE, _NEGATIVE = torch.device("cpu"), 64, 3, 2.0, "a black disc"
_STEPPING = Stepping("scheduler", _STEPS)  # as in diffusers' pipeline
_EXACT: dict[str, Any] = {"atol": 1e-4, "rtol": 0}
_SAMPLED: dict[str, Any] = {"atol": 1e-3, "rtol": 1e-3}  # after several guided steps


class Conformance(ABC):
    """The suite of a family. Name a subclass `Test...`, and give it a small model and the answers to expect."""

    train_settings: ClassVar[Mapping[str, Any]] = {}
    """Further settings of every run, such as a `first_frame_rate`."""

    _trials: ClassVar[dict[type, "_Trial"]] = {}

    @abstractmethod
    def write_model(self, folder: Path) -> None:
        """Write a small model in the layout of the published repository. It must take frames of 64x64."""

    @abstractmethod
    def load_pipeline(self, folder: Path) -> Any:
        """Load diffusers' pipeline from such a folder."""

    @abstractmethod
    def encoded(self, pipeline: Any, frames: Tensor, caption: str) -> dict[str, Tensor]:
        """Return, by a row's column, what the pipeline makes of uint8 [T, 3, H, W] and a caption."""

    @abstractmethod
    def sampled(self, pipeline: Any, frames: Tensor, noise: Tensor, fps: float, **options: Any) -> Tensor:
        """Return the pipeline's normalised latents from noise [C, t, h, w], given any of the reference's `frames`.

        `options` are its prompt, negative_prompt, height, width, num_frames, num_inference_steps and guidance_scale.
        """

    @abstractmethod
    def makers_sampling(self) -> dict[str, Any]:
        """State how the makers' own code samples the model at its own size, when it is given no options.

        The keys are num_inference_steps, guidance_scale, solver, negative_prompt and sigmas. The last gives, by the
        step's index, the noise levels of at least three steps. Take each from their code, and not from diffusers.
        """

    @abstractmethod
    def makers_lora(self) -> dict[str, Any]:
        """State what the makers' loader reads of a LoRA for one layer, or ComfyUI's if they have no loader.

        `file` is the file of an export to give it, and `layer` is diffusers' name for the layer. `down`, `up` and
        `alpha` are the whole keys that it looks for. `alpha` is None if it reads none.
        """

    def write_published_configs(self, folder: Path) -> None:
        """Write the published model's configs, if the small model is too small to be told as that model."""
        self.write_model(folder)

    def test_the_defaults_are_the_makers(self, tmp_path_factory: Any) -> None:
        self.write_published_configs(folder := tmp_path_factory.mktemp("published") / "model")
        model = open_model(str(folder), Cache())
        settings = SamplingSettings.parse({"model_path": model.name})
        height, width, frames, _ = model.geometry.native
        stepping = settings.stepping(model, settings.steps_for(model), height, width)
        expected = dict(self.makers_sampling())
        levels = expected.pop("sigmas")
        ours = {
            "num_inference_steps": stepping.steps,
            "guidance_scale": settings.guidance_for(model).scale,
            "solver": stepping.solver,
            "negative_prompt": settings.negative_prompt_for(model),
        }
        assert ours == expected, f"The defaults are {ours}, and the makers' are {expected}."
        assert len(levels) >= 3, "State the noise levels of at least three steps."
        sigmas = scheduler_for(model, stepping, torch.empty(model.geometry.latent_shape(frames, height, width))).sigmas
        assert_close(sigmas[list(levels)].tolist(), list(levels.values()), atol=1e-5, rtol=0)

    def test_the_makers_loader_reads_what_a_lora_has_learned(self, tmp_path_factory: Any) -> None:
        trial, stated = self._trial(tmp_path_factory), self.makers_lora()
        tensors = load_file(trial.lora_export / stated["file"])
        keys = [stated[role] for role in ("down", "up", "alpha") if stated[role]]
        missing = [key for key in keys if key not in tensors]
        assert not missing, f"The makers' loader looks for {missing}, and the file has keys such as {min(tensors)}."
        down, up = tensors[stated["down"]].float(), tensors[stated["up"]].float()
        scale = float(tensors[stated["alpha"]]) / len(down) if stated["alpha"] else 1.0
        merged, base = (
            load_module(model, "transformer", "fp32", _CPU).get_submodule(stated["layer"]).weight
            for model in (open_model(str(trial.lora_export), Cache()), trial.model)
        )
        assert (merged - base).abs().max() > 20 * _EXACT["atol"], "The LoRA has not changed that layer."
        assert_close(scale * up @ down, merged - base, **_EXACT)

    def test_stored_tensors_are_the_pipelines(self, tmp_path_factory: Any) -> None:
        trial = self._trial(tmp_path_factory)
        with torch.no_grad():
            expected = self.encoded(self.load_pipeline(trial.root / "model"), trial.frames, trial.row["caption"])
        stored = {name: each for name, each in trial.row.items() if isinstance(each, Tensor)}
        assert_close(stored, expected, **_EXACT)

    def test_sampling_from_a_training_row_is_the_pipelines(self, tmp_path_factory: Any) -> None:
        """Each step has the input that training makes of that row, and training's forward pass."""
        trial = self._trial(tmp_path_factory)
        model, example = trial.model, trial.example()
        conditions = row_conditions(trial.row, model.geometry)
        if example.given_frames:
            conditions = conditions.with_clean_frames(example.video.latents, model.geometry)
        state, timesteps = example.video.latents[: model.geometry.channels], example.video.timesteps[-1:]
        assert_close(vars(model.family.condition(model, state, timesteps, conditions)), vars(example.video))

        denoiser = model.family.denoiser(load_module(model, "transformer", "fp32", _CPU))
        (negative,) = model.family.text_encoder(model, "fp32", _CPU).encode([_NEGATIVE])
        conditions, guidance = replace(conditions, negative_text=negative), Guidance(_GUIDANCE, _GUIDANCE)
        ours = sample_with_scheduler(
            model, lambda _, videos: denoiser(videos), conditions, guidance, trial.noise, _STEPPING
        )
        assert_close(ours, self._by_pipeline(trial, self.load_pipeline(trial.root / "model")), **_SAMPLED)

    def test_the_training_target_leads_that_sampler_to_the_clip(self, tmp_path_factory: Any) -> None:
        trial = self._trial(tmp_path_factory)
        model, example = trial.model, trial.example()
        own = slice(None), slice(example.given_frames, None)
        noisy, sigma = example.video.latents[: model.geometry.channels], example.video.timesteps[-1] / 1000
        noise, conditions = noisy + (1 - sigma) * example.target, row_conditions(trial.row, model.geometry)
        end = sample_with_scheduler(model, lambda *_: [example.target], conditions, Guidance(1, 1), noise, _STEPPING)
        assert_close(end[own], trial.row["vae_latent"][own], atol=0.02, rtol=0)  # UniPC starts just below sigma 1

    def test_an_export_loads_in_the_pipeline_and_has_learned_its_clips(self, tmp_path_factory: Any) -> None:
        trial = self._trial(tmp_path_factory)
        export = trial.trained("full", max_train_steps=30, learning_rate=2e-3)
        assert trial.loss(open_model(str(export), Cache())) < 0.95 * trial.loss(trial.model)
        assert_close(trial.sampled(export), self._by_pipeline(trial, self.load_pipeline(export)), **_SAMPLED)

    def test_a_lora_loads_in_the_pipeline(self, tmp_path_factory: Any) -> None:
        trial = self._trial(tmp_path_factory)
        export = trial.lora_export
        ours = trial.sampled(export.with_name("export-3"))
        assert (ours - trial.sampled(trial.root / "model", like=export)).abs().max() > 20 * _SAMPLED["atol"]
        assert_close(ours, self._by_pipeline(trial, self.load_pipeline(export)), **_SAMPLED)
        pipeline = self.load_pipeline(trial.root / "model")
        pipeline.load_lora_weights(export, weight_name=DIFFUSERS_FILE)
        assert_close(ours, self._by_pipeline(trial, pipeline), **_SAMPLED)
        assert_close(ours, trial.sampled(trial.root / "model", like=export, lora=export / COMFYUI_FILE), **_SAMPLED)

    def _trial(self, folders: Any) -> "_Trial":
        if type(self) not in self._trials:
            self.write_model((root := folders.mktemp("conformance")) / "model")
            self._trials[type(self)] = _Trial(root, self.train_settings)
            _ = self._trials[type(self)].row  # builds the dataset
        return self._trials[type(self)]

    def _by_pipeline(self, trial: "_Trial", pipeline: Any) -> Tensor:
        size = {"height": _SIDE, "width": _SIDE, "num_frames": len(trial.frames)}
        texts = {"prompt": trial.row["caption"], "negative_prompt": _NEGATIVE}
        options = {"num_inference_steps": _STEPS, "guidance_scale": _GUIDANCE, **size, **texts}
        return self.sampled(pipeline, trial.frames, trial.noise.clone(), FPS, **options)


@dataclass(frozen=True)
class _Trial:
    """A model, a dataset of one clip, and what the product makes of them."""

    root: Path
    train_settings: Mapping[str, Any]

    @cached_property
    def model(self) -> Model:
        return open_model(str(self.root / "model"), Cache())

    @cached_property
    def row(self) -> Row:
        geometry = self.model.geometry
        clips = write_clips(str(self.root / "clips"), DEMO_SCENES[:1], frames := 2 * geometry.temporal + 1)
        settings = {"model_path": self.model.name, "input": clips, "output_dir": self.root / "data"}
        settings |= {"max_height": _SIDE, "max_width": _SIDE, "num_frames": frames, "train_fps": FPS}
        dataset = DatasetSettings.parse(settings | {"preprocess_task": geometry.task, "normalize_latents": True})
        preprocess_dataset(dataset, LocalExecutor())
        row: Row = open_dataset(self.root / "data")[0]
        return row

    @cached_property
    def frames(self) -> Tensor:
        with Decoders() as decoders:
            return read_video_file(decoders, str(self.root / "clips" / self.row["file_name"]))

    @cached_property
    def noise(self) -> Tensor:
        return noise_for(self._case(self.model), self.model.geometry, self._sampling.seed)

    @cached_property
    def lora_export(self) -> Path:
        """Its alpha is not its rank, so a loader that ignores alpha shows."""
        return self.trained("lora", max_train_steps=3, learning_rate=2e-2, lora_rank=2, lora_alpha=4, snapshot_steps=3)

    def example(self, seed: int = 0) -> Example:
        return self._data.objective.example(self.row, torch.Generator().manual_seed(seed), held_out=True)

    @torch.no_grad()
    def loss(self, model: Model) -> float:
        """Return the loss on the clip under noise that training has not seen, by diffusers' own forward pass."""
        transformer, examples = load_module(model, "transformer", "fp32", _CPU), list(map(self.example, range(8)))
        velocities = (model.family.stock_velocities(transformer, [each.video])[0] for each in examples)
        return float(sum(map(self._data.objective.loss, velocities, examples)))

    def trained(self, name: str, **options: Any) -> Path:
        return Path(train_model(self._training(name, options)).export)

    def sampled(self, folder: Path, like: Path | None = None, lora: Path | None = None) -> Tensor:
        """Sample as `fvflow validate` does. The case is that of the export that it is `like`, or its own."""
        model = open_trained(str(folder), Cache())
        case = self._case(open_trained(str(like), Cache()) if like else model)
        if lora:
            model = replace(model, loras=tuple(open_loras([str(lora)], Cache())))
        return Sampler(self._sampling, model, [case]).latents(case)

    @cached_property
    def _data(self) -> TrainingData:
        return TrainingData(self._training("unused", {}), self.model)

    @cached_property
    def _sampling(self) -> ValidationSettings:
        places = {"model_path": self.model.name, "data_path": self.root / "data", "output_dir": self.root / "unused"}
        guidance = {"num_inference_steps": _STEPS, "guidance_scale": _GUIDANCE, "negative_prompt": _NEGATIVE}
        return ValidationSettings.parse(places | guidance | {"solver": "scheduler", "transformer_precision": "fp32"})

    def _case(self, model: Model) -> Case:
        return plan_cases(self._sampling, model)[0]

    def _training(self, name: str, options: Mapping[str, Any]) -> TrainSettings:
        places = {"model_path": self.model.name, "data_path": self.root / "data", "output_dir": self.root / name}
        return TrainSettings.parse(places | {"wandb_mode": "disabled", **self.train_settings, **options})
