"""Without the extra, curating is refused with its remedy, and everything else works."""

import subprocess
import sys

import pytest

from fastvideo_core import CurationSettings
from fastvideo_core.curation.worker import Annotator, WorkItem
from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from tests.support.footage import curate

REMEDY = r"opencv-python-headless.*pip install 'fastvideo-flows\[curation\]'"


@pytest.fixture
def _no_opencv(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)


@pytest.mark.usefixtures("_no_opencv")
def test_curating_is_refused_before_anything_is_read_or_written(tmp_path):
    with pytest.raises(RequestError, match=REMEDY):
        curate(tmp_path / "absent", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("_no_opencv")
def test_a_worker_that_lacks_it_says_the_same(tmp_path):
    worker = Annotator(CurationSettings(input=tmp_path, output_dir=tmp_path / "out"), {})
    with pytest.raises(RequestError, match=REMEDY):
        worker.annotate("scan", [WorkItem(File(str(tmp_path / "a.mp4"), 1, ""))])


def test_the_driver_status_and_the_report_do_not_import_it():
    modules = "fastvideo_core.curation.run, fastvideo_core.report.status, fastvideo_core.report.page"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['cv2'] = None; import {modules}"], check=True)
