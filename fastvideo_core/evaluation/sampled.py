"""What decides a generated video: for people, and as a key."""

from typing import Any

from fastvideo_core.evaluation.cases import Case
from fastvideo_core.evaluation.settings import SamplingSettings
from fastvideo_core.files.fetch import content_digest
from fastvideo_core.keys import key_of
from fastvideo_core.models.model import Model

_VERSION = 1  # raise it when the same settings give another video


def described(settings: SamplingSettings, model: Model, case: Case) -> dict[str, Any]:
    """Return the settings of `fvflow generate` that give the video again."""
    guidance, window = settings.guidance_for(model), case.window
    return {
        "model_path": model.name,
        "lora": [":".join(filter(None, [each.name, f"{each.strength:g}", each.expert])) for each in model.loras],
        "prompt": case.caption,
        "image": case.first_frame and case.first_frame.file.url,
        **({"last_image": case.last_frame.file.url} if case.last_frame else {}),
        "seed": case.seed,
        "height": window.height,
        "width": window.width,
        "num_frames": window.frames,
        "fps": window.fps,
        "num_inference_steps": case.steps,
        "guidance_scale": guidance.scale,
        "guidance_scale_2": guidance.low_noise_scale if len(model.transformers) > 1 else None,
        "negative_prompt": settings.negative_for(model.family),
        **settings.model_dump(include={"transformer_precision", "text_encoder_precision"}),
    }


def key_of_video(settings: SamplingSettings, model: Model, weights: str, case: Case) -> str:
    """`weights` is the model's `weights_key`."""
    picture = case.first_frame and content_digest(case.first_frame.file, settings.cache)
    content = {"model_path": weights, "lora": None, "image": picture or (case.first_row and case.first_row.key)}
    content |= {"last_image": content_digest(case.last_frame.file, settings.cache)} if case.last_frame else {}
    return key_of(_VERSION, described(settings, model, case) | content, settings.vae_tiling)
