"""A part is one model's output for one sample."""

from enum import StrEnum


class Part(StrEnum):
    """From the cheapest to the dearest."""

    IMAGE = "image"
    CLIP = "clip"
    TEXT = "text"
    CONDITION = "condition"
    LATENT = "latent"
    ROLLOUT = "rollout"


COLUMNS = {
    Part.IMAGE: ("pil_image",),
    Part.CLIP: ("clip_feature",),
    Part.TEXT: ("text_embedding",),
    Part.CONDITION: ("first_frame_latent", "image_condition_latents"),
    Part.LATENT: ("vae_latent",),
    Part.ROLLOUT: ("trajectory_latents",),
}
"""Where a part is stored. A schema has one of a part's columns."""

ENCODER = {Part.CLIP: "clip", Part.TEXT: "text", Part.CONDITION: "vae", Part.LATENT: "vae", Part.ROLLOUT: "rollout"}
"""The name under which a run counts the model that makes a part."""

PIXEL_PARTS = (Part.IMAGE, Part.CLIP, Part.CONDITION, Part.LATENT)


ENCODERS = ("vae", "text", "clip", "rollout")
