"""What decides a generated video: for people, and as a key."""

from dataclasses import replace
from typing import Any

from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.files.fetch import content_digest
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.origins import rows_key
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_settings import SamplingSettings


def described(settings: SamplingSettings, model: Model, case: Case) -> dict[str, Any]:
    """Return the settings of `fvflow generate` that give the video again. A URL's query is left out of them."""
    loras = [each.as_argument for each in model.loras]
    description: dict[str, Any] = {"model_path": redact_url(model.name), "lora": loras, "prompt": case.caption}
    description["image"] = None
    description |= {source.setting: redact_url(clip.file.url) for source, clip in case.sources.items()}
    description |= _sampling(settings, model, case)
    if Student.of(model):
        description["guidance_scale"] = 1.0
    elif settings.solver:
        description["solver"] = settings.solver
    if "sigmas" in description:
        description["num_inference_steps"] = None  # the two are refused together
    return description


def key_of_video(settings: SamplingSettings, model: Model, weights: str, case: Case) -> str:
    """`weights` is the model's `weights_key`."""
    content: dict[str, Any] = {"model_path": weights, "lora": None, "prompt": case.caption}
    content["image"] = case.first_row.key if case.first_row else None
    content |= {source.setting: content_digest(clip.file, settings.cache) for source, clip in case.sources.items()}
    if content["image"] and model.family.has_own_image_resizing(model):
        content["image_resizing"] = "makers"
    content |= _sampling(settings, model, case)
    content |= _of_validation_only(settings, case)
    for name in ("prompt", "negative_prompt"):
        content[name] = model.family.cleaned(content[name])
    return key_of(model.family.sampling_version, content, settings.vae_tiling)


def key_of_reference(settings: SamplingSettings, case: Case) -> str | None:
    """Key the frames that the case's video is compared with, if it has any."""
    if case.rollout:
        return _key_of_rollout(*case.rollout)
    if case.reference:
        return replace(case.reference, digest=content_digest(case.reference.file, settings.cache)).pixels_key
    return None


def _key_of_rollout(dataset: str, position: int) -> str:
    return key_of(rows_key(dataset, read_manifest(Storage(dataset)).version), position)


def _of_validation_only(settings: SamplingSettings, case: Case) -> dict[str, Any]:
    """Return what else decides a validation's video. It is empty for other videos, which keep their released keys."""
    content: dict[str, Any] = {}
    if case.seed is None:
        content["noise"] = [settings.seed, case.caption]
    if case.rollout:
        content["rollout"] = _key_of_rollout(*case.rollout)
    window = case.window
    if case.first_frame and (window.start_seconds or window.crop):
        content["image_window"] = [window.start_seconds, window.crop]
    return content


def _sampling(settings: SamplingSettings, model: Model, case: Case) -> dict[str, Any]:
    settings = settings.with_options(case.options)
    guidance = settings.guidance_for(model)
    return {
        "seed": case.seed,
        "height": case.window.height,
        "width": case.window.width,
        "num_frames": case.window.frames,
        "fps": case.window.fps,
        "num_inference_steps": case.steps,
        "guidance_scale": guidance.scale,
        "guidance_scale_2": guidance.low_noise_scale if len(model.transformers) > 1 else None,
        **_solver_and_levels(settings, model, case),
        "negative_prompt": settings.negative_prompt_for(model),
        **settings.model_dump(include={"transformer_precision", "text_encoder_precision"}),
    }


def _solver_and_levels(settings: SamplingSettings, model: Model, case: Case) -> dict[str, Any]:
    """Leave out the solver "scheduler": release 0.2.0 sampled every video with it, and did not name it."""
    if Student.of(model):
        found: dict[str, Any] = {"flow_shift": settings.flow_shift, "sigmas": list(settings.sigmas)}
    else:
        stepping = settings.stepping(model, case.steps, case.window.height, case.window.width)
        solver = None if stepping.solver == "scheduler" else stepping.solver
        found = {"solver": solver, "flow_shift": stepping.flow_shift, "sigmas": list(stepping.sigmas)}
    return {name: value for name, value in found.items() if value}
