"""How a sample becomes a dataset row: the `Part`s (tensors) that the row holds, and the `Recipe` that lists them.

A part's content key covers everything that decides its value: the input bytes, the weights, the settings and the
part's version. It never covers the sample's id or name.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.dataset.schemas import Schema
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.samples.paired import PairedKind
from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.keys import key_of, seed_of
from fastvideo_core.media.probe import Window
from fastvideo_core.models.control import ControlFormat
from fastvideo_core.models.defaults import CHECKED_FP16, FORMAT_1, Defaults, Precision, resolve_precision
from fastvideo_core.models.families import DEFAULT_FAMILY
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.settings import RecipeSettings
from fastvideo_core.sampling.schedule import Schedule
from fastvideo_core.sampling.settings import FASTVIDEO_SOLVER, Guidance, SolverSteps
from fastvideo_core.sampling.solver_choice import SolverChoice, SolverSummary

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fastvideo_core.models.encoders import AudioCodec, ImageEncoder, TextEncoder, Vae
    from fastvideo_core.sampling.teacher import Teacher

PIXEL_NEEDS = frozenset({"frames", "first_frame"})
SAMPLE_NEEDS = PIXEL_NEEDS | {"caption"}
NEGATIVE_TEXT = "negative_text"  # in a part's `needs`: the embedding of the negative prompt
MASK_FRAMES = "mask_frames"  # in a part's `needs`: the sample's mask, uint8 [T or 1, 3, H, W]
CONTROL_FRAMES = "control_frames"  # likewise the file that the sample's row names as its control, or None
PAIRED_NEEDS = {MASK_FRAMES: PairedKind.MASK, CONTROL_FRAMES: PairedKind.CONTROL}
SOUND = "sound"  # in a part's `needs`: the sound of the sample's window, float32 [2, N]
BFLOAT16_SUFFIX = "-bf16"
_ROW_OVERHEAD_BYTES = 2500
_PRECISION_FLAGS = {"text": "text_encoder", "vae": "vae", "clip": "image_encoder", "rollout": "transformer"}


@dataclass(frozen=True)
class PartInput:
    """The inputs of one part for one sample. It holds only the inputs that the part lists in its `needs`."""

    needed: Mapping[str, Any]
    sample: InputSample
    recipe: Recipe

    def __getitem__(self, need: str) -> Any:
        return self.needed[need]


class PartModels(Protocol):
    """A worker's `device`, and the model's components on it. Each is loaded when a part first asks for it."""

    device: torch.device

    @property
    def text_encoder(self) -> TextEncoder: ...
    @property
    def image_encoder(self) -> ImageEncoder: ...
    @property
    def vae(self) -> Vae: ...
    @property
    def audio_codec(self) -> AudioCodec: ...
    @property
    def teacher(self) -> Teacher: ...


class Part(ABC):
    """One tensor of each row: what it is computed from, and how.

    `needs` names its inputs: "caption"; "frames", uint8 [T, 3, H, W]; "first_frame", uint8 [3, H, W]; or other parts.
    Its content key covers them and `version`, so a stored tensor is reused until one of them changes.

    A part may need frames or other parts, but not both. The built-in parts are "text" (the embedding), "latent",
    "condition" (I2V's latents), "clip" (CLIP's features) and "rollout". A part listed earlier in `--extra-parts` serves
    too. Validation rows have no extra parts.
    """

    name: str
    needs: tuple[str, ...]
    version: int = 1  # raise it when the same inputs give another tensor
    encoder: str | None = None  # which of the model's components computes it: text, vae, clip, audio or rollout
    cost: int = 0  # ranks the parts; a stored row counts as lost when its costliest part is discarded

    @abstractmethod
    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        """Return one tensor for each sample of the batch, whose frames are all of one size.

        A sample maps each name in `needs` to its value. Load any model of your own onto `models.device`. A tensor may
        have any shape, and is stored in `--storage-dtype`. An error or a NaN fails the sample, and a rerun retries it.
        """

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that can store this part. A schema with none of them gets the first as an extra column."""
        return (self.name,)

    @property
    def needs_pixels(self) -> bool:
        return not PIXEL_NEEDS.isdisjoint(self.needs) or MASK_FRAMES in self.needs or SOUND in self.needs

    def needs_of(self, sample: InputSample) -> tuple[str, ...]:
        """Return those of `needs` that are used for this sample."""
        return self.needs

    def applies_to(self, sample: InputSample) -> bool:
        """Say whether the sample's row has this part."""
        return sample.clip is not None or not self.needs_pixels

    @property
    def counted_as(self) -> str:
        """The name under which a summary's `encoded` and `model_seconds` count this part."""
        return self.encoder or self.name

    def shared_key(self, recipe: Recipe) -> list[Any]:
        """List the settings that decide this part's value, apart from its encoder's weights and precision."""
        return []

    def sample_key(self, recipe: Recipe, sample: InputSample, keys: Mapping[str, str]) -> list[Any]:
        """List what decides this part's value for one sample. `keys` holds the keys of the earlier parts."""
        return [sample.key_of(need) if need in SAMPLE_NEEDS else keys[need] for need in self.needs]

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        """Estimate how many numbers the tensor holds, for the size of shards and the disk space."""
        return 0

    def recorded(self, recipe: Recipe) -> dict[str, Any]:
        """Return the settings of this part that the manifest and the parquet files record."""
        return {}

    def other_columns(self, recipe: Recipe) -> dict[str, Any]:
        """Return further columns that are stored with this part, and are the same in every row."""
        return {}


PARTS = Extensions("part", Part, "fastvideo_core.preprocess.parts.builtin")  # type: ignore[type-abstract]


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a row's tensors apart from its sample: the model, the settings and the list of parts."""

    settings: RecipeSettings
    model: Model
    framing: Framing
    schema: Schema
    versions: Mapping[str, int]  # each part's version, by its name; a part comes after the parts that it needs
    defaults: Defaults  # for the shift and guidance that the settings leave open
    weights: Mapping[str, str]  # a hash of each encoder's weights; empty before `with_weight_hashes`
    with_audio: bool = False  # whether sound is stored, also if no clip has any so far
    on_cuda: bool = False  # decides the precisions that are `auto`
    auto_vae_on_cuda: Precision = CHECKED_FP16  # tf32 for a dataset that release 0.2.0 or an earlier one began
    requested_task: str = "t2v"
    uses_original_preprocessing: bool = True  # clean captions and resize CLIP's images as the model's authors do
    solver_choice: SolverChoice | None = None  # until there is one, an automatic solver takes FastVideo's steps
    control: ControlFormat | None = None  # if the rows have controls

    def __getstate__(self) -> dict[str, Any]:
        """Leave the parts out of a pickle. A user's part may hold a model, so each worker imports its own."""
        return {name: value for name, value in vars(self).items() if name != "parts"}

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        parts = tuple(map(PARTS.load, self.versions))
        for part in parts:
            if part.version != self.versions[part.name]:
                raise RequestError(
                    f"A worker has version {part.version} of the part '{part.name}', and the run was planned with "
                    f"version {self.versions[part.name]}. Install the same package on every machine."
                )
        return parts

    def has(self, part: str) -> bool:
        return part in self.versions

    def with_parts(self, schema: Schema, parts: Sequence[Part]) -> Recipe:
        """Return a recipe with another schema and parts. A part that has no column in the schema gets an extra one."""
        extra = [part.columns[0] for part in parts if schema.names.isdisjoint(part.columns)]
        return replace(self, schema=schema.extended(extra), versions={part.name: part.version for part in parts})

    def with_defaults_of(self, stored: Mapping[str, Any]) -> Recipe:
        """Adopt the defaults with which a dataset was first built. `stored` is the recipe in its manifest."""
        defaults = self.defaults
        if stored.get("weights", {}).get("rollout") == self.weights.get("rollout"):
            if stored.get("flow_shift") == FORMAT_1.sampling_shift:
                defaults = replace(defaults, sampling_shift=FORMAT_1.sampling_shift)
            if stored.get("guidance_scale") == FORMAT_1.guidance and "guidance_scale_2" not in stored:
                defaults = replace(defaults, guidance=FORMAT_1.guidance, low_noise_guidance=FORMAT_1.guidance)
        recipe = self if self.settings.encode_like else self.with_encoding_of(stored)
        weights = dict(self.weights)
        # Keep a stored hash that is of the same weights, but also covers unused files.
        for name, components in self.model.family.encoder_components.items():
            recorded = stored.get("weights", {}).get(name)
            if name in weights and recorded not in (None, weights[name]):
                weights[name] = self.model.identity(*components, recorded=recorded)
        recipe = replace(recipe, on_cuda=stored["on_cuda"], auto_vae_on_cuda=stored.get("auto_vae_on_cuda", "tf32"))
        return replace(recipe, defaults=defaults, weights=weights)

    def with_encoding_of(self, stored: Mapping[str, Any]) -> Recipe:
        """Adopt the --encode-like of a stored recipe. A recipe without that field was encoded like FastVideo's."""
        return replace(self, uses_original_preprocessing=stored.get("encode_like") == "makers")

    def with_solver_of(self, stored: Mapping[str, Any]) -> Recipe:
        """Adopt a stored recipe's solver in place of an automatic one, if the stored one still applies."""
        settings = self.settings
        if stored.get("weights", {}).get("rollout") != self.weights.get("rollout"):
            return self
        is_euler = (stored.get("solver"), stored.get("num_inference_steps")) == FASTVIDEO_SOLVER
        kept_states = stored.get("keep_states"), stored.get("student_timesteps")
        if is_euler and kept_states == ("student", list(settings.student_timesteps)):  # as exact as any choice must be
            return self.with_euler()
        choice = stored.get("solver_choice")
        if choice and choice["key"] == self.solver_key:
            return replace(self, solver_choice=SolverChoice.model_validate(choice))
        return self

    def with_euler(self) -> Recipe:
        return replace(self, settings=self.settings.model_copy(update={"solver": "euler"}))

    def with_negative_prompt(self, text: str) -> Recipe:
        return replace(self, settings=self.settings.model_copy(update={"negative_prompt": text}))

    def with_weight_hashes(self) -> Recipe:
        """Add the hashes of the encoders' weights. This reads every weight file that was not hashed before."""
        components = {**self.model.family.encoder_components, "rollout": self.model.transformers}
        return replace(self, weights={name: self.model.identity(*components[name]) for name in self._encoders})

    @property
    def geometry(self) -> Geometry:
        return self.model.geometry

    @property
    def _encoders(self) -> list[str]:
        return list(dict.fromkeys(part.encoder for part in self.parts if part.encoder))

    @property
    def normalizes(self) -> bool:
        """Whether stored latents are normalised."""
        return self.settings.normalize_latents or self.geometry.is_normalized

    def precision(self, encoder: str) -> Precision:
        if encoder == "audio":
            return "fp32"
        requested = getattr(self.settings, f"{_PRECISION_FLAGS[encoder]}_precision")
        if encoder == "vae" and requested == "auto" and self.on_cuda:
            return self.auto_vae_on_cuda
        return resolve_precision(requested, on_cuda=self.on_cuda)

    @cached_property
    def schedule(self) -> Schedule:
        choice = self.solver_choice
        return self.schedule_for(choice.chosen.solver_steps if choice else self.settings.solver_steps)

    def schedule_for(self, solver_steps: SolverSteps) -> Schedule:
        boundary = self.model.family.boundary(self.model) if len(self.model.transformers) > 1 else None
        return Schedule.from_settings(self.settings, self.defaults.sampling_shift, boundary, solver_steps)

    def model_calls(self, steps: int) -> int:
        """Count the teacher's calls in a rollout. Guidance takes a second call in each step."""
        return steps * (1 if self.negative_prompt is None else 2)

    def solver_summary(self) -> SolverSummary | None:
        """Say how new rows are rolled out, or return None if rows have no rollout."""
        if not self.has("rollout"):
            return None
        choice = self.solver_choice
        return SolverSummary(
            solver=self.schedule.solver,
            steps=self.schedule.steps,
            model_calls=self.model_calls(self.schedule.steps),
            is_automatic=self.settings.has_automatic_solver,
            errors=choice.chosen.state_errors if choice else [],
            euler_errors=choice.baseline.state_errors if choice else [],
        )

    @property
    def solver_key(self) -> str:
        """A key of what the solvers' errors depend on: weights, precision, guidance, shift, timesteps and size."""
        size = self.framing.frames, self.framing.height, self.framing.width
        return key_of(self._shared_keys["rollout"], self._shared_keys["text"], self.negative_prompt, size)

    @cached_property
    def guidance(self) -> Guidance:
        return self.settings.guidance(self.defaults, len(self.model.transformers))

    @property
    def negative_prompt(self) -> str | None:
        return self.settings.negative_prompt if self.guidance.scale != 1 else None

    def cleaned(self, text: str) -> str:
        """Return a caption or a negative prompt as the text encoder is given it."""
        return self.model.family.cleaned(text) if self.uses_original_preprocessing else text

    def text_in_key(self, text: str) -> str | list[str]:
        """Return a text's entry in a content key. It is marked "cleaned" only if cleaning changes the text."""
        is_changed = self.uses_original_preprocessing and self.model.family.needs_cleaning(text)
        return ["cleaned", text] if is_changed else text

    @property
    def has_own_image_resizing(self) -> bool:
        return self.uses_original_preprocessing and self.model.family.has_own_image_resizing(self.model)

    @property
    def task(self) -> str:
        """The name of the rows' schema, unless they are t2v rows that are meant to be trained with given frames."""
        return self.requested_task if self.schema.name == "t2v" else self.schema.name

    @cached_property
    def as_stored(self) -> dict[str, Any]:
        """The recipe as JSON values, which the manifest and each parquet file record."""
        recorded: dict[str, Any] = {
            "recipe_version": 1,  # of every part that `part_versions` does not list
            "schema": self.schema.name,
            "model": self.model.name,
            "weights": self.weights,
            "precision": {encoder: self.precision(encoder) for encoder in self._encoders},
            "on_cuda": self.on_cuda,
            "storage_dtype": self.settings.storage_dtype,
            "text_dim": self.geometry.text_dim,
            "latent_channels": self.geometry.channels,
            "spatial_compression": self.geometry.spatial,
            "seed": self.settings.seed,
        }
        for part in self.parts:
            recorded |= part.recorded(self)
        if self.on_cuda and self.auto_vae_on_cuda != "tf32":
            recorded["auto_vae_on_cuda"] = self.auto_vae_on_cuda
        if self.uses_original_preprocessing:
            recorded["encode_like"] = "makers"
        if self.with_audio:
            recorded["with_audio"] = True
        if part_versions := {name: version for name, version in self.versions.items() if version != 1}:
            recorded["part_versions"] = part_versions
        if self.model.family.name != DEFAULT_FAMILY.name:
            recorded["family"] = self.model.family.name
        if self.task != self.schema.name:
            recorded["task"] = self.task
        if self.schema.extra_columns:
            recorded["extra_columns"] = self.schema.extra_columns
        if self.schema.kept_columns:
            recorded["kept_columns"] = self.schema.kept_columns
        return recorded | {name: getattr(self.framing, name) for name in ("height", "width", "frames", "fps")}

    @cached_property
    def _shared_keys(self) -> dict[str, str]:
        def encoder_key(name: str | None) -> list[Any]:
            if name is None:
                return []
            resizing = ["makers' resizing"] if name == "clip" and self.has_own_image_resizing else []
            return [self.weights[name], self.precision(name), *resizing]

        return {
            part.name: key_of(part.version, part.name, encoder_key(part.encoder) + part.shared_key(self))
            for part in self.parts
        }

    def keys(self, sample: InputSample) -> dict[str, str]:
        """Return each part's content key, by part name. Until a clip is hashed, only parts of its caption have keys."""
        keys: dict[str, str] = {}
        is_ready = sample.id and sample.is_hashed  # a sample without an id stands in for the negative prompt
        for part in self.parts:
            if (part.needs == ("caption",) or is_ready) and part.applies_to(sample):
                keys[part.name] = key_of(self._shared_keys[part.name], *part.sample_key(self, sample, keys))
        if self.settings.storage_dtype == "bfloat16":  # the suffix lets a stored float32 tensor be found and cast
            return {name: key + BFLOAT16_SUFFIX for name, key in keys.items()}
        return keys

    def text_key(self, caption: str) -> str:
        suffix = BFLOAT16_SUFFIX if self.settings.storage_dtype == "bfloat16" else ""
        return key_of(self._shared_keys["text"], self.text_in_key(caption)) + suffix

    def noise_seed(self, sample: InputSample) -> int:
        """Return the seed of a rollout's noise. A clip's seed depends on its content, and not on its name."""
        subject = key_of(sample.clip.pixels_key, sample.caption) if sample.clip else sample.id
        return seed_of(self.settings.seed, subject, "rollout noise")

    def size_of(self, sample: InputSample) -> Window | Framing:
        return sample.clip.window if sample.clip else self.framing

    def latent_shape(self, sample: InputSample) -> tuple[int, int, int, int]:
        size = self.size_of(sample)
        return self.geometry.latent_shape(size.frames, size.height, size.width)

    def values(self, sample: InputSample) -> dict[str, Any]:
        """Return the row's columns other than its tensors."""
        values: dict[str, Any] = {"id": sample.id, "caption": sample.caption, **(sample.kept or {})}
        if "file_name" in self.schema.names:
            values["file_name"] = sample.file_name
        if sample.columns is not None:
            return values | sample.columns
        if clip := sample.clip:
            values |= {
                "media_type": "image" if clip.probe.is_image else "video",
                "width": clip.window.width,
                "height": clip.window.height,
                "num_frames": self.latent_shape(sample)[1],
                "duration_sec": clip.probe.duration,
                "fps": clip.window.fps if self.geometry.takes_fps else clip.probe.fps,
            }
        if "noise_seed" in self.schema.names:
            values["noise_seed"] = self.noise_seed(sample)
        return values

    def row_key(self, sample: InputSample, keys: Mapping[str, str]) -> str:
        use = (sample.repeats, sample.is_reg) if sample.repeats > 1 or sample.is_reg else None
        return key_of(self.task, self.values(sample), keys, *filter(None, [self.schema.kept_columns, use]))

    def row_bytes(self, sample: InputSample) -> int:
        """Estimate the row's size. It is exact but for the text, whose tokens are guessed from its length."""
        count = sum(part.elements(self, sample) for part in self.parts)
        return count * (2 if self.settings.storage_dtype == "bfloat16" else 4) + _ROW_OVERHEAD_BYTES
