"""The test suite that every model family must pass. It compares fvflow with diffusers and with the authors' code."""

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
from fastvideo_core.sampling.case_planner import plan_cases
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

_CPU = torch.device("cpu")
_SIDE = 64
_STEPS = 3
_GUIDANCE = 2.0
_NEGATIVE = "a black disc"
_STEPPING = Stepping("scheduler", _STEPS)  # as in diffusers' pipeline
_EXACT: dict[str, Any] = {"atol": 1e-4, "rtol": 0}
_SAMPLED: dict[str, Any] = {"atol": 1e-3, "rtol": 1e-3}  # after several guided steps


class Conformance(ABC):
    """Tests of one family. Name a subclass `Test...`, and implement the methods that give the expected results."""

    train_settings: ClassVar[Mapping[str, Any]] = {}
    """Extra settings for every training run, such as a `first_frame_rate`."""

    _fixtures: ClassVar[dict[type, "_Fixture"]] = {}

    @abstractmethod
    def write_model(self, folder: Path) -> None:
        """Write a small model in the layout of the published repository. It must take frames of 64x64."""

    @abstractmethod
    def load_pipeline(self, folder: Path) -> Any:
        """Load diffusers' pipeline from a model's folder."""

    @abstractmethod
    def encoded(self, pipeline: Any, frames: Tensor, caption: str) -> dict[str, Tensor]:
        """Return the pipeline's encodings of uint8 frames [T, 3, H, W] and a caption, by dataset column."""

    @abstractmethod
    def sampled(self, pipeline: Any, frames: Tensor, noise: Tensor, fps: float, **options: Any) -> Tensor:
        """Sample normalised latents with the pipeline from noise [C, t, h, w]. Take any input image from `frames`.

        `options` are its prompt, negative_prompt, height, width, num_frames, num_inference_steps and guidance_scale.
        """

    @abstractmethod
    def makers_sampling(self) -> dict[str, Any]:
        """Describe how the authors' own code samples the model at its native size, with default options.

        The keys are num_inference_steps, guidance_scale, solver, negative_prompt and sigmas. `sigmas` maps at least
        three step indices to their noise levels. Take every value from the authors' code, and not from diffusers.
        """

    @abstractmethod
    def makers_lora(self) -> dict[str, Any]:
        """Describe what the authors' LoRA loader reads for one layer, or ComfyUI's loader if they have none.

        `file` names a file in an export, and `layer` is diffusers' name for the layer. `down`, `up` and `alpha` are
        the full keys that the loader looks for. `alpha` is None if the loader reads no alpha.
        """

    def write_published_configs(self, folder: Path) -> None:
        """Write the published model's configs. Override this if the small model is not recognised as that model."""
        self.write_model(folder)

    def test_the_defaults_are_the_makers(self, tmp_path_factory: Any) -> None:
        folder = tmp_path_factory.mktemp("published") / "model"
        self.write_published_configs(folder)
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
        fixture = self._fixture(tmp_path_factory)
        loader = self.makers_lora()
        tensors = load_file(fixture.lora_export / loader["file"])
        keys = [loader[role] for role in ("down", "up", "alpha") if loader[role]]
        missing = [key for key in keys if key not in tensors]
        assert not missing, f"The makers' loader looks for {missing}, and the file has keys such as {min(tensors)}."
        down = tensors[loader["down"]].float()
        up = tensors[loader["up"]].float()
        scale = float(tensors[loader["alpha"]]) / len(down) if loader["alpha"] else 1.0
        exported = open_model(str(fixture.lora_export), Cache())
        merged = load_module(exported, "transformer", "fp32", _CPU).get_submodule(loader["layer"]).weight
        base = load_module(fixture.model, "transformer", "fp32", _CPU).get_submodule(loader["layer"]).weight
        assert (merged - base).abs().max() > 20 * _EXACT["atol"], "The LoRA has not changed that layer."
        assert_close(scale * up @ down, merged - base, **_EXACT)

    def test_stored_tensors_are_the_pipelines(self, tmp_path_factory: Any) -> None:
        fixture = self._fixture(tmp_path_factory)
        with torch.no_grad():
            expected = self.encoded(self.load_pipeline(fixture.root / "model"), fixture.frames, fixture.row["caption"])
        stored = {name: value for name, value in fixture.row.items() if isinstance(value, Tensor)}
        assert_close(stored, expected, **_EXACT)

    def test_sampling_from_a_training_row_is_the_pipelines(self, tmp_path_factory: Any) -> None:
        """Sample with the conditions of a training row, and with training's forward pass."""
        fixture = self._fixture(tmp_path_factory)
        model = fixture.model
        example = fixture.example()
        conditions = row_conditions(fixture.row, model.geometry)
        if example.given_frames:
            conditions = conditions.with_clean_frames(example.video.latents, model.geometry)
        state = example.video.latents[: model.geometry.channels]
        timesteps = example.video.timesteps[-1:]
        assert_close(vars(model.family.condition(model, state, timesteps, conditions)), vars(example.video))

        denoiser = model.family.denoiser(load_module(model, "transformer", "fp32", _CPU))
        (negative,) = model.family.text_encoder(model, "fp32", _CPU).encode([_NEGATIVE])
        conditions = replace(conditions, negative_text=negative)
        guidance = Guidance(_GUIDANCE, _GUIDANCE)
        ours = sample_with_scheduler(
            model, lambda _, videos: denoiser(videos), conditions, guidance, fixture.noise, _STEPPING
        )
        assert_close(ours, self._sample_with_pipeline(fixture, self.load_pipeline(fixture.root / "model")), **_SAMPLED)

    def test_the_training_target_leads_that_sampler_to_the_clip(self, tmp_path_factory: Any) -> None:
        fixture = self._fixture(tmp_path_factory)
        model = fixture.model
        example = fixture.example()
        generated = slice(None), slice(example.given_frames, None)  # all channels of the frames that are not given
        noisy = example.video.latents[: model.geometry.channels]
        sigma = example.video.timesteps[-1] / 1000
        noise = noisy + (1 - sigma) * example.target
        conditions = row_conditions(fixture.row, model.geometry)
        end = sample_with_scheduler(model, lambda *_: [example.target], conditions, Guidance(1, 1), noise, _STEPPING)
        # The tolerance is wide because UniPC starts just below sigma 1.
        assert_close(end[generated], fixture.row["vae_latent"][generated], atol=0.02, rtol=0)

    def test_an_export_loads_in_the_pipeline_and_has_learned_its_clips(self, tmp_path_factory: Any) -> None:
        fixture = self._fixture(tmp_path_factory)
        export = fixture.train("full", max_train_steps=30, learning_rate=2e-3)
        assert fixture.loss(open_model(str(export), Cache())) < 0.95 * fixture.loss(fixture.model)
        ours = fixture.sampled(export)
        assert_close(ours, self._sample_with_pipeline(fixture, self.load_pipeline(export)), **_SAMPLED)

    def test_a_lora_loads_in_the_pipeline(self, tmp_path_factory: Any) -> None:
        fixture = self._fixture(tmp_path_factory)
        export = fixture.lora_export
        ours = fixture.sampled(export.with_name("export-3"))  # the snapshot of the last step
        assert (ours - fixture.sampled(fixture.root / "model", like=export)).abs().max() > 20 * _SAMPLED["atol"]
        assert_close(ours, self._sample_with_pipeline(fixture, self.load_pipeline(export)), **_SAMPLED)
        pipeline = self.load_pipeline(fixture.root / "model")
        pipeline.load_lora_weights(export, weight_name=DIFFUSERS_FILE)
        assert_close(ours, self._sample_with_pipeline(fixture, pipeline), **_SAMPLED)
        assert_close(ours, fixture.sampled(fixture.root / "model", like=export, lora=export / COMFYUI_FILE), **_SAMPLED)

    def _fixture(self, tmp_path_factory: Any) -> "_Fixture":
        """Return the fixture that all tests of this subclass share."""
        if type(self) not in self._fixtures:
            root = tmp_path_factory.mktemp("conformance")
            self.write_model(root / "model")
            self._fixtures[type(self)] = _Fixture(root, self.train_settings)
            _ = self._fixtures[type(self)].row  # builds the dataset
        return self._fixtures[type(self)]

    def _sample_with_pipeline(self, fixture: "_Fixture", pipeline: Any) -> Tensor:
        size = {"height": _SIDE, "width": _SIDE, "num_frames": len(fixture.frames)}
        texts = {"prompt": fixture.row["caption"], "negative_prompt": _NEGATIVE}
        options = {"num_inference_steps": _STEPS, "guidance_scale": _GUIDANCE, **size, **texts}
        return self.sampled(pipeline, fixture.frames, fixture.noise.clone(), FPS, **options)


@dataclass(frozen=True)
class _Fixture:
    """A small model, a dataset of one clip, and the runs and samples that the tests make from them."""

    root: Path
    train_settings: Mapping[str, Any]

    @cached_property
    def model(self) -> Model:
        return open_model(str(self.root / "model"), Cache())

    @cached_property
    def row(self) -> Row:
        geometry = self.model.geometry
        frames = 2 * geometry.temporal + 1
        clips = write_clips(str(self.root / "clips"), DEMO_SCENES[:1], frames)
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
        return noise_for(plan_cases(self._sampling, self.model)[0], self.model.geometry, self._sampling.seed)

    @cached_property
    def lora_export(self) -> Path:
        """The export of a LoRA whose alpha differs from its rank, which exposes a loader that ignores alpha."""
        return self.train("lora", max_train_steps=3, learning_rate=2e-2, lora_rank=2, lora_alpha=4, snapshot_steps=3)

    def example(self, seed: int = 0) -> Example:
        return self._data.objective.example(self.row, torch.Generator().manual_seed(seed), held_out=True)

    @torch.no_grad()
    def loss(self, model: Model) -> float:
        """Return the loss on the clip under noise that training has not seen, by diffusers' own forward pass."""
        transformer = load_module(model, "transformer", "fp32", _CPU)
        examples = list(map(self.example, range(8)))
        velocities = (model.family.stock_velocities(transformer, [example.video])[0] for example in examples)
        return float(sum(map(self._data.objective.loss, velocities, examples)))

    def train(self, name: str, **options: Any) -> Path:
        """Train in the folder `name`, and return the export."""
        return Path(train_model(self._train_settings(name, options)).export)

    def sampled(self, folder: Path, like: Path | None = None, lora: Path | None = None) -> Tensor:
        """Sample as `fvflow validate` does. The validation case comes from the export `like`, or else `folder`."""
        model = open_trained(str(folder), Cache())
        case = plan_cases(self._sampling, open_trained(str(like), Cache()) if like else model)[0]
        if lora:
            model = replace(model, loras=tuple(open_loras([str(lora)], Cache())))
        return Sampler(self._sampling, model, [case]).latents(case)

    @cached_property
    def _data(self) -> TrainingData:
        return TrainingData(self._train_settings("unused", {}), self.model)

    @cached_property
    def _sampling(self) -> ValidationSettings:
        paths = {"model_path": self.model.name, "data_path": self.root / "data", "output_dir": self.root / "unused"}
        guidance = {"num_inference_steps": _STEPS, "guidance_scale": _GUIDANCE, "negative_prompt": _NEGATIVE}
        return ValidationSettings.parse(paths | guidance | {"solver": "scheduler", "transformer_precision": "fp32"})

    def _train_settings(self, name: str, options: Mapping[str, Any]) -> TrainSettings:
        paths = {"model_path": self.model.name, "data_path": self.root / "data", "output_dir": self.root / name}
        return TrainSettings.parse(paths | {"wandb_mode": "disabled", **self.train_settings, **options})
