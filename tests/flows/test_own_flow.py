"""Tests the manual's examples of a custom Prefect flow and a custom dataset part that runs on the Ray actors."""

import sys

import pytest

from tests.support import reference
from tests.support.datasets import raw_rows
from tests.support.extensions import example, installed
from tests.support.manual import code_below
from tests.support.media import sidecar_folder
from tests.support.processes import fvflow


def test_custom_flow_builds_a_dataset_with_a_custom_part(tmp_path, services, served, node_packages):
    clips = sidecar_folder(tmp_path / "in", 2)
    code = code_below("docs/guides/python.md", "In your own Prefect flow").replace(
        "**size", '**size, "max_width": 32, "extra_parts": "brightness"'
    )
    (tmp_path / "mine.py").write_text(f"{code}\nprint(refresh({str(clips)!r}, {str(tmp_path / 'out')!r}))")
    with installed(node_packages, *example("A part")):
        assert fvflow(program=(sys.executable, tmp_path / "mine.py"), env=services | served.env).json == 2
    rows = raw_rows(tmp_path / "out")
    assert len(rows) == 2
    for row in rows:
        expected = reference.frames(clips / row["file_name"], 9).float().mean(dim=(1, 2, 3)) / 255
        assert row["brightness"].tolist() == pytest.approx(expected.tolist(), abs=1e-5)
