"""`calibrate --output-file` replaces only its own file."""

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.preflight.calibrate import calibrate
from fastvideo_core.preflight.settings import CalibrationSettings


def test_calibrate_refuses_to_overwrite_an_unrelated_file(tmp_path):
    (prompts := tmp_path / "prompts.json").write_text('[{"caption": "a kite"}]')
    settings = {"model_path": "tiny", "input": prompts, "preprocess_task": "text_only", "output_file": prompts}
    with pytest.raises(RequestError, match="is no calibration"):
        calibrate(CalibrationSettings.parse(settings))
