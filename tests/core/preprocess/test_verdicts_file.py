"""Tests that `plan --verdicts` overwrites only a file of earlier verdicts."""

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.preprocess.plan_checks import verdicts_path, write_verdicts


def test_user_table_is_not_overwritten_with_verdicts(tmp_path):
    (table := tmp_path / "metadata.jsonl").write_text('{"file_name": "a.mp4", "caption": "a kite"}\n')
    with pytest.raises(RequestError, match="no file of verdicts"):
        verdicts_path(table)


def test_earlier_verdicts_file_can_be_overwritten(tmp_path):
    write_verdicts(file := tmp_path / "v.jsonl", [{"verdict": "keep", "provisional": False}])
    assert verdicts_path(file) == file
