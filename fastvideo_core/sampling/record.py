"""How a video was sampled. `compare` and training store this with each video, and `fvflow export` passes it on."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal, Self

from pydantic import BaseModel

from fastvideo_core.files.locations import redact_url
from fastvideo_core.inputs.samples.sample import Clip
from fastvideo_core.media.probe import Window
from fastvideo_core.models.defaults import SamplingSolver
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.lora.experts import Expert
from fastvideo_core.models.lora.files import LoraFile
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_settings import SamplingSettings

Source = Literal["user", "dataset"]

_ORIGINS_OF_OWN_PROMPTS = ("your prompt", "a prompt of the run", Case.origin)


def snapshot_keys(snapshots: Iterable[ExportMetadata]) -> tuple[str, ...]:
    """Identify the weights that a video was sampled with. A step that is trained anew gets another key."""
    return tuple(f"{metadata.steps}:{metadata.weights_checksum}" for metadata in snapshots)


class ExtraLora(BaseModel, frozen=True):
    """A LoRA that was applied besides the run's own."""

    name: str  # as `LoraFile.name`, so it may be a path
    strength: float
    expert: Expert | None  # None if it changed every transformer


class SamplingRecord(BaseModel, frozen=True):
    prompt: str
    prompt_source: Source
    image_source: Source | None  # of the first frame and the keyframes that the model was given, if any
    keyframes: tuple[int, ...] = ()  # the later frames that the model was given pictures of. -1 is the last
    has_only_keyframes: bool = False  # whether it was given no first frame besides
    control_source: Source | None = None  # of an in-context LoRA's control
    negative_prompt: str
    seed: int | None  # None if the noise was derived from the prompt
    width: int
    height: int
    frames: int
    fps: float
    solver: SamplingSolver | Literal["student"]
    steps: int
    flow_shift: float | None  # None if `sigmas` are given
    sigmas: tuple[float, ...] = ()
    guidance: float
    low_noise_guidance: float
    extra_loras: tuple[ExtraLora, ...] = ()
    snapshots: tuple[str, ...] = ()  # as `snapshot_keys` gives them. Training leaves out the expert that it trains

    @property
    def shows_dataset(self) -> bool:
        """Whether the video was made to resemble footage of the dataset."""
        return "dataset" in (self.image_source, self.control_source)

    @property
    def window(self) -> Window:
        return Window(0, self.frames, self.height, self.width, self.fps)

    @classmethod
    def of(
        cls,
        settings: SamplingSettings,
        model: Model,
        case: Case,
        student: Student | None,
        *,
        has_stored_image: bool = False,
        extra_loras: Sequence[LoraFile] = (),
        snapshots: Sequence[ExportMetadata] = (),
    ) -> Self:
        """`has_stored_image` means that a first frame came from a validation parquet, so that the case lacks it."""
        settings = settings.with_options(case.options)
        window = case.window
        guidance = settings.guidance_for(model)
        stepping = case.stepping(settings, model)
        shift = stepping.flow_shift or model.family.flow_shift(model, window.height, window.width)

        is_from_clip = bool(case.reference or case.rollout or case.first_row or case.control_row)
        source: Source = "user" if case.origin in _ORIGINS_OF_OWN_PROMPTS and not is_from_clip else "dataset"

        def source_of(clips: Collection[Clip]) -> Source:
            """Any video may be training footage, and so may what only a parquet holds."""
            are_pictures = clips and all(clip.probe.is_image for clip in clips)
            return "user" if are_pictures and source == "user" else "dataset"

        keyframes = tuple(given.frame for given in case.given_frames if given.frame)
        record = cls(
            prompt=case.caption,
            prompt_source=source,
            control_source=source_of([case.control.clip] if case.control else []) if case.has_control else None,
            image_source=source_of(case.sources.values()) if case.given_frames or has_stored_image else None,
            keyframes=keyframes,
            has_only_keyframes=len(keyframes) == len(case.given_frames) > 0,
            negative_prompt=settings.negative_prompt_for(model),
            seed=case.seed,
            width=window.width,
            height=window.height,
            frames=window.frames,
            fps=window.fps,
            solver=stepping.solver,
            steps=stepping.steps,
            flow_shift=None if stepping.sigmas else shift,
            sigmas=stepping.sigmas,
            guidance=guidance.scale,
            low_noise_guidance=guidance.low_noise_scale,
            extra_loras=tuple(
                ExtraLora(name=redact_url(lora.name), strength=lora.strength, expert=lora.expert)
                for lora in extra_loras
                if lora.strength
            ),
            snapshots=snapshot_keys(snapshots),
        )
        return record._of_student(settings.adjusted(student)) if student else record

    def _of_student(self, student: Student) -> Self:
        steps = len(student.timesteps)
        is_even = all(abs(time - 1000 * (1 - step / steps)) < 1 for step, time in enumerate(student.timesteps))
        fields = {
            "solver": "student",
            "steps": steps,
            "flow_shift": student.flow_shift if is_even else None,
            "sigmas": () if is_even else tuple(student.sigmas),
            "guidance": 1.0,
            "low_noise_guidance": 1.0,
            "negative_prompt": "",
        }
        return self.model_copy(update=fields)
