"""What decides a generated video: for people, and as a key."""

from typing import Any

from fastvideo_core.evaluation.cases import Case
from fastvideo_core.evaluation.settings import SamplingSettings
from fastvideo_core.files.fetch import content_digest
from fastvideo_core.files.locations import redact_url
from fastvideo_core.keys import key_of
from fastvideo_core.models.model import Model
from fastvideo_core.rollout.schedule import Student

_VERSION = 1  # raise it when the same settings give another video


def described(settings: SamplingSettings, model: Model, case: Case) -> dict[str, Any]:
    """Return the settings of `fvflow generate` that give the video again. A URL's query is left out of them."""
    loras = [each.as_argument for each in model.loras]
    description: dict[str, Any] = {"model_path": redact_url(model.name), "lora": loras, "prompt": case.caption}
    description["image"] = redact_url(case.first_frame.file.url) if case.first_frame else None
    if case.last_frame:
        description["last_image"] = redact_url(case.last_frame.file.url)
    description |= _sampling(settings, model, case)
    if Student.of(model):
        description["guidance_scale"] = 1.0
    return description


def key_of_video(settings: SamplingSettings, model: Model, weights: str, case: Case) -> str:
    """`weights` is the model's `weights_key`."""
    picture = case.first_frame and content_digest(case.first_frame.file, settings.cache)
    content: dict[str, Any] = {"model_path": weights, "lora": None, "prompt": case.caption}
    content["image"] = picture or (case.first_row.key if case.first_row else None)
    if case.last_frame:
        content["last_image"] = content_digest(case.last_frame.file, settings.cache)
    return key_of(_VERSION, content | _sampling(settings, model, case), settings.vae_tiling)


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
        **({"flow_shift": settings.flow_shift} if settings.flow_shift else {}),
        "negative_prompt": settings.negative_for(model.family),
        **settings.model_dump(include={"transformer_precision", "text_encoder_precision"}),
    }
