"""`fvflow status`: recognises what kind of folder it is given, and returns that folder's status."""

from fastvideo_core.curation.folder import RECORD, CurationStatus, curation_status
from fastvideo_core.dataset.status import DatasetStatus, dataset_status
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.training.run_folder import SETTINGS
from fastvideo_core.training.status import TrainingStatus, pair_status, training_status

FolderStatus = CurationStatus | DatasetStatus | TrainingStatus

# The stages after dataset/ in `fvflow run` or `distill`: each folder, and the entries that show the stage has started.
_LATER_STAGES = {"rollouts": {RECORDS_FOLDER}, "ode_init": {SETTINGS}, "train": {SETTINGS, *EXPERTS}}


def folder_status(location: str) -> FolderStatus:
    """Describe a curation, a dataset or a training run. For a pipeline, describe the stage that it has reached."""
    storage = Storage(location)
    names = storage.children()
    if SETTINGS in names:
        return training_status(location)
    if any(expert in names and Storage(join(location, expert)).size(SETTINGS) for expert in EXPERTS):
        return pair_status(location)
    if RECORDS_FOLDER in names and storage.size(RECORD):
        return curation_status(location)
    if "curation" in names:
        curation = curation_status(join(location, "curation"))
        if curation.state != "complete" or "dataset" not in names:
            return curation
    if "dataset" not in names:
        return dataset_status(location)
    status: FolderStatus = dataset_status(join(location, "dataset"))
    for stage, markers in _LATER_STAGES.items():
        folder = join(location, stage)
        if status.state == "complete" and markers.intersection(Storage(folder).children()):
            status = folder_status(folder)
    return status
