"""The settings of `fvflow export`."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from fastvideo_core.config.settings import Location, Settings, Text
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families.settings import ModelPath
from fastvideo_core.training.chosen_step import StepText

_REPOSITORY = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]{0,95})/?", re.ASCII)


def _repository_id(text: str) -> str:
    match = _REPOSITORY.fullmatch(text)
    if not match or re.search(r"--|\.\.|[.-]$|\.git$", match[1]):
        raise ValueError("write the repository as owner/name, in letters, digits, underscores and single - or .")
    return match[1]


class ExportSettings(Settings):
    """Which step of a run to share, under which name, and where."""

    heading = "Exporting"

    run: Location
    """The run to export: the --output-dir of `fvflow train`, `run` or `distill`. It may still be training."""
    step: StepText | None = None
    """The snapshot's step, such as 500 or high=500,low=1000. Default: the one that you or `compare` chose,
    or else the newest."""
    name: Text | None = None
    """The name that the files and the model card carry. Default: the name of the run's folder."""
    output_dir: Location | None = None
    """The folder for the files. Default: share/NAME_stepN in the run's folder."""
    push_to: Annotated[Text, AfterValidator(_repository_id)] | None = None
    """Also upload the files to this repository on the Hugging Face Hub, as owner/name. A new one is private."""
    public: bool = False
    """With --push-to, make a new repository public, or allow the upload to one that is public already."""
    model_path: ModelPath | None = None
    """The base model, if it has moved. Other weights are refused. Default: the one that the run was trained from."""
    cache_dir: Location | None = None
    """Where downloads and file metadata are kept. Default: $FVFLOW_CACHE_DIR, or ~/.cache/fvflow and $HF_HOME."""

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_dir)

    @model_validator(mode="after")
    def _check_public_has_repository(self) -> Self:
        if self.public and not self.push_to:
            raise ValueError("--public applies only to an upload. Give --push-to OWNER/NAME too")
        return self
