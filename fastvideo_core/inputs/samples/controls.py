"""Decides whether a dataset's samples have controls, and finds the file of each."""

from collections.abc import Sequence

from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Failure, Reason, Rejection
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.media.control_parts import CONTROL_PARTS
from fastvideo_core.models.control import ControlFormat
from fastvideo_core.models.geometry import Geometry

_ONLY_SOME_MODELS = "this model cannot follow a control. Give LTX-2 as --model-path"
_NO_CONTROL = Rejection(
    Reason.BAD_CONTROL, "It has no control, and the other rows have. Name one in its row, or remove the row."
)


def dataset_control_format(
    entries: Sequence[Entry], settings: ScreeningSettings, geometry: Geometry
) -> ControlFormat | None:
    """Return the format of the samples' controls, or None if they have none. Refuse what would have no effect."""
    if settings.compute_control:
        if not geometry.takes_control:
            raise RequestError(f"--compute-control is given, but {_ONLY_SOME_MODELS}, or leave it out.")
        CONTROL_PARTS.load(settings.compute_control)  # raises if there is no such part
        return settings.control_format
    column = next((entry.details.control.column for entry in entries if entry.details.control), None)
    if column and geometry.takes_control:
        return settings.control_format
    if column and "all" not in settings.ignore_columns:
        raise RequestError(
            f"The column '{column}' names controls, but {_ONLY_SOME_MODELS}, or read the table without them, with "
            f"--ignore-columns {column}."
        )
    if settings.control_downscale > 1:
        raise RequestError(
            "--control-downscale is for controls, and the input has none. Name them in a table's column "
            "'reference_video', give --compute-control edges, or leave it out."
        )
    return None


def check_validation_controls(rows: Sequence[ValidationRow], control_format: ControlFormat | None) -> None:
    """Refuse a prompt that could not be sampled with weights which are trained on a dataset of this format."""
    for row in rows:
        if row.control_path and not control_format:
            raise RequestError(f"{row.where} has a control, and the dataset's clips have none. Remove it.")
        if control_format and not (row.control_path or (control_format.computed and row.video_path)):
            raise RequestError(f"{row.where} has no control, and the dataset's clips have. Give it a control_path.")


def control_file_of(entry: Entry, control_format: ControlFormat | None) -> File | Rejection | Failure | None:
    """Return the file that an entry's control is read from, or why there is none. None means that none is needed."""
    control = entry.details.control
    if control_format is None:
        return None
    if control is None:
        return None if control_format.computed else _NO_CONTROL
    if isinstance(control.file, Rejection):
        return Rejection(Reason.BAD_CONTROL, f"Its control, in '{control.column}', is unusable. {control.file.detail}")
    if isinstance(control.file, Failure):
        return Failure(f"its control: {control.file}")
    return control.file
