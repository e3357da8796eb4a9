"""`fvflow status`: recognises what kind of folder it is given, and returns that folder's status and costs."""

from fastvideo_core.curation.folder import RECORD, CurationStatus, curation_status
from fastvideo_core.dataset.activity import Cost, Costs
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.dataset.status import DatasetStatus, dataset_status
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.report.costs import CostSummary, read_ledger
from fastvideo_core.training.run_folder import LAUNCH, SETTINGS
from fastvideo_core.training.status import TrainingStatus, holds_run, pair_status, training_status

AnyStatus = CurationStatus | DatasetStatus | TrainingStatus

# The stages after dataset/ in `fvflow run` or `distill`: each folder, and the entries that show the stage has started.
_LATER_STAGES = {"rollouts": {RECORDS_FOLDER}, "ode_init": {SETTINGS, LAUNCH}, "train": {SETTINGS, LAUNCH, *EXPERTS}}
# The stages of `fvflow run` and `distill`, in their order, each with its default folder.
STAGE_FOLDERS = {
    "curate": "curation",
    "preprocess": "dataset",
    "rollouts": "rollouts",
    "ode_init": "ode_init",
    "train": "train",
    "validate": "validation",
    "compare": "comparison",
    "evaluate": "evaluation",
    "judge": "judgement",
}
_STAGE_OF_KIND = {"curation": "curate", "dataset": "preprocess", "training": "train"}


def folder_status(location: str) -> AnyStatus:
    """Describe a curation, a dataset or a training run. For a pipeline, describe the stage that it has reached."""
    status = _status_of_stage(location)
    if isinstance(status, Costs):
        return status.model_copy(update={"spent_in_all": _spent_in_all(status.output_dir, status.spent_in_all)})
    return status


def folder_costs(location: str, status: AnyStatus, gpu_hour_price: float | None) -> CostSummary:
    """Return the hours of the folder that has this status, and of the stages' folders within it."""
    names = Storage(location).children()
    folders = {stage: join(location, name) for stage, name in STAGE_FOLDERS.items() if name in names}
    if status.output_dir == location:  # one stage's own folder, which is where `compare` writes by default
        folders = {stage: folder for stage, folder in folders.items() if stage == "compare"}
        folders = {_STAGE_OF_KIND[status.kind]: location} | folders
    hours = {}
    for stage, folder in folders.items():
        if folder == status.output_dir and isinstance(status, Costs):
            hours[stage] = status.spent_in_all
        else:
            hours[stage] = _spent_in_all(folder, recorded_hours(folder))
    return CostSummary(spent_in_all=hours, gpu_hour_price=gpu_hour_price)


def recorded_hours(location: str) -> Cost:
    """Return the hours that a dataset or a training run has recorded itself. Other folders record none."""
    storage = Storage(location)
    training = _training_status(location, storage.children())
    return training.spent_in_all if training else read_manifest(storage).usage.spent_in_all


def _spent_in_all(location: str, recorded: Cost) -> Cost:
    """Return the larger count. Only the ledger has killed attempts in full, and it lacks work done from Python."""
    return max(read_ledger(location) or Cost(), recorded, key=lambda cost: (cost.gpu_hours, cost.worker_hours))


def _training_status(location: str, names: list[str]) -> TrainingStatus | None:
    if holds_run(Storage(location), names):
        return training_status(location)
    experts = (Storage(join(location, expert)) for expert in EXPERTS if expert in names)
    if any(holds_run(expert, expert.children()) for expert in experts):
        return pair_status(location)
    return None


def _status_of_stage(location: str) -> AnyStatus:
    storage = Storage(location)
    names = storage.children()
    if training := _training_status(location, names):
        return training
    if RECORDS_FOLDER in names and storage.size(RECORD):
        return curation_status(location)
    if "curation" in names:
        curation = curation_status(join(location, "curation"))
        if curation.state != "complete" or "dataset" not in names:
            return curation
    if "dataset" not in names:
        return dataset_status(location)
    status: AnyStatus = dataset_status(join(location, "dataset"))
    for stage, markers in _LATER_STAGES.items():
        folder = join(location, stage)
        if status.state == "complete" and markers.intersection(Storage(folder).children()):
            status = _status_of_stage(folder)
    return status
