"""Tests that without OpenCV, curation fails with installation instructions and other modules still import."""

import subprocess
import sys

import pytest

from fastvideo_core import CurationSettings
from fastvideo_core.curation.worker import Annotator, WorkItem
from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from tests.support.footage import curate

INSTALL_HINT = r"opencv-python-headless.*pip install 'fastvideo-flows\[curation\]'"


@pytest.fixture
def _no_opencv(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)


@pytest.mark.usefixtures("_no_opencv")
def test_curation_without_opencv_fails_before_reading_or_writing(tmp_path):
    with pytest.raises(RequestError, match=INSTALL_HINT):
        curate(tmp_path / "absent", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("_no_opencv")
def test_worker_without_opencv_gives_the_install_hint(tmp_path):
    worker = Annotator(CurationSettings(input=tmp_path, output_dir=tmp_path / "out"), {})
    with pytest.raises(RequestError, match=INSTALL_HINT):
        worker.annotate("scan", [WorkItem(File(str(tmp_path / "a.mp4"), 1, ""))])


def test_driver_status_and_report_modules_import_without_opencv():
    modules = "fastvideo_core.curation.run, fastvideo_core.report.status, fastvideo_core.report.page"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['cv2'] = None; import {modules}"], check=True)
