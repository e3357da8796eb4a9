"""The cache of generated videos. Each is stored under a hash of everything that decides it, and is sampled once.

A store is a folder with up to three files for each key: KEY.mp4, the latents in KEY.safetensors, and KEY.json with the
values of its metrics. A later metric is measured on the decoded latents, so it sees the same frames as the first did.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import BaseModel, ValidationError, model_validator
from safetensors.numpy import load, save

from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.errors import RequestError
from fastvideo_core.files.fetch import concurrently, content_digest
from fastvideo_core.files.locations import join, parent, redact_url
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.models.conditions import LAST_FRAME, SOURCES
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.controls import NOT_COMPUTED
from fastvideo_core.sampling.draft import DRAFT_VERSION
from fastvideo_core.sampling.metrics import METRICS, Latents, VideoFeature
from fastvideo_core.sampling.origins import rows_key
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_settings import SamplingSettings, ValidationSettings

Features = Mapping[str, VideoFeature]  # by name


@dataclass(frozen=True)
class VideoRequest:
    """One video that a command needs."""

    key: str  # from `key_of_video`; names the video's files in the store
    label: str  # for people, such as "step 500, prompt 2"
    settings: SamplingSettings
    model: Model
    case: Case
    reference_key: str | None = None  # the key of the reference that the video is scored against
    mp4: str | None = None  # where the mp4 belongs, if not in the store
    draft_steps: int | None = None  # the number of steps that a draft computes. None for a full video

    def as_draft(self, draft_steps: int) -> Self:
        """Request this full video's draft. It has a key of its own, so it never stands in for the full video."""
        return replace(self, key=key_of(self.key, "draft", DRAFT_VERSION, draft_steps), draft_steps=draft_steps)


class VideoRecord(BaseModel):
    """What KEY.json holds: how the video was made, and what has been computed from it."""

    seconds: float = 0  # of sampling, without decoding
    device: str = ""
    variants: dict[str, str] = {}
    tiled: bool = False  # whether it was decoded in tiles
    values: dict[str, Any] = {}  # by NAME:VERSION, followed by the reference's key if the value depends on that

    @model_validator(mode="before")
    @classmethod
    def _upgrade_old_record(cls, stored: Any) -> Any:
        """Release 0.2.0 stored its values at the top level, without versions."""
        if not isinstance(stored, dict) or "values" in stored:
            return stored
        values = {f"{name}:1": [stored[name]] for name in ("detail", "motion") if name in stored}
        values |= {f"{name}:1": stored[name] for name in ("outline", "preview") if name in stored}
        if "outline" in stored:  # 0.2.0 had one name for both kinds of outline, so offer the value under both
            values["outline_without_first_frame:1"] = stored["outline"]
        return stored | {"values": values}


def read_video_record(storage: Storage, key: str) -> VideoRecord | None:
    """Read a video's record. A damaged record counts as absent, so that it is made again."""
    try:
        return VideoRecord.model_validate_json(storage.read(f"{key}.json"))
    except (FileNotFoundError, ValidationError):
        return None


@dataclass(frozen=True)
class VideoStore:
    """A folder of generated videos, and the features that one command needs of each video."""

    root: str
    required: Features  # those that the command's own result needs
    user_metrics: Features  # those that --metrics asks for
    needs_latents: bool = False  # whether the command reads the stored latents

    @classmethod
    def of(
        cls, settings: SamplingSettings, default_root: str, required: Features, *, has_references: bool = False
    ) -> "VideoStore":
        user_metrics = {name: METRICS.load(name) for name in settings.metrics}
        for name, metric in user_metrics.items():
            if metric.needs_reference and not has_references:
                raise RequestError(
                    f"The metric '{name}' needs references to compare with. Leave it out, or use `fvflow validate` "
                    "on rows that have a video_path."
                )
        return cls(settings.video_store or default_root, required, user_metrics)

    @property
    def storage(self) -> Storage:
        return Storage(self.root)

    def mp4(self, request: VideoRequest) -> str:
        return request.mp4 or join(self.root, f"{request.key}.mp4")

    def mp4_beside_reference(self, request: VideoRequest) -> str | None:
        return request.reference_key and join(self.root, f"{request.key}-beside-{request.reference_key}.mp4")

    def mp4_beside_control(self, request: VideoRequest) -> str | None:
        """Return the location of the mp4 that shows a video beside its control, and beside any reference too."""
        if not request.case.has_control:
            return None
        stem = (self.mp4_beside_reference(request) or self.mp4(request)).removesuffix(".mp4")
        return f"{stem}-beside-control.mp4"

    def record(self, request: VideoRequest) -> VideoRecord | None:
        return read_video_record(self.storage, request.key)

    def write_record(self, request: VideoRequest, record: VideoRecord) -> None:
        self.storage.write(f"{request.key}.json", record.model_dump_json().encode())

    def has_latents(self, request: VideoRequest) -> bool:
        return self.storage.size(f"{request.key}.safetensors") is not None

    def keys_with_latents(self) -> set[str]:
        names = self.storage.children()
        return {name.removesuffix(".safetensors") for name in names if name.endswith(".safetensors")}

    def latents(self, request: VideoRequest) -> Latents:
        stored = load(self.storage.read(f"{request.key}.safetensors"))["latents"]
        return stored.astype("float32")  # release 0.2.0 stored float16

    def write_latents(self, request: VideoRequest, latents: Latents, audio: Latents | None = None) -> None:
        tensors = {"latents": latents} if audio is None else {"latents": latents, "audio": audio}
        self.storage.write(f"{request.key}.safetensors", save(tensors))

    def audio_latents(self, request: VideoRequest) -> Latents | None:
        return load(self.storage.read(f"{request.key}.safetensors")).get("audio") if request.model.uses_audio else None

    def values(self, request: VideoRequest, record: VideoRecord | None) -> dict[str, Any]:
        """Return the stored values of the required features and the user's metrics, by name."""
        stored = record.values if record else {}
        return {name: stored[key] for name, key in self._value_keys(request).items() if key in stored}

    def missing_values(self, request: VideoRequest, record: VideoRecord | None) -> dict[str, str]:
        """Return the features that are still to be computed: by name, each one's key in `record.values`."""
        stored = record.values if record else {}
        return {name: key for name, key in self._value_keys(request).items() if key not in stored}

    def incomplete(self, requests: Sequence[VideoRequest]) -> list[VideoRequest]:
        """Return the requests that lack a file or a value. Each folder is listed once."""
        folders = {self.root, *(parent(request.mp4) for request in requests if request.mp4)}
        files = {join(folder, name) for folder in folders for name in Storage(folder).children()}

        def is_complete(request: VideoRequest) -> bool:
            needed = [self.mp4(request), self.mp4_beside_reference(request), self.mp4_beside_control(request)]
            if self.needs_latents:
                needed.append(join(self.root, f"{request.key}.safetensors"))
            if not files.issuperset(filter(None, needed)):
                return False
            return not self._value_keys(request) or not self.missing_values(request, self.record(request))

        completeness = concurrently(is_complete, requests)
        return [request for request, is_done in zip(requests, completeness, strict=True) if not is_done]

    def _value_keys(self, request: VideoRequest) -> dict[str, str]:
        """Map the name of each feature that applies to the request to its key in `VideoRecord.values`."""
        keys = {}
        for name, feature in {**self.required, **self.user_metrics}.items():
            if not feature.needs_reference:
                keys[name] = f"{name}:{feature.version}"
            elif request.reference_key:
                keys[name] = f"{name}:{feature.version}:{request.reference_key}"
        return keys


def reproduction_settings(settings: SamplingSettings, model: Model, case: Case) -> dict[str, Any]:
    """Return the settings with which `fvflow generate` reproduces the video. URLs lose their query string."""
    loras = [lora.as_argument for lora in model.loras]
    description: dict[str, Any] = {"model_path": redact_url(model.name), "lora": loras, "prompt": case.caption}
    description["image"] = None
    for source, clip in case.sources.items():
        if source in SOURCES:
            description[source.setting] = redact_url(clip.file.url)
        else:
            description.setdefault("keyframe", []).append(f"{redact_url(clip.file.url)}:{source.frame}")
    if case.control:
        description["control"] = redact_url(case.control.clip.file.url)
        description["compute_control"] = case.control.format.computed or NOT_COMPUTED
    description |= _sampling_fields(settings, model, case)
    if Student.of(model):
        description["guidance_scale"] = 1.0
    elif settings.solver:
        description["solver"] = settings.solver
    if model.requested_sparsity is not None:
        description["VSA_sparsity"] = model.requested_sparsity
    if model.family.audio_components:
        description["with_audio"] = model.uses_audio
    if "sigmas" in description:
        description["num_inference_steps"] = None  # the two are refused together
    return description


def key_of_video(settings: SamplingSettings, model: Model, weights_hash: str, case: Case) -> str:
    """Hash everything that decides the video. `weights_hash` is `model.weights_key()`, computed once by the caller."""
    content: dict[str, Any] = {"model_path": weights_hash, "lora": None, "prompt": case.caption}
    content["image"] = case.first_row.key if case.first_row else None
    content |= {source.setting: content_digest(clip.file, settings.cache) for source, clip in case.sources.items()}
    if LAST_FRAME in case.row_frames and model.geometry.conditions.takes_keyframes:
        content["row_frames"] = [source.frame for source in case.row_frames]
    if content["image"] and model.family.has_own_image_resizing(model):
        content["image_resizing"] = "makers"  # the model authors' resizing. Changing this text would change the keys
    if case.control:
        content["control"] = case.control.key(settings.cache)
    if case.control_row:
        content["control"] = case.control_row.key
    content |= _sampling_fields(settings, model, case)
    content |= _validation_key_fields(settings, case)
    for name in ("prompt", "negative_prompt"):
        content[name] = model.family.cleaned(content[name])
    return key_of(model.family.sampling_version, content, settings.vae_tiling)


def key_of_reference(settings: SamplingSettings, case: Case) -> str | None:
    """Hash the frames that the case's video is scored against, if it has a reference."""
    if case.rollout:
        dataset, position = case.rollout
        return key_of(rows_key(dataset, read_manifest(Storage(dataset)).version), position)
    if case.reference:
        return replace(case.reference, digest=content_digest(case.reference.file, settings.cache)).pixels_key
    return None


def _validation_key_fields(settings: SamplingSettings, case: Case) -> dict[str, Any]:
    """Return the extra key fields of a validation's video. Other videos have none, so their keys stay as released."""
    content: dict[str, Any] = {}
    if case.seed is None:
        content["noise"] = [settings.seed, case.caption]
    if case.rollout:
        content["rollout"] = key_of_reference(settings, case)
    window = case.window
    if case.sources and (window.start_seconds or window.crop):
        content["image_window"] = [window.start_seconds, window.crop]
    is_validation = isinstance(settings, ValidationSettings)
    if case.sources and window.corrections and (is_validation or case.seed is None):
        content["image_corrections"] = window.corrections
    for source, clip in case.sources.items():
        if is_validation and source.frame and clip.window.corrections:
            content[f"{source.setting}_corrections"] = clip.window.corrections
    if is_validation and settings.variants:  # a user who names a kernel wants that kernel's score
        content["variants"] = settings.variants
    return content


def _sampling_fields(settings: SamplingSettings, model: Model, case: Case) -> dict[str, Any]:
    settings = settings.with_options(case.options)
    guidance = settings.guidance_for(model)
    if Student.of(model):
        solving: dict[str, Any] = {"flow_shift": settings.flow_shift, "sigmas": list(settings.sigmas)}
    else:
        stepping = case.stepping(settings, model)
        solver = None if stepping.solver == "scheduler" else stepping.solver  # left out, as in release 0.2.0's keys
        solving = {"solver": solver, "flow_shift": stepping.flow_shift, "sigmas": list(stepping.sigmas)}
    return {
        "seed": case.seed,
        "height": case.window.height,
        "width": case.window.width,
        "num_frames": case.window.frames,
        "fps": case.window.fps,
        "num_inference_steps": case.steps,
        "guidance_scale": guidance.scale,
        "guidance_scale_2": guidance.low_noise_scale if len(model.transformers) > 1 else None,
        **{name: value for name, value in solving.items() if value},
        "negative_prompt": settings.negative_prompt_for(model),
        **settings.model_dump(include={"transformer_precision", "text_encoder_precision"}),
        **settings.model_dump(include={"base_precision"}, exclude_none=True),
    }
