"""Declares the columns of every kind of dataset row, for building, writing, reading and verifying rows."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fastvideo_core.config.settings import suggest_name
from fastvideo_core.errors import RequestError

Row = dict[str, Any]
"""A tensor (None if absent) or a plain value under each column's name."""

LOSS_MASK = "loss_mask"  # an extra column of weights: [t, h, w] as the row's latents, or [1, h, w] for all frames


@dataclass(frozen=True)
class TensorColumn:
    """A tensor, stored as three parquet columns: `_bytes`, `_shape` and `_dtype`."""

    name: str
    dims: tuple[int | str, ...] | None  # a fixed size, or a name whose size all columns share; None: any shape
    optional: bool = False

    @property
    def stored_as(self) -> tuple[str, ...]:
        return f"{self.name}_bytes", f"{self.name}_shape", f"{self.name}_dtype"


@dataclass(frozen=True)
class ValueColumn:
    """A string, number or flag, or a list of them."""

    name: str
    kind: type
    default: Any = None  # None means that a value must be given
    is_list: bool = False
    is_kept: bool = False  # copied from the user's table, so it may be null

    @property
    def optional(self) -> bool:
        return self.default is not None or self.is_kept

    @property
    def stored_as(self) -> tuple[str, ...]:
        return (self.name,)


Column = TensorColumn | ValueColumn
_TYPES_BY_NAME = {kind.__name__: kind for kind in (str, int, float, bool)}


@dataclass(frozen=True)
class Schema:
    """The columns of one kind of row."""

    name: str
    columns: tuple[Column, ...]

    @cached_property
    def tensors(self) -> tuple[TensorColumn, ...]:
        return tuple(column for column in self.columns if isinstance(column, TensorColumn))

    @cached_property
    def values(self) -> tuple[ValueColumn, ...]:
        return tuple(column for column in self.columns if isinstance(column, ValueColumn))

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(column.name for column in self.columns)

    @property
    def extra_columns(self) -> list[str]:
        return [column.name for column in self.tensors if column.dims is None]

    @cached_property
    def kept_columns(self) -> dict[str, str]:
        return {column.name: column.kind.__name__ for column in self.values if column.is_kept}

    def extended(self, tensors: Iterable[str] = (), kept: Mapping[str, str] | None = None) -> "Schema":
        """Return this schema plus any of the named tensors and kept columns (name to type name) that it lacks."""
        values = [ValueColumn(name, _TYPES_BY_NAME[kind], is_kept=True) for name, kind in (kept or {}).items()]
        columns: list[Column] = [*values, *(TensorColumn(name, None, optional=True) for name in tensors)]
        extra = [column for column in columns if column.name not in self.names]
        return Schema(self.name, (*self.columns, *extra)) if extra else self


def _source_columns(media_type: str) -> tuple[ValueColumn, ...]:
    return ValueColumn("file_name", str, ""), _CAPTION, ValueColumn("media_type", str, media_type)


def _video_columns(media_type: str = "video", fps: float = 0.0) -> tuple[ValueColumn, ...]:
    sizes = (ValueColumn(name, int, 0) for name in ("width", "height", "num_frames"))
    return *_source_columns(media_type), *sizes, ValueColumn("duration_sec", float, 0.0), ValueColumn("fps", float, fps)


_CAPTION = ValueColumn("caption", str, "")
_LATENT_DIMS = ("C", "T", "h", "w")
_LATENT = TensorColumn("vae_latent", _LATENT_DIMS)
_TEXT = TensorColumn("text_embedding", ("L", "D"))
_CLIP = TensorColumn("clip_feature", ("P", "E"))
_OPTIONAL_CLIP = replace(_CLIP, optional=True)
_FIRST_FRAME = TensorColumn("first_frame_latent", _LATENT_DIMS)
_IMAGE = TensorColumn("pil_image", (1, 3, "H", "W"), optional=True)
_TRAJECTORY = TensorColumn("trajectory_latents", (1, "S", *_LATENT_DIMS)), TensorColumn("trajectory_timesteps", ("S",))
_NOISE_SEED = ValueColumn("noise_seed", int, -1)
_VALIDATION = (
    *_video_columns("text"),
    ValueColumn("num_inference_steps", int, 0),
    ValueColumn("control_image_path", str, ""),
    ValueColumn("control_video_path", str, ""),
    ValueColumn("sampling_options", str, ""),  # as JSON, the row's own seed, guidance, flow shift and negative prompt
)
_REFERENCE_COUNTS = ("num_latent_frames", "latent_heights", "latent_widths", "num_audio_latents")
_CONDITION = TensorColumn("image_condition_latents", _LATENT_DIMS, optional=True)
_ACTIONS = TensorColumn("mouse_cond", ("F", 2), optional=True), TensorColumn("keyboard_cond", ("F", "K"), optional=True)

# The columns that follow `id` in each schema.
_COLUMNS: dict[str, tuple[Column, ...]] = {
    "t2v": (_LATENT, _TEXT, *_video_columns()),
    "i2v": (_LATENT, _TEXT, _OPTIONAL_CLIP, _FIRST_FRAME, _IMAGE, *_video_columns()),
    "flf2v": (_LATENT, _TEXT, replace(_CLIP, dims=(2, "P", "E")), _FIRST_FRAME, *_video_columns()),
    "text_only": (_TEXT, _CAPTION),
    "ode_trajectory_text_only": (_TEXT, *_TRAJECTORY, *_source_columns("text"), _NOISE_SEED),
    "ode_trajectory": (_LATENT, _TEXT, _CONDITION, *_TRAJECTORY, *_video_columns(), _OPTIONAL_CLIP, _NOISE_SEED),
    "t2v_validation": (_TEXT, *_VALIDATION),
    "i2v_validation": (_TEXT, _OPTIONAL_CLIP, _IMAGE, *_VALIDATION),
    "matrixgame2_ode_trajectory": (*_ACTIONS, _CLIP, _FIRST_FRAME, _IMAGE, *_TRAJECTORY, *_source_columns("video")),
    "ref2va": (
        TensorColumn("text_embedding", ("L", 5120)),
        TensorColumn("text_token_tags", ("L",)),
        TensorColumn("reference_video_latent_rows", ("N", 96)),
        TensorColumn("reference_audio_latent_rows", ("M", 32)),
        TensorColumn("vae_latent", (24, "T", "h", "w"), optional=True),
        TensorColumn("audio_latent", (2, 32, "A"), optional=True),
        *_video_columns(fps=24.0),
        ValueColumn("audio_sample_rate", int, 32000),
        ValueColumn("reference_noise_seed", int),
        ValueColumn("reference_media_types", str, is_list=True),
        ValueColumn("reference_has_audio", bool, is_list=True),
        *(ValueColumn(f"reference_{name}", int, is_list=True) for name in _REFERENCE_COUNTS),
    ),
}
SCHEMAS = {name: Schema(name, (ValueColumn("id", str), *columns)) for name, columns in _COLUMNS.items()}

# A file that does not name its schema has the first of these schemas whose tensors it holds.
_IDENTIFYING_TENSORS = {
    "ref2va": ("reference_video_latent_rows",),
    "matrixgame2_ode_trajectory": ("trajectory_latents", "keyboard_cond"),
    "ode_trajectory": ("trajectory_latents", "vae_latent"),
    "ode_trajectory_text_only": ("trajectory_latents",),
    "i2v": ("vae_latent", "first_frame_latent"),
    "t2v": ("vae_latent",),
    "i2v_validation": ("clip_feature",),
}


def schema_named(name: str) -> Schema:
    if name not in SCHEMAS:
        choices = ", ".join(SCHEMAS)
        raise RequestError(f"There is no schema '{name}'.{suggest_name(name, SCHEMAS)} Choose from {choices}.")
    return SCHEMAS[name]


def task_of(recipe: Mapping[str, Any]) -> str | None:
    """Return the --preprocess-task of a stored recipe. It is recorded only if the rows' schema has another name."""
    task: str | None = recipe.get("task", recipe.get("schema"))
    return task


def has_extra_column(recipe: Mapping[str, Any], column: str) -> bool:
    """Tell whether a stored recipe adds a column to its schema, as it does for sound or for masks."""
    return column in recipe.get("extra_columns", ())


def infer_schema(stored: Collection[str]) -> Schema:
    """Infer a file's schema from the names of its parquet columns."""
    for name, tensors in _IDENTIFYING_TENSORS.items():
        if all(f"{tensor}_bytes" in stored for tensor in tensors):
            return SCHEMAS[name]
    return SCHEMAS["t2v_validation" if "width" in stored else "text_only"]
