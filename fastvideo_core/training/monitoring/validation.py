"""Generating and scoring validation videos during training. Separate random generators keep training unaffected."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fastvideo_core.files.locations import join
from fastvideo_core.keys import key_of
from fastvideo_core.media.frames import Pixels
from fastvideo_core.models.checked_vae import load_vae
from fastvideo_core.models.denoiser import Denoiser, DenoiserInput
from fastvideo_core.models.devices import release_memory
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.lora.files import DIFFUSERS_FILE, lora_identity, open_loras
from fastvideo_core.models.lora.weights import read_loras
from fastvideo_core.models.model import Model
from fastvideo_core.process.scratch import ScratchFolder
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.draft import psnr_of
from fastvideo_core.sampling.draft_requests import key_of_kind
from fastvideo_core.sampling.inputs import control_reader, student_random_for
from fastvideo_core.sampling.loop import sample_with_scheduler
from fastvideo_core.sampling.metrics import REFERENCE_METRICS
from fastvideo_core.sampling.record import SamplingRecord
from fastvideo_core.sampling.results import VideoResult, gate_videos
from fastvideo_core.sampling.sampler import (
    VideoRenderer,
    check_finite,
    write_beside_control,
    write_beside_reference,
    write_mp4,
)
from fastvideo_core.sampling.side_loras import add_side_loras
from fastvideo_core.sampling.student import sample_student
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.experts import partner_run
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.method import HIGH_STUDENT
from fastvideo_core.training.monitoring.drafts import RunMeasurement, latest_measurements, measurements_at
from fastvideo_core.training.monitoring.extra_loras import open_extra_loras
from fastvideo_core.training.monitoring.prompts import EncodedCase, prepare_prompts, validation_settings
from fastvideo_core.training.monitoring.tracking import Tracker
from fastvideo_core.training.network import sharding
from fastvideo_core.training.network.lora import InitialLora
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import EXPORT, VALIDATION, RunFolder
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import Trainer

ExpertLoader = Callable[[World, MemoryPlan], Denoiser]


class _Video(NamedTuple):
    prompt: int  # an index into the validator's prompts
    draft_steps: int | None = None


_Sampled = dict[_Video, Tensor]  # the latents of one validation


class TrainingValidator:
    """Generates and scores the validation videos. All ranks sample; only rank 0 loads encoders and the VAE."""

    def __init__(self, settings: TrainSettings, data: TrainingData, model: Model, world: World) -> None:
        self._settings = settings
        self._model = model
        self._world = world
        self._student = data.objective.student
        self._folder = RunFolder(settings.output_dir)
        self._video_settings = validation_settings(settings, data)
        self._extra_loras = world.once(lambda: open_extra_loras(settings, model))
        self._prompts = world.once(lambda: prepare_prompts(settings, data, model, world.device, self._extra_loras))
        self._other_expert = world.once(lambda: find_other_expert(settings, model))
        self.seconds = 0.0  # that the latest validation took

    def run(self, step: int, trainer: Trainer, tracker: Tracker | None) -> None:
        """Generate and score the videos of a step, unless its scores file exists. Every rank calls this."""
        world = self._world
        scores_file = f"{VALIDATION}/step_{step}.json"
        if world.once(lambda: self._folder.storage.size(scores_file)):
            return
        started = time.perf_counter()
        sampled = _Sampled()
        videos = [_Video(index) for index in range(len(self._prompts))]
        drafts = {}
        if self._settings.validation_draft:
            cases = [prompt.case for prompt in self._prompts]
            kinds = [key_of_kind(self._video_settings, self._model, case) for case in cases]
            if self._extra_loras:  # a resumed run may have other ones, and must then measure again
                kinds = [key_of(kind, list(map(lora_identity, self._extra_loras))) for kind in kinds]
            latest = world.once(lambda: latest_measurements(self._folder, step))
            lowest_psnr = partial(self._lowest_psnr, trainer, sampled)
            drafts = measurements_at(step, kinds, [case.steps for case in cases], latest, lowest_psnr)
            videos = [_Video(index, drafts[kind].draft_steps) for index, kind in enumerate(kinds)]
        self._sample_missing(trainer, sampled, videos)
        results = {video: sampled[video] for video in videos}
        world.once(lambda: self._publish(step, scores_file, results, drafts, tracker))
        release_memory()
        self.seconds = time.perf_counter() - started

    def _lowest_psnr(self, trainer: Trainer, sampled: _Sampled, prompts: Sequence[int], draft_steps: int) -> float:
        """Compare the prompts' drafts with their full videos. Rank 0 decodes them, and every rank gets its result."""
        pairs = [(_Video(index, draft_steps), _Video(index)) for index in prompts]
        self._sample_missing(trainer, sampled, [video for pair in pairs for video in pair])

        def compare() -> float:
            renderer = self._renderer()

            def frames_of(video: _Video) -> Pixels:
                case = self._prompts[video.prompt].case
                check_finite(case, sampled[video])
                rendered, _ = renderer.render(case, sampled[video], tiled=self._video_settings.vae_tiling)
                return rendered.frames[rendered.generated]

            return min(psnr_of(frames_of(draft), frames_of(full)) for draft, full in pairs)

        psnr = self._world.once(compare)
        release_memory()
        return psnr

    def _sample_missing(self, trainer: Trainer, sampled: _Sampled, videos: Iterable[_Video]) -> None:
        """Add the videos that `sampled` lacks, on every rank."""
        missing = [video for video in videos if video not in sampled]
        if not missing:
            return
        with trainer.optimiser.averaged(), sharding.autocast(self._settings, self._world.device):
            rank_results = self._sample_rank_share(trainer, missing)
        release_memory()
        for share in self._world.gather(rank_results):
            sampled.update(share)

    def _sample_rank_share(self, trainer: Trainer, videos: Sequence[_Video]) -> _Sampled:
        """Sample this rank's videos. They are grouped so that sharded ranks make equally many passes in each round."""
        world = self._world
        if HIGH_STUDENT in trainer.networks:
            experts = {self._model.transformers[0]: trainer.networks[HIGH_STUDENT]}
        else:  # the expert that is not trained is loaded only for this validation
            plan = trainer.plan.for_other_expert(len(trainer.denoiser.blocks))
            experts = {component: load(world, plan) for component, load in self._other_expert.items()}
        experts[self._settings.transformer_of(self._model)] = trainer.denoiser
        groups = defaultdict(list)
        results = {}
        for video in videos:
            prompt = self._prompts[video.prompt]
            case = prompt.case
            is_guided = prompt.conditions.negative_text is not None
            stepping = case.stepping(self._video_settings, self._model)
            groups[stepping, case.window.frames, is_guided, video.draft_steps].append(video)
        with self._extra_loras_on(experts):
            for group in groups.values():
                for first in range(0, len(group), world.data_size):
                    video = group[min(first + world.data_rank, len(group) - 1)]  # spare ranks repeat the last prompt
                    results[video] = self._sample(self._prompts[video.prompt], experts, video.draft_steps).cpu()
        return results if world.rank % world.sequence_size == 0 else {}  # one rank of each sequence group reports

    @contextmanager
    def _extra_loras_on(self, experts: Mapping[str, Denoiser]) -> Iterator[None]:
        """Add the LoRAs of --validation-lora. They are read anew each time, so that they take no memory in training."""
        loras = read_loras(replace(self._model, loras=self._extra_loras))
        dtype = sharding.compute_dtype(self._settings, self._world.device)
        with ExitStack() as undo:
            for component, denoiser in experts.items():
                undo.enter_context(add_side_loras(denoiser, loras.pop(component), dtype))
            yield

    def _sample(self, prompt: EncodedCase, experts: dict[str, Denoiser], draft_steps: int | None) -> Tensor:
        model = self._model
        noise = prompt.noise.to(self._world.device)
        settings = self._video_settings.with_options(prompt.case.options)
        if self._student:
            student = settings.adjusted(self._student)
            random = student_random_for(prompt.case, model, settings.seed)
            return sample_student(model, experts, prompt.conditions, student, noise, random)

        def velocities(expert: str, videos: Sequence[DenoiserInput]) -> list[Tensor]:
            return [experts[expert]([video])[0] for video in videos]

        guidance = settings.guidance_for(model)
        stepping = prompt.case.stepping(settings, model)
        return sample_with_scheduler(model, velocities, prompt.conditions, guidance, noise, stepping, draft_steps)

    def _renderer(self) -> VideoRenderer:
        model = self._model
        vae = load_vae(model, "auto", self._world.device, self._video_settings.cache)
        audio_codec = model.family.audio_codec(model, self._world.device) if model.uses_audio else None
        cache = self._video_settings.cache
        return VideoRenderer(vae, model.geometry, cache, control_reader(cache), audio_codec=audio_codec)

    def _publish(
        self,
        step: int,
        scores_file: str,
        results: _Sampled,
        drafts: Mapping[str, RunMeasurement],
        tracker: Tracker | None,
    ) -> None:
        """Decode, score and store the videos of a step. Only rank 0 calls this."""
        assert tracker
        model = self._model
        renderer = self._renderer()
        videos = []
        copies = defaultdict[int, list[tuple[Path, str]]](list)
        with ScratchFolder() as scratch:
            for video, latents in results.items():
                case = self._prompts[video.prompt].case
                name = f"validation_step_{step}_inference_steps_{case.steps}_video_{case.number}"
                caption = case.caption
                labels: dict[str, Any] = {"sampling": self._sampling_record(self._prompts[video.prompt])}
                if video.draft_steps:
                    name += "_draft"
                    caption = f"(draft) {caption}"
                    labels["draft"] = True
                videos.append(self._score(renderer, name, case, latents).model_copy(update=labels))
                copy = scratch / f"{name}.mp4"  # W&B gets the generated video alone, and never the user's footage
                copy.write_bytes(self._folder.storage.read(f"{VALIDATION}/{copy.name}"))
                copies[case.steps].append((copy, caption))
            solver = None if self._student else self._video_settings.solver_for(model)
            summary = {"step": step, "solver": solver, **gate_videos(videos, None).model_dump()}
            if self._extra_loras:
                summary["lora"] = [lora.as_argument for lora in self._extra_loras]
            if drafts:
                summary["drafts"] = {kind: measurement.model_dump() for kind, measurement in drafts.items()}
            tracker.log_validation(step, copies, summary["ssim_mean"])
        self._folder.write_json(scores_file, summary)

    def _sampling_record(self, prompt: EncodedCase) -> SamplingRecord:
        partner = partner_run(self._settings)
        other_expert = partner.export_metadata(EXPORT) if partner else None
        return SamplingRecord.of(
            self._video_settings,
            self._model,
            prompt.case,
            self._student,
            has_stored_image=bool(prompt.conditions.tensors),
            extra_loras=self._extra_loras,
            snapshots=[other_expert] if other_expert else [],
        )

    def _score(self, renderer: VideoRenderer, name: str, case: Case, latents: Tensor) -> VideoResult:
        check_finite(case, latents)
        video, tiled = renderer.render(case, latents, tiled=self._video_settings.vae_tiling)
        files = {"video": join(self._video_settings.output_dir, f"{name}.mp4")}
        write_mp4(files["video"], video.frames, video.fps, video.sound)
        if video.control is not None:
            files["beside_control"] = join(self._video_settings.output_dir, f"{name}_beside_control.mp4")
            write_beside_control(files["beside_control"], video)
        values = {}
        if video.reference is not None:
            files["beside_reference"] = join(self._video_settings.output_dir, f"{name}_beside_reference.mp4")
            write_beside_reference(files["beside_reference"], video)
            values = {metric: feature.compute(video) for metric, feature in REFERENCE_METRICS.items()}
        return VideoResult.of(case, values, **files, tiled=tiled, inference_steps=case.steps)


def find_other_expert(settings: TrainSettings, model: Model) -> dict[str, ExpertLoader]:
    """Find the expert that is not trained, if any: in the partner run's export, or in the model and --init-lora."""
    if len(model.transformers) < 2:
        return {}
    index = 1 if settings.expert == EXPERTS[0] else 0
    component = model.transformers[index]
    loras = settings.init_lora
    folder = partner_run(settings)
    if folder and folder.export_metadata(EXPORT):
        if not folder.storage.size(f"{EXPORT}/{DIFFUSERS_FILE}"):  # no LoRA file, so all its weights were trained
            trained = open_model(folder.location(EXPORT), settings.cache)
            return {component: partial(sharding.load, settings, trained, component, role="frozen")}
        loras = (f"{folder.location(f'{EXPORT}/{DIFFUSERS_FILE}')}:{EXPERTS[index]}",)
    if not any(component in lora.components(model.transformers) for lora in open_loras(loras, settings.cache)):
        return {component: partial(sharding.load, settings, model, component, role="frozen")}
    shape_from_files = {"lora_rank": 0, "lora_alpha": None, "lora_layers": ()}
    with_loras = settings.model_copy(update={"lora_training": True, "init_lora": loras} | shape_from_files)
    lora = InitialLora.of(with_loras, model, component)
    # It is not loaded as frozen, since only a network that could be trained is built with LoRA layers.
    return {component: partial(sharding.load, lora.settings, model, component, start=lora)}
