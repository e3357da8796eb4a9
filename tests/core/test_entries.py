"""Tests of the library's entry points for building a dataset, training and generating, as the manual shows them."""

import pytest

from fastvideo_core import DatasetSettings, TrainSettings, ValidationSettings, open_dataset
from fastvideo_core.config.settings import FLOW_KEYS
from flows.settings import PreprocessSettings, TrainFlowSettings, ValidateSettings
from tests.support import reference
from tests.support.manual import code_below
from tests.support.media import sidecar_folder


def test_python_guide_example_builds_trains_and_generates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sidecar_folder(tmp_path / "clips", 1, height=72, width=128)
    exec(code_below("docs/guides/python.md", "In your own process"), names := {})
    assert len(open_dataset("data")) == 1
    assert names["trained"].steps == 2
    assert reference.frames(names["scores"].videos[0].video, 99).shape == (9, 3, 32, 48)


@pytest.mark.parametrize(
    ("own", "flows", "more"),
    [
        (DatasetSettings, PreprocessSettings, {"input": "/clips"}),
        (TrainSettings, TrainFlowSettings, {"data_path": "/data"}),
        (ValidationSettings, ValidateSettings, {}),
    ],
)
def test_library_accepts_flow_settings_and_logs_the_ignored_keys(own, flows, more, caplog):
    given = {"model_path": "tiny", "output_dir": "/out", "seed": 7} | more
    flow_settings = flows.parse(given | {"ray-address": "auto"})
    assert flows.model_fields.keys() - own.model_fields.keys() <= FLOW_KEYS
    assert (
        own.coerce(flow_settings).model_dump()
        == own.coerce(flow_settings.model_dump()).model_dump()
        == own.parse(given).model_dump()
    )
    assert "ray_address is a setting of the flow" in caplog.text
