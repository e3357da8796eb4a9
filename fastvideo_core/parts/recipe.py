"""How a sample becomes a row: which parts the row has, and the key of each.

A part's key covers everything that decides its value: the input bytes, the weights, the settings and RECIPE_VERSION.
It never covers the sample's id or name.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.families.wan.defaults import FORMAT_1, Defaults, defaults_of
from fastvideo_core.keys import key_of, seed_of
from fastvideo_core.models.geometry import TEXT_LENGTH, Geometry
from fastvideo_core.models.model import ENCODER_COMPONENTS, Model
from fastvideo_core.models.settings import Precision, resolve_precision
from fastvideo_core.parts.part import ENCODER, Part
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.records.schemas import SCHEMAS, Schema
from fastvideo_core.rollout.schedule import Schedule
from fastvideo_core.rollout.settings import Guidance
from fastvideo_core.samples.sample import Sample
from fastvideo_core.samples.windows import Framing

RECIPE_VERSION = 1  # raise it when the same inputs and settings give other tensors
BFLOAT16_SUFFIX = "-bf16"
_ROW_OVERHEAD_BYTES = 2500


@dataclass(frozen=True)
class Recipe:
    settings: DatasetSettings
    model: Model
    framing: Framing
    schema: Schema
    parts: tuple[Part, ...]
    weights: dict[str, str]  # each encoder's identity; empty until `identified`
    defaults: Defaults  # for the shift and guidance that the settings leave open
    on_cuda: bool = False  # decides the precisions that are `auto`

    @classmethod
    def for_task(cls, settings: DatasetSettings, model: Model, framing: Framing, *, has_clips: bool) -> "Recipe":
        geometry, task = model.geometry, settings.preprocess_task
        first_frame = [Part.CONDITION, Part.CLIP] if geometry.image_tokens else [Part.CONDITION]
        schema, parts = {
            "t2v": ("t2v", [Part.LATENT]),
            "i2v": ("i2v", [Part.LATENT, *first_frame]),
            "text_only": ("text_only", []),
            "ode_trajectory": (
                ("ode_trajectory", [Part.LATENT, *(first_frame if geometry.takes_first_frame else []), Part.ROLLOUT])
                if has_clips
                else ("ode_trajectory_text_only", [Part.ROLLOUT])
            ),
        }[task]
        if task == "ode_trajectory" and geometry.takes_first_frame and not has_clips:
            raise RequestError(f"{model.name} needs a first frame. Give videos as --input, or use a T2V teacher.")
        own, defaults = DatasetSettings.part_of(settings), defaults_of(model)
        own.guidance(defaults, len(model.transformers))  # refuses what does not suit the model
        return cls(own, model, framing, SCHEMAS[schema], (Part.TEXT, *parts), {}, defaults)

    def continuing(self, stored: Mapping[str, Any]) -> "Recipe":
        """With what the dataset of that `as_stored` has settled, wherever and by whichever release it is updated."""
        defaults = self.defaults
        if stored.get("weights", {}).get("rollout") == self.weights.get("rollout"):
            if stored.get("flow_shift") == FORMAT_1.sampling_shift:
                defaults = replace(defaults, sampling_shift=FORMAT_1.sampling_shift)
            if stored.get("guidance_scale") == FORMAT_1.guidance and "guidance_scale_2" not in stored:
                defaults = replace(defaults, guidance=FORMAT_1.guidance, low_noise_guidance=FORMAT_1.guidance)
        return replace(self, on_cuda=stored["on_cuda"], defaults=defaults)

    def for_validation(self) -> "Recipe":
        if Part.CONDITION not in self.parts:
            return replace(self, schema=SCHEMAS["t2v_validation"], parts=(Part.TEXT,))
        parts = (*(part for part in self.parts if part in (Part.TEXT, Part.CLIP)), Part.IMAGE)
        return replace(self, schema=SCHEMAS["i2v_validation"], parts=parts)

    @property
    def geometry(self) -> Geometry:
        return self.model.geometry

    @property
    def components(self) -> dict[str, list[str]]:
        """The model's components behind each encoder that the task uses."""
        known = ENCODER_COMPONENTS | {"rollout": self.model.transformers}
        return {ENCODER[part]: known[ENCODER[part]] for part in self.parts if part in ENCODER}

    def identified(self) -> "Recipe":
        """With the weights' identities, which takes reading the files that have not been hashed before."""
        return replace(self, weights={name: self.model.identity(*each) for name, each in self.components.items()})

    def precision(self, encoder: str) -> Precision:
        field = {"text": "text_encoder", "vae": "vae", "clip": "image_encoder", "rollout": "transformer"}[encoder]
        asked = getattr(self.settings, f"{field}_precision")
        return resolve_precision(asked, on_cuda=self.on_cuda, is_vae=encoder == "vae")

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.from_settings(self.settings, self.defaults.sampling_shift)

    @cached_property
    def guidance(self) -> Guidance:
        return self.settings.guidance(self.defaults, len(self.model.transformers))

    @property
    def _guidance_scales(self) -> dict[str, float]:
        """The second only where it differs, so that one scale has the same key however it is given."""
        first, second = self.guidance.scale, self.guidance.low_noise_scale
        return {"guidance_scale": first} | ({} if second == first else {"guidance_scale_2": second})

    @cached_property
    def as_stored(self) -> dict[str, Any]:
        """What is recorded in the manifest and in each parquet file."""
        settings, framing, geometry = self.settings, self.framing, self.geometry
        recorded: dict[str, Any] = {
            "recipe_version": RECIPE_VERSION,
            "schema": self.schema.name,
            "model": self.model.name,
            "weights": self.weights,
            "precision": {encoder: self.precision(encoder) for encoder in self.components},
            "on_cuda": self.on_cuda,
            "storage_dtype": settings.storage_dtype,
            "text_dim": geometry.text_dim,
            "latent_channels": geometry.channels,
            "spatial_compression": geometry.spatial,
            "seed": settings.seed,
        }
        if Part.LATENT in self.parts:
            recorded |= {"latents_normalized": settings.normalize_latents, "latent_sampling": settings.latent_sampling}
            recorded["vae_convolutions"] = settings.vae_convolutions
        if Part.ROLLOUT in self.parts:
            names = {"solver", "negative_prompt", "student_timesteps", "keep_states"}
            recorded |= settings.model_dump(mode="json", include=names) | self._guidance_scales
            recorded["flow_shift"] = settings.flow_shift or self.defaults.sampling_shift
            recorded["num_inference_steps"] = settings.rollout_steps
        return recorded | {
            "height": framing.height,
            "width": framing.width,
            "frames": framing.frames,
            "fps": framing.fps,
        }

    @cached_property
    def _bases(self) -> dict[Part, str]:
        """What a part's key has in common across samples."""
        settings, geometry = self.settings, self.geometry
        bases = {}
        for part in self.parts:
            encoder = ENCODER.get(part)
            decisive: list[Any] = [self.weights[encoder], self.precision(encoder)] if encoder else []
            if part is Part.LATENT:
                decisive += [settings.normalize_latents, settings.latent_sampling]
            if part is Part.ROLLOUT:
                boundary = self.model.index.get("boundary_ratio")
                decisive += [
                    self.schedule.sigmas,
                    self.schedule.kept,
                    self.schedule.solver,
                    *self._guidance_scales.values(),
                    boundary,
                    geometry.patch,
                ]
            bases[part] = key_of(RECIPE_VERSION, part, decisive)
        return bases

    def _key(self, part: Part, *inputs: Any) -> str:
        """A bfloat16 part's key extends its float32 twin's, from which it can be made without a model."""
        return key_of(self._bases[part], *inputs) + (
            BFLOAT16_SUFFIX if self.settings.storage_dtype == "bfloat16" else ""
        )

    def text_key(self, caption: str) -> str:
        return self._key(Part.TEXT, caption)

    @property
    def negative_prompt(self) -> str | None:
        return self.settings.negative_prompt if self.guidance.scale != 1 else None

    def keys(self, sample: Sample) -> dict[Part, str]:
        """Of the parts that can be keyed: only the text, for a clip that nobody has read yet."""
        keys, clip = {Part.TEXT: self.text_key(sample.caption)}, sample.clip
        if not sample.is_identified:
            return keys
        if clip is not None:
            sampled = self.settings.latent_sampling == "sample"
            inputs: dict[Part, list[Any]] = {
                Part.IMAGE: [clip.first_frame_key],
                Part.CLIP: [clip.first_frame_key],
                Part.CONDITION: [clip.first_frame_key, clip.window.frames],
                Part.LATENT: [clip.pixels_key, self.posterior_seed(sample) if sampled else None],
            }
            keys |= {part: self._key(part, *inputs[part]) for part in self.parts if part in inputs}
        if Part.ROLLOUT in self.parts:
            # Rounding its conditions moves a rollout about as little as rounding the rollout does.
            given = (keys.get(part) for part in (Part.TEXT, Part.CONDITION, Part.CLIP))
            conditions = [key and key.removesuffix(BFLOAT16_SUFFIX) for key in given]
            drawn = self.noise_seed(sample), self.latent_shape(sample)
            keys[Part.ROLLOUT] = self._key(Part.ROLLOUT, conditions, self.negative_prompt, drawn)
        return keys

    def posterior_seed(self, sample: Sample) -> int:
        assert sample.clip is not None
        return seed_of(self.settings.seed, sample.clip.pixels_key, "posterior")

    def noise_seed(self, sample: Sample) -> int:
        """A clip's noise follows its content rather than its id, so that renaming it does not cost a rollout."""
        subject = key_of(sample.clip.pixels_key, sample.caption) if sample.clip else sample.id
        return seed_of(self.settings.seed, subject, "rollout noise")

    def latent_shape(self, sample: Sample) -> tuple[int, int, int, int]:
        size = sample.clip.window if sample.clip else self.framing
        return self.geometry.latent_shape(size.frames, size.height, size.width)

    def values(self, sample: Sample) -> dict[str, Any]:
        """The row's columns other than its tensors."""
        values: dict[str, Any] = {"id": sample.id, "caption": sample.caption}
        if "file_name" in self.schema.names:
            values["file_name"] = sample.file_name
        if sample.columns is not None:
            return values | sample.columns
        if (clip := sample.clip) is not None:
            values |= {
                "media_type": "image" if clip.probe.is_image else "video",
                "width": clip.window.width,
                "height": clip.window.height,
                "num_frames": self.latent_shape(sample)[1],
                "duration_sec": clip.probe.duration,
                "fps": clip.probe.fps,
            }
        return values | ({"noise_seed": self.noise_seed(sample)} if Part.ROLLOUT in self.parts else {})

    def row_key(self, sample: Sample, keys: dict[Part, str]) -> str:
        return key_of(self.schema.name, self.values(sample), keys)

    def row_bytes(self, sample: Sample) -> int:
        """Exact but for the text, whose tokens are estimated from its length."""
        geometry = self.geometry
        count = min(TEXT_LENGTH, len(sample.caption.encode()) // 3 + 2) * geometry.text_dim
        for part in self.parts[1:]:
            if part is Part.CLIP:
                count += geometry.image_tokens * geometry.image_dim
            elif part is Part.IMAGE:
                count += 3 * sample.clip.window.height * sample.clip.window.width if sample.clip else 0
            else:
                count += math.prod(self.latent_shape(sample)) * (len(self.schedule.kept) if part is Part.ROLLOUT else 1)
        return count * (2 if self.settings.storage_dtype == "bfloat16" else 4) + _ROW_OVERHEAD_BYTES
