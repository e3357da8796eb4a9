"""`fvflow status` on whichever folder it is given."""

from fastvideo_core.curation.folder import RECORD, CurationStatus, curation_status
from fastvideo_core.dataset.status import DatasetStatus, dataset_status
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.training.run_folder import SETTINGS
from fastvideo_core.training.status import TrainingStatus, pair_status, training_status

FolderStatus = CurationStatus | DatasetStatus | TrainingStatus

# The folders that follow dataset/ in `fvflow run` or `fvflow distill`, each with the names that show it has begun.
_LATER_STAGES = {"rollouts": {RECORDS_FOLDER}, "ode_init": {SETTINGS}, "train": {SETTINGS, *EXPERTS}}


def folder_status(location: str) -> FolderStatus:
    """Describe a curation, a dataset or a training run. Of a pipeline's folder, the stage that it has reached."""
    names = (storage := Storage(location)).children()
    if SETTINGS in names:
        return training_status(location)
    if any(each in names and Storage(join(location, each)).size(SETTINGS) for each in EXPERTS):
        return pair_status(location)
    if RECORDS_FOLDER in names and storage.size(RECORD):
        return curation_status(location)
    if "curation" in names:
        curation = curation_status(join(location, "curation"))
        if curation.state != "complete" or "dataset" not in names:
            return curation
    if "dataset" not in names:
        return dataset_status(location)
    reached: FolderStatus = dataset_status(join(location, "dataset"))
    for stage, marks in _LATER_STAGES.items():
        if reached.state == "complete" and marks & {*Storage(folder := join(location, stage)).children()}:
            reached = folder_status(folder)
    return reached
