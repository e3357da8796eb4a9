"""`plan --verdicts` replaces only its own file."""

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.preprocess.plan_checks import verdicts_path, write_verdicts


def test_a_users_table_is_not_replaced(tmp_path):
    (table := tmp_path / "metadata.jsonl").write_text('{"file_name": "a.mp4", "caption": "a kite"}\n')
    with pytest.raises(RequestError, match="no file of verdicts"):
        verdicts_path(table)


def test_earlier_verdicts_may_be_replaced(tmp_path):
    write_verdicts(file := tmp_path / "v.jsonl", [{"verdict": "keep", "provisional": False}])
    assert verdicts_path(file) == file
