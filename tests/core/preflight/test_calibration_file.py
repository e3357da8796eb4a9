"""`calibrate --output-file` replaces only its own file."""

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.preflight.calibrate import calibrate
from fastvideo_core.preflight.settings import CalibrationSettings


def test_a_file_that_is_no_calibration_is_not_replaced(tmp_path):
    (prompts := tmp_path / "prompts.json").write_text('[{"caption": "a kite"}]')
    given = {"model_path": "tiny", "input": prompts, "preprocess_task": "text_only", "output_file": prompts}
    with pytest.raises(RequestError, match="is no calibration"):
        calibrate(CalibrationSettings.parse(given))
