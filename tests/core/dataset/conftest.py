import shutil

import pytest

from tests.support.datasets import build
from tests.support.media import sidecar_folder


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Four clips in `in`, and their two shards in `out`. No test may change them."""
    root = tmp_path_factory.mktemp("sound")
    build(sidecar_folder(root / "in", 4), root / "out", samples_per_file=2)
    return root


@pytest.fixture
def dataset(sound, tmp_path):
    return shutil.copytree(sound / "out", tmp_path / "out")
