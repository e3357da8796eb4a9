"""The settings of `fvflow report`."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from fastvideo_core.config.settings import Location, Settings


class ReportSettings(Settings):
    """Where a report goes, and how many videos it shows."""

    heading = "Previews"
    main_flags = ("output_file",)

    output_file: Location | None = None
    """The HTML file to write. Default: report.html in the folder that is reported on."""
    previews: NonNegativeInt = 6
    """Number of dataset rows, and of generated videos, to show. At 0 no model is loaded."""
    preview_frames: PositiveInt = 33
    """Maximum number of frames to decode for the preview of a dataset row."""

    decodes_rows: ClassVar[bool] = True
    shows_clips: ClassVar[bool] = True


class ModelFreeReportSettings(ReportSettings):
    """Settings for a report that a flow's driver writes. It loads no model, so it shows no dataset rows."""

    decodes_rows = False


class ServedReportSettings(ModelFreeReportSettings):
    """Settings for a folder's served page. A curation's clips have pages of their own there."""

    shows_clips = False
