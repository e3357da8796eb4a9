"""Chooses the step of a run that is shared, opens its weights and its base model, and names its files."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_local, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import ExportMetadata, check_pair_matches
from fastvideo_core.models.families import open_model, repository_of
from fastvideo_core.models.location import is_weight_file
from fastvideo_core.models.lora.experts import EXPERTS, Expert
from fastvideo_core.models.lora.files import DIFFUSERS_FILE, LoraFile
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.origins import Origins, loras_of
from fastvideo_core.sampling.row_checks import whole_student_of
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sharing.settings import ExportSettings
from fastvideo_core.training.chosen_step import Steps, exports_by_step, read_chosen_step, run_folders, training_location
from fastvideo_core.training.run_folder import EXPORT, RunFolder

log = logging.getLogger(__name__)

_MAX_NAME_BYTES = 120  # a file's name may have 255


@dataclass(frozen=True)
class Snapshot:
    """The weights of one transformer at one step."""

    run: RunFolder  # for a pair, its high/ or low/
    location: str
    step: int
    metadata: ExportMetadata
    lora: LoraFile | None  # None for a full fine-tune

    @property
    def expert(self) -> Expert | None:
        return self.metadata.expert

    @property
    def component(self) -> str:
        return "transformer_2" if self.expert == "low" else "transformer"


@dataclass(frozen=True)
class Selection:
    """What is shared of a run."""

    run: str
    name: str
    steps: Steps
    why_this_step: str  # completes "Exported step 500, ..."
    snapshots: list[Snapshot]  # one, or one for each expert of a pair
    model: Model  # the base model of a LoRA, or else the fine-tuned model
    metadata: ExportMetadata  # of the first snapshot, with the location of its dataset
    student: Student | None
    base_files: Mapping[str, tuple[Path, ...]]  # by component, the single files that the run was trained from
    cache: Cache

    @property
    def is_lora(self) -> bool:
        """Whether LoRAs are shared. ComfyUI knows a causal model by its header, so such a student is shared whole."""
        return self.snapshots[0].lora is not None and not (self.student and self.student.block_frames)

    @property
    def stem(self) -> str:
        """The start of the names of the files that belong to all snapshots."""
        high, low = self.steps
        return f"{self.name}_step{high}" if high == low else f"{self.name}_high{high}_low{low}"

    def file_name(self, snapshot: Snapshot) -> str:
        expert = f"_{snapshot.expert}_noise" if snapshot.expert else ""
        return f"{self.name}_step{snapshot.step}{expert}.safetensors"


def select_step(settings: ExportSettings) -> Selection:
    """Open the step that the settings ask for. No weights are read, except to check that a local base is unchanged."""
    location = training_location(settings.run)
    folders = run_folders(location)
    if not folders[0].has_started():
        raise RequestError(
            f"{settings.run} is no training run. Give the --output-dir of `fvflow train`, `run` or `distill`, and "
            "choose a snapshot with --step."
        )
    check_pair_matches(location)
    name = _usable_name(_name_of_run(settings.run) if settings.name is None else settings.name)
    steps, why = _choose_steps(settings, location, folders)
    snapshots = [_open_snapshot(settings, folder, step) for folder, step in zip(folders, steps, strict=False)]

    origins = [Origins(snapshot.location, snapshot.metadata, settings.cache) for snapshot in snapshots]
    if snapshots[0].lora:
        model = origins[0].base("give --model-path", settings.model_path)
        for other in origins[1:]:
            other.base("give --model-path", model.name)  # only a check: raises if this expert's base weights differ
    else:
        model = open_model(snapshots[0].location, settings.cache)
    base_files = model.single_files
    if not snapshots[0].lora and is_weight_file(snapshots[0].metadata.base_model or ""):
        with suppress(RequestError):  # a fine-tune does without its base, and then names ComfyUI's usual files
            base_files = origins[0].base("give --model-path", settings.model_path).single_files
    metadata = origins[0].metadata_with_dataset()
    loras = tuple(snapshot.lora for snapshot in snapshots if snapshot.lora)
    trained = replace(model, loras=loras, metadata=metadata if metadata.student else model.metadata)
    if trained.sparsity is not None:
        raise RequestError(
            f"{settings.run} was trained with sparse attention (VSA), which ComfyUI and diffusers cannot run. Share "
            f"{snapshots[0].location} as it is, which names no path of this machine."
        )
    if len(snapshots) > 1:
        trained = replace(trained, metadata=trained.metadata.replace(expert=None))
    student = whole_student_of(trained)
    return Selection(location, name, steps, why, snapshots, model, metadata, student, base_files, settings.cache)


def _choose_steps(settings: ExportSettings, location: str, folders: list[RunFolder]) -> tuple[Steps, str]:
    available = [sorted(exports_by_step(folder)) for folder in folders]
    for folder, steps in zip(folders, available, strict=True):
        if not steps:
            remedy = "Export it when it has got further"
            if available[0]:
                remedy += f", or give {folders[0].storage.root} for the high-noise expert alone"
            raise RequestError(f"{folder.storage.root} has no snapshot yet. {remedy}.")

    if settings.step:
        given = Steps.parse(settings.step)
        if len(folders) == 1 and given.high != given.low:
            raise RequestError(f"{settings.run} trained one transformer, so it has one step. Give --step {given.high}.")
        for folder, steps, step in zip(folders, available, given, strict=False):
            if step not in steps:
                choices = ", ".join(map(str, steps))
                raise RequestError(f"{folder.storage.root} has no snapshot of step {step}. Choose from {choices}.")
        return given, "as asked"
    if chosen := read_chosen_step(location, by_user=True):
        return chosen, "which you chose on the comparison's page"
    if chosen := read_chosen_step(location):
        return chosen, "which `fvflow compare` chose"
    if not all(folder.has_summary() for folder in folders):
        log.warning("The run is unfinished, so its newest snapshot is exported.")
    newest = [_newest_step(folder, steps) for folder, steps in zip(folders, available, strict=True)]
    return Steps(newest[0], newest[-1]), "the newest"


def _newest_step(folder: RunFolder, steps: list[int]) -> int:
    """A finished run ends at its export. A later snapshot is from an attempt that crashed and was given up."""
    final = folder.export_metadata(EXPORT).steps if folder.has_summary() else None
    return final or steps[-1]


def _open_snapshot(settings: ExportSettings, folder: RunFolder, step: int) -> Snapshot:
    location, metadata = exports_by_step(folder)[step]
    repository = repository_of(location, settings.cache)
    lora = None
    if DIFFUSERS_FILE in repository.names() or metadata.adapter_only:
        (lora,) = loras_of(repository, settings.cache)
    return Snapshot(folder, location, step, metadata, lora)


def _name_of_run(location: str) -> str:
    """Return the folder's name. A pipeline's train/ and a pair's high/ and low/ take the name of the folder above."""
    name = name_of(location)
    above = parent(location)
    names_the_user = above == str(Path.home()) if is_local(location) else "/" not in above.partition("://")[2]
    sibling = {"train": "dataset", EXPERTS[0]: EXPERTS[1], EXPERTS[1]: EXPERTS[0]}.get(name)
    if sibling and not names_the_user and sibling in Storage(above).children():
        return _name_of_run(above)
    return name


def _usable_name(name: str) -> str:
    """Keep only the characters that are plain in a file's name on every system, in a URL and in ComfyUI."""
    plain = re.sub(r"[^\w.-]+|\.{2,}", "_", name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip("._-")
    if not plain:
        raise RequestError(f"The name '{name}' has no letter or digit to name the files by. Give another --name.")
    return plain
