"""Tests of reading and writing an export's fvflow.json, including files from earlier releases."""

import json
import shutil
from pathlib import Path

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.families import open_model
from tests.support import reference

RELEASED = sorted((Path(__file__).parents[2] / "released").rglob("fvflow.json"))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_metadata_from_earlier_releases_round_trips_unchanged(path, tmp_path):
    stored = json.loads(path.read_text())
    ExportMetadata.from_stored(stored).write(tmp_path)
    assert json.loads((tmp_path / "fvflow.json").read_text()) == stored


def test_student_json_is_preserved_exactly_so_that_cache_keys_stay_stable():
    metadata = ExportMetadata.from_stored({"student": {"timesteps": [1000, 500], "flow_shift": 5}})
    assert json.dumps(metadata.replace(steps=1).student) == '{"timesteps": [1000, 500], "flow_shift": 5}'


def test_model_with_damaged_metadata_is_refused(tmp_path):
    model = shutil.copytree(reference.T2V, tmp_path / "model")
    (model / "fvflow.json").write_text(json.dumps({"steps": "many"}))
    with pytest.raises(RequestError, match=r"fvflow\.json of .* is damaged"):
        open_model(str(model), Cache())
