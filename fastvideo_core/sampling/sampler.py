"""Samples the latents of a video and decodes them to frames, for every command that generates videos."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fastvideo_core.errors import WorkError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.media.frames import Pixels, Sound
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.models.audio import split_audio
from fastvideo_core.models.defaults import resolve_precision
from fastvideo_core.models.denoiser import Denoiser, VelocityModel
from fastvideo_core.models.devices import default_device, is_out_of_memory, release_memory, without_tf32
from fastvideo_core.models.encoders import AudioCodec, Vae
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.loading import DTYPES, load_module
from fastvideo_core.models.lora.weights import apply_loras, read_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.velocities import SmallVelocities, load_velocity_model, small_layout
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.inputs import (
    ConditionEncoder,
    ControlReader,
    control_to_show,
    noise_for,
    read_clip,
    read_trajectory,
    student_random_for,
    with_audio_noise,
)
from fastvideo_core.sampling.loop import sample_with_scheduler
from fastvideo_core.sampling.metrics import MeasuredVideo
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.student import Denoisers, sample_student
from fastvideo_core.sampling.video_settings import SamplingSettings

log = logging.getLogger(__name__)

_PROMPTS_AT_ONCE = 64  # the text encoder and the transformer take turns on the device, so each batch costs a reload


class Sampler:
    """Samples the latents of `cases`, which are divided among `workers` workers. Each network loads on first use."""

    def __init__(self, settings: SamplingSettings, model: Model, cases: Sequence[Case], workers: int = 1) -> None:
        self._settings = settings
        self._model = model
        self._cases = cases
        self.device = default_device()
        self._precision = resolve_precision(settings.transformer_precision, on_cuda=self.device.type == "cuda")
        model.check_precision(self._precision)
        self.encoder = ConditionEncoder(model, self.device, settings.cache)
        self._audio_codec = model.family.audio_codec(model, self.device) if model.uses_audio else None
        self.racer = Racer(settings.variants, settings.cache, self.device)
        self._calls = sum(case.steps for case in cases) // workers
        self._videos = len(cases) // workers
        self._student = Student.of(model)
        self._embeddings = dict[str, Tensor]()  # of the current batch of prompts
        read_loras(model)  # only a check: refuses a LoRA that does not fit the model, before any weights load

    def has_weights_of(self, model: Model) -> bool:
        return self._has_base_of(model) and (model.loras, model.sparsity) == (self._model.loras, self._model.sparsity)

    def _has_base_of(self, model: Model) -> bool:
        return (model.name, model.uses_audio) == (self._model.name, self._model.uses_audio)

    def change_to(self, settings: SamplingSettings, model: Model) -> None:
        """Switch to a model with the same encoders and precision. If only the LoRAs differ, nothing is reloaded."""
        model.check_precision(self._precision)
        has_weights = self.has_weights_of(model)
        has_base = self._has_base_of(model)
        self._model = model
        self._student = Student.of(model)
        self._settings = settings
        if has_weights:
            return
        can_swap_loras = has_base and not self._student and "velocities" in vars(self)  # that is, already loaded
        if not (can_swap_loras and self.velocities.swap_loras(model)):
            self._unload()
            release_memory()

    def latents(self, case: Case, draft_steps: int | None = None) -> Tensor:
        """Return the video's latents, joined with those of its audio if the model uses audio."""
        noise = noise_for(case, self._model.geometry, self._settings.seed).to(self.device)
        settings = self._settings.with_options(case.options)
        if self._student:
            return self._sample_student(case, noise, settings.adjusted(self._student))
        guidance = settings.guidance_for(self._model)
        stepping = case.stepping(settings, self._model)
        text, negative = self._embeddings_for(case)
        velocities = self.velocities  # loaded outside inference mode, so that its LoRAs can be changed
        with torch.inference_mode(), without_tf32():
            conditions = self.encoder.conditions(case, text, negative if guidance.scale > 1 else None)
            conditions = with_audio_noise(conditions, case, self._model, self._settings.seed)
            return sample_with_scheduler(self._model, velocities, conditions, guidance, noise, stepping, draft_steps)

    def renderer(self) -> "VideoRenderer":
        return VideoRenderer(
            self._decoder,
            self._model.geometry,
            self._settings.cache,
            self.encoder.read_control,
            self._unload,
            self._audio_codec,
        )

    @cached_property
    def _decoder(self) -> Vae:
        return self.encoder.load_decoder(self._settings.variants, self._videos)

    @cached_property
    def velocities(self) -> VelocityModel:
        """The transformers. Prompts are encoded before they load, since the text encoder may not fit beside them."""
        if self._cases and not self._embeddings:
            self._embeddings_for(self._cases[0])
        tokens = max((case.tokens(self._model.geometry) for case in self._cases), default=0)
        base_precision = self._settings.base_precision
        return load_velocity_model(self._model, self._precision, self.racer, self._calls, tokens, base_precision)

    def _latent_shapes(self) -> set[tuple[int, int, int, int]]:
        return {case.latent_shape(self._model.geometry) for case in self._cases}

    def _sample_student(self, case: Case, noise: Tensor, student: Student) -> Tensor:
        text, _ = self._embeddings_for(case)
        model = self._model
        # The transformers are loaded first, since their memory plan leaves room for the image encoder.
        if len(model.transformers) > 1:  # the experts take turns on the device, as the teacher's do
            denoisers: Denoisers = {expert: partial(self.velocities, expert) for expert in model.transformers}
            computing: AbstractContextManager[object] = torch.inference_mode()
        else:
            denoisers = {"transformer": self._student_denoiser}
            computing = torch.autocast(self.device.type, DTYPES[self._precision], enabled=self._precision != "fp32")
        with without_tf32():
            conditions = self.encoder.conditions(case, text, None)
        random = student_random_for(case, model, self._settings.seed)
        with computing:
            return sample_student(model, denoisers, conditions, student, noise, random)

    def _unload(self) -> None:
        """Drop the transformers. The next case reloads them, since parking them on the CPU would take host memory."""
        for name in ("velocities", "_student_denoiser"):
            vars(self).pop(name, None)
        self.encoder.unload_image_encoder()  # or the next transformer's memory plan would count it twice

    def _embeddings_for(self, case: Case) -> tuple[Tensor, Tensor]:
        """Return the embeddings of the case's prompt and negative prompt. A miss encodes the next batch too."""
        prompt, negative = self._texts_of(case)
        if prompt not in self._embeddings or negative not in self._embeddings:
            pairs = list(dict.fromkeys(map(self._texts_of, [*self._cases, case])))
            first = pairs.index((prompt, negative))
            batch = (pairs[first:] + pairs[:first])[:_PROMPTS_AT_ONCE]  # wraps around, for the next model's cases
            if self._embeddings:  # a transformer may have been loaded since the last batch
                self._embeddings = {}
                self._unload()
                release_memory()
            with without_tf32():
                self._embeddings = self.encoder.texts(chain(*batch), self._settings.text_encoder_precision)
        return self._embeddings[prompt], self._embeddings[negative]

    def _texts_of(self, case: Case) -> tuple[str, str]:
        negative = case.options.negative_prompt
        return case.caption, self._settings.negative_prompt_for(self._model) if negative is None else negative

    @cached_property
    def _student_denoiser(self) -> Denoiser:
        model = self._model
        student = self._student
        shapes = self._latent_shapes()
        assert student
        tokens = max(map(model.geometry.tokens, shapes), default=0)
        most_cached = max((student.cached_tokens(shape, model.geometry) for shape in shapes), default=0)
        layout = small_layout(model, self._precision, self.device, tokens, most_cached, self._settings.base_precision)
        if layout:
            small = SmallVelocities(model, self._precision, self.device, layout, self._settings.cache)
            return small.denoiser("transformer")
        transformer = load_module(model, "transformer", self._precision, self.device)
        apply_loras(transformer, read_loras(model)["transformer"])
        return model.family.denoiser(transformer)


@dataclass(frozen=True)
class VideoRenderer:
    """Decodes latents to frames, and loads the reference that they are scored against."""

    vae: Vae
    geometry: Geometry
    cache: Cache
    read_control: ControlReader
    make_room: Callable[[], None] | None = None  # frees the device's other networks if decoding runs out of memory
    audio_codec: AudioCodec | None = None

    def render(self, case: Case, latents: Tensor, *, tiled: bool) -> tuple[MeasuredVideo, bool]:
        """Return the video with any reference, and whether it was decoded in tiles."""
        latents, audio = split_audio(latents, case.latent_shape(self.geometry))
        frames, tiled = self.decode(latents, tiled=tiled)
        reference = None
        reference_latents = None
        if case.rollout:
            reference_latents = read_trajectory(*case.rollout)[-1]
            reference = self.vae.decode(reference_latents, tiled=tiled)
        elif case.reference:
            reference = read_clip(case.reference, self.cache)
        control = control_to_show(case, self.vae, self.read_control, tiled=tiled)
        video = MeasuredVideo(
            frames=as_pixels(frames),
            caption=case.caption,
            fps=case.window.fps,
            generated=generated_frames(case, self.geometry),
            reference=None if reference is None else as_pixels(reference),
            control=None if control is None else as_pixels(control),
            latents=latents.float().numpy(),
            reference_latents=None if reference_latents is None else reference_latents.numpy(),
            sound=self.audio_codec.decode(audio) if self.audio_codec and audio is not None else None,
        )
        return video, tiled

    def decode(self, latents: Tensor, *, tiled: bool) -> tuple[Tensor, bool]:
        """Decode, and retry after running out of memory. First free memory; only then tile, which alters pixels."""
        make_room = self.make_room
        while True:
            try:
                return self.vae.decode(latents, tiled=tiled), tiled
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or (tiled and not make_room):
                    raise
            if make_room:  # outside the handler, whose traceback still holds the activations
                make_room()
                make_room = None
            else:
                log.warning("Decoding ran out of memory, so this video is decoded in tiles.")
                tiled = True
            release_memory()


def check_finite(case: Case, latents: Tensor) -> None:
    if not torch.isfinite(latents).all():
        raise WorkError(f"The model gave NaN or infinity for {case.caption[:60]!r}. Its training may have diverged.")


def generated_frames(case: Case, geometry: Geometry) -> slice:
    """Leave out a first and a last frame that the model was given."""
    last = case.window.frames - 1
    required = (source for condition in geometry.conditions.required for source in condition.sources)
    given = {source.frame for source in (*case.given_frames, *required)}
    if not last or not given:
        return slice(None)
    return slice(1 if 0 in given else 0, -1 if given & {-1, last} else None)


def write_beside_reference(location: str, video: MeasuredVideo) -> None:
    """Write an mp4 with the video on the left and its reference on the right."""
    assert video.reference is not None
    write_mp4(location, np.concatenate([video.frames, video.reference], axis=2), video.fps, video.sound)


def write_beside_control(location: str, video: MeasuredVideo) -> None:
    """Write an mp4 with, from the left, the video, its control and any reference."""
    assert video.control is not None
    panes = [pane for pane in (video.frames, video.control, video.reference) if pane is not None]
    write_mp4(location, np.concatenate(panes, axis=2), video.fps, video.sound)


def write_mp4(location: str, frames: Pixels, fps: float, sound: Sound | None = None) -> None:
    Storage(parent(location)).write(name_of(location), encode_mp4(frames, fps, sound=sound))
