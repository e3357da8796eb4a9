"""`fvflow status` on whichever folder it is given."""

from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.store.status import DatasetStatus, dataset_status
from fastvideo_core.training.run_folder import SETTINGS
from fastvideo_core.training.status import TrainingStatus, training_status


def folder_status(location: str) -> DatasetStatus | TrainingStatus:
    """Describe a dataset or a training run. Of a pipeline's folder, that is the dataset until training has begun."""
    names = Storage(location).children()
    if SETTINGS in names:
        return training_status(location)
    if "dataset" not in names:
        return dataset_status(location)
    dataset, run = dataset_status(join(location, "dataset")), join(location, "train")
    return training_status(run) if dataset.state == "complete" and Storage(run).size(SETTINGS) else dataset
