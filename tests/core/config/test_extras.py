"""A feature whose extra is not installed is refused with the line that installs it."""

import sys

import pytest

from fastvideo_core.config.extensions import require_extra
from fastvideo_core.errors import RequestError


def test_a_missing_module_is_refused_with_its_purpose_and_its_extra():
    with pytest.raises(RequestError, match=r"^Flying needs wings, .* pip install 'fastvideo-flows\[flight\]'$"):
        require_extra("wings", "flight", "Flying")


def test_an_installed_module_passes_without_being_imported(tmp_path, monkeypatch):
    (tmp_path / "wings.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    require_extra("wings", "flight", "Flying")
    assert "wings" not in sys.modules
