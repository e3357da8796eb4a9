"""The settings of `fvflow report`."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from fastvideo_core.config.settings import Location, Settings


class ReportSettings(Settings):
    """Where a report goes, and how many videos it shows."""

    heading = "Previews"
    main_flags = ("output_file",)

    output_file: Location | None = None
    """Where the page goes. Default: report.html in the folder itself."""
    previews: NonNegativeInt = 6
    """How many rows, and how many generated videos, are shown. At 0 no model is loaded."""
    preview_frames: PositiveInt = 33
    """The most frames that are decoded from a row."""

    decodes_rows: ClassVar[bool] = True


class ModelFreeReportSettings(ReportSettings):
    """For a report that a flow's driver writes: it has the generated videos, and no stored rows."""

    decodes_rows = False
