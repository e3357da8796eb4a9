"""Tests `require_extra`, which tells the user how to install a missing optional dependency."""

import sys

import pytest

from fastvideo_core.config.extensions import require_extra
from fastvideo_core.errors import RequestError


def test_missing_module_error_names_the_feature_and_the_pip_command():
    with pytest.raises(RequestError, match=r"^Flying needs wings, .* pip install 'fastvideo-flows\[flight\]'$"):
        require_extra("wings", "flight", "Flying")


def test_installed_module_is_accepted_without_being_imported(tmp_path, monkeypatch):
    (tmp_path / "wings.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    require_extra("wings", "flight", "Flying")
    assert "wings" not in sys.modules
