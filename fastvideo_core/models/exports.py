"""Reading exports, the folders of trained weights that a run writes.

`ExportMetadata` is an export's `fvflow.json`. The functions find a run's newest export, and detect edited files.
A pair is the run of a model with two experts. Its folder holds a run for each expert, high/ and low/, and export/,
which combines the two.
"""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fastvideo_core.errors import RequestError
from fastvideo_core.files.fetch import concurrently, filter_concurrently
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.control import ControlFormat
from fastvideo_core.models.lora.experts import EXPERTS, Expert

log = logging.getLogger(__name__)

INDEX = "model_index.json"
METADATA_FILE = "fvflow.json"
EXPORT = "export"
EXPORT_NAME = re.compile(rf"{EXPORT}(?:-\d+)?")
RUN_SETTINGS = "train_settings.json"
AWAITS_RESTART = "_fvflow/awaits_restart"  # exists in low/ while high/ has been restarted and low/ has not

_SAMPLE_BYTES = 1 << 20
_ALWAYS_WRITTEN = {"checkpoint", "student", "adapter_only"}  # other programs expect these fields to exist


class TeacherMetadata(BaseModel):
    """The model that a student was distilled from, and its sampling settings."""

    model_path: str | None = None
    weights: dict[str, str] = {}  # by transformer, the hash of its weights (`Model.identity`)
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None  # of a low-noise expert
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
    scheduler: dict[str, Any] | None = None  # the config of diffusers' scheduler. A causal student has none


class ExportMetadata(BaseModel):
    """How an export was trained. It is empty for a model that is not an export.

    Every field is optional, since releases up to 0.2.0 wrote fewer. Fields that are not declared here are kept.
    """

    model_config = ConfigDict(frozen=True, extra="allow")

    format_version: int | None = None

    # What the run started from. Releases up to 0.2.0 wrote locations in place of names and hashes.
    base_model: str | None = None
    base_weights: dict[str, str] = {}  # by transformer, the hash of its weights (`Model.identity`)
    loras_in_base: list[int] = []  # the checksums of the LoRAs that were merged into the base model
    teacher: TeacherMetadata | None = None
    init_lora: list[str] | None = None
    init_lora_weights: list[tuple[str, float]] | None = None  # each one's digest and strength

    # The training data.
    data_key: str | None = None
    data_path: str | None = None  # stored only by releases up to 0.2.0. For later exports, `Origins` looks it up
    data_version: int | None = None
    held_out: list[str] = []  # ids of rows
    trained_on: str | None = None  # content keys of all footage that training has seen, separated by spaces
    trigger_word: str | None = None
    first_frame_rate: float | None = None
    has_keyframes: bool = False  # whether training gave its samples their last frame, and other keyframes
    has_sound: bool = False  # whether sound was trained together with the picture
    control: ControlFormat | None = None  # of an in-context LoRA
    size: VideoSize | None = None  # the size that a student was distilled at

    # The weights.
    method_settings: dict[str, Any] = {}  # the settings that a user's training method declares
    expert: Expert | None = None
    steps: int | None = None
    checkpoint: int | None = None  # the checksum of the checkpoint of that step
    weights: str | None = None  # "trained", or "average" for the moving average of the trained weights
    weights_checksum: int | list[int] | None = None  # a pair has one for each expert
    student: dict[str, Any] | None = None  # a `Student`'s fields. Content keys include them exactly as they are stored
    sampling: DiffusersSampling | None = None
    vsa_sparsity: float | None = Field(None, ge=0, lt=1)  # that of the last step. None for weights without VSA's gates

    # The files.
    adapter_only: bool = False
    original_digests: dict[str, str] = {}  # for each converted file, or config without its paths: new digest -> old
    unused_files: dict[str, str] = {}  # the digests of the base model's files that were left out, by name
    files: dict[str, str] | None = None  # by name, the `file_key` of each file that fvflow wrote

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        """Validate parsed JSON. The result is empty if the JSON is missing or damaged."""
        try:
            return cls.model_validate(stored)
        except ValidationError:
            return cls()

    def __bool__(self) -> bool:
        return bool(self.model_fields_set)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with other values, which are validated."""
        return self.model_validate(self.model_dump(exclude_unset=True) | fields)

    def write(self, export: Path) -> None:
        stored = self.model_dump(mode="json", exclude_defaults=True)
        stored |= self.model_dump(mode="json", include=_ALWAYS_WRITTEN)
        (export / METADATA_FILE).write_text(json.dumps(stored, indent=2))


class LoraMetadata(ExportMetadata):
    """The metadata in a LoRA file's header. It repeats some of the export's, since the file is shared alone."""

    step: int | None = None
    rank: int | None = None
    alpha: int | float | None = None


def read_json_object(folder: str, name: str) -> dict[str, Any]:
    """Read a JSON file of a run or an export. Return {} if it is missing or damaged, or access is denied."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
        parsed = json.loads(Storage(folder).read(name))
        if isinstance(parsed, dict):
            return parsed
    return {}


def read_metadata(export: str) -> ExportMetadata:
    """Return the metadata in an export's folder. It is empty if the file is missing or damaged."""
    return ExportMetadata.from_stored(read_json_object(export, METADATA_FILE))


def newest_exports(location: str) -> list[str]:
    """Return the folder with the newest weights of a run or a pipeline, or the two folders of an unfinished pair.

    The list is empty if `location` is not a run.
    """
    names = Storage(location).children()
    if INDEX in names or METADATA_FILE in names:
        return []
    if RUN_SETTINGS not in names and EXPERTS[0] in names and _is_run(join(location, EXPERTS[0])):
        if is_exported(location):
            return [join(location, EXPORT)]
        check_pair_matches(location)
        return [_newest_export(join(location, expert)) for expert in EXPERTS]
    if RUN_SETTINGS in names or any(map(EXPORT_NAME.fullmatch, names)):
        return [_newest_export(location)]
    return newest_exports(join(location, "train")) if "train" in names else []


def is_exported(run: str) -> bool:
    """Tell whether export/ has the run's final weights. It has older ones while a finished run is being extended."""
    metadata = read_metadata(join(run, EXPORT))
    experts = [join(run, expert) for expert in EXPERTS]
    if _is_run(run) or not _is_run(experts[0]):  # not a pair
        return bool(metadata) and _has_file(run, "summary.json")
    checksums = [read_metadata(join(expert, EXPORT)).weights_checksum for expert in experts]
    return all(map(is_exported, experts)) and metadata.weights_checksum == checksums


def check_pair_matches(pair: str) -> None:
    """Refuse to mix the experts of a pair if only the first has been restarted so far."""
    if _has_file(join(pair, EXPERTS[1]), AWAITS_RESTART):
        raise RequestError(
            f"The run {pair} has been restarted, and its low-noise LoRA is still the earlier one. Repeat its "
            f"`fvflow train` command to finish it. For the new LoRA alone, give {join(pair, EXPERTS[0])}."
        )


def read_checkpoint_metadata(run: str) -> list[dict[str, Any]]:
    """Return the checkpoint.json of each of a run's checkpoints, the newest first."""
    names = Storage(run).children("checkpoints")
    checkpoints = [read_json_object(run, f"checkpoints/{name}/checkpoint.json") for name in names]
    return sorted((item for item in checkpoints if "step" in item), key=lambda item: -item["step"])


def _has_file(folder: str, name: str) -> bool:
    return Storage(folder).size(name) is not None


def _is_run(location: str) -> bool:
    return _has_file(location, RUN_SETTINGS)


def _newest_export(run: str) -> str:
    if is_exported(run):
        return join(run, EXPORT)
    names = list(filter(EXPORT_NAME.fullmatch, Storage(run).children()))
    export_steps = concurrently(lambda name: read_metadata(join(run, name)).steps, names)
    steps = {name: step for name, step in zip(names, export_steps, strict=True) if step is not None}
    if not steps:
        if EXPORT in names and not _is_run(run):  # another program wrote the folder
            return join(run, EXPORT)
        raise RequestError(f"The run {run} has no export yet. Repeat its `fvflow train` command to finish it.")
    newest = max(steps, key=lambda name: (steps[name], name == EXPORT))  # export/ wins a tie with a snapshot
    if newest != EXPORT:
        log.warning("The run is unfinished, so its newest snapshot is used, of step %d.", steps[newest])
        return join(run, newest)
    saved = max((checkpoint["step"] for checkpoint in read_checkpoint_metadata(run)), default=0)
    if saved > steps[EXPORT]:
        raise RequestError(
            f"The run {run} has been trained on to step {saved}, and its export is still of step {steps[EXPORT]}. "
            f"Repeat its `fvflow train` command to finish it, or with --max-train-steps {saved} to export that step. "
            f"For the older weights, give {join(run, EXPORT)}."
        )
    return join(run, EXPORT)


def file_key(storage: Storage, name: str) -> str:
    """Hash a file's size and bytes. Of a large file, only the start, the middle and the end are read."""
    size = storage.size(name) or 0
    digest = hashlib.blake2b(str(size).encode(), digest_size=12)
    with storage.open(name) as stream:
        start = 0
        if name.endswith(".safetensors"):  # skip the header, whose entries have no fixed order
            start = min(size, 8 + int.from_bytes(stream.read(8), "little"))
        if size - start <= 8 * _SAMPLE_BYTES:
            stream.seek(start)
            digest.update(stream.read())
        else:
            for offset in (start, (start + size) // 2, size - _SAMPLE_BYTES):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def changed_files(export: str, written: Mapping[str, str]) -> list[str]:
    """Name the files of an export that were edited or replaced. `written` has each file's original `file_key`."""
    storage = Storage(export)

    def has_changed(name: str) -> bool:
        return storage.size(name) is not None and file_key(storage, name) != written[name]

    return filter_concurrently(has_changed, sorted(written))


def is_export_folder(location: str) -> bool:
    return bool(EXPORT_NAME.fullmatch(name_of(location)))
