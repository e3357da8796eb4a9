"""Fixtures that build one small dataset and give each test its own copy."""

import shutil

import pytest

from tests.support.datasets import build
from tests.support.media import sidecar_folder


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """Return a folder with four clips in `in` and their two-shard dataset in `out`. Tests must not change it."""
    root = tmp_path_factory.mktemp("sound")
    build(sidecar_folder(root / "in", 4), root / "out", samples_per_file=2)
    return root


@pytest.fixture
def dataset(intact, tmp_path):
    """Return a copy of the intact dataset that the test may change."""
    return shutil.copytree(intact / "out", tmp_path / "out")
