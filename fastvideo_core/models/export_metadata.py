"""What an export says about how it was trained: its `fvflow.json`, and the same in the header of a LoRA's file."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fastvideo_core.models.lora.experts import Expert

METADATA_FILE = "fvflow.json"

_ALWAYS_WRITTEN = {"checkpoint", "student", "adapter_only"}  # other programs read these without asking for them


class TeacherMetadata(BaseModel):
    """The model that a student was distilled from, and how that was sampled."""

    model_path: str | None = None
    weights: dict[str, str] = {}  # the key of each transformer
    guidance_scale: float | None = None
    negative_prompt: str | None = None


class VideoSize(BaseModel):
    frames: int
    height: int
    width: int


class DiffusersSampling(BaseModel):
    """How other programs should sample a student."""

    how: str
    sigmas: list[float]
    num_inference_steps: int
    guidance_scale: int | float


class ExportMetadata(BaseModel):
    """How an export was trained. Each field is optional, since earlier releases wrote fewer. It is empty for a model
    that is no export. Fields that are not declared here are kept.
    """

    model_config = ConfigDict(frozen=True, extra="allow")

    format_version: int | None = None

    # What the run started from. Earlier releases wrote locations in place of names and content keys.
    base_model: str | None = None
    base_weights: dict[str, str] = {}  # the key of each transformer
    loras_in_base: list[int] = []  # the checksums of the LoRAs that were merged into it
    teacher: TeacherMetadata | None = None
    init_lora: list[str] | None = None
    init_lora_weights: list[tuple[str, float]] | None = None  # each one's digest and strength

    # What it was trained on.
    data_key: str | None = None
    data_path: str | None = None  # written only by earlier releases. `Origins` fills it in
    data_version: int | None = None
    held_out: list[str] = []  # ids of rows
    trained_on: str | None = None  # the keys of the footage, separated by spaces
    trigger_word: str | None = None
    first_frame_rate: float | None = None
    size: VideoSize | None = None  # that a student was distilled at

    # Its weights.
    method_settings: dict[str, Any] = {}  # those that a user's training method declares
    expert: Expert | None = None
    steps: int | None = None
    checkpoint: int | None = None  # the checksum of the checkpoint of that step
    weights: str | None = None  # trained, or average
    weights_checksum: int | list[int] | None = None  # a pair has one for each expert
    student: dict[str, Any] | None = None  # a `Student`'s fields. Content keys include them exactly as they are stored
    sampling: DiffusersSampling | None = None

    # Its files.
    adapter_only: bool = False
    original_digests: dict[str, str] = {}  # of the configs from which local paths were removed, by their new digests
    unused_files: dict[str, str] = {}  # the digests of the base model's files that were left out, by name
    files: dict[str, str] | None = None  # the key of each file that fvflow wrote, by name

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        """Read parsed JSON. The result is empty if that is missing or damaged."""
        try:
            return cls.model_validate(stored)
        except ValidationError:
            return cls()

    def __bool__(self) -> bool:
        return bool(self.model_fields_set)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with other values, which are validated."""
        return self.model_validate(self.model_dump(exclude_unset=True) | fields)

    def to_stored(self) -> dict[str, Any]:
        """Return the content of the file."""
        given = self.model_dump(mode="json", exclude_defaults=True)
        return given | self.model_dump(mode="json", include=_ALWAYS_WRITTEN)

    def write(self, export: Path) -> None:
        (export / METADATA_FILE).write_text(json.dumps(self.to_stored(), indent=2))


class LoraMetadata(ExportMetadata):
    """The header of a LoRA's file repeats some of its export's metadata, since the file travels alone."""

    step: int | None = None
    rank: int | None = None
    alpha: int | float | None = None
