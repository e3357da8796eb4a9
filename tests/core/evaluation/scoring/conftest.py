import pytest

from fastvideo_core import evaluate_videos
from tests.support import vision
from tests.support.media import sidecar_folder


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return {"picture_model": vision.picture_model(folder / "dino"), "text_model": vision.text_model(folder / "siglip")}


@pytest.fixture
def clips(tmp_path):
    return sidecar_folder(tmp_path / "clips", 3)


@pytest.fixture
def evaluate(tmp_path):
    """Evaluate into tmp_path/out. The suite is offline, so the default encoders are unavailable."""
    return lambda *videos, **options: evaluate_videos({"videos": videos, "output_dir": tmp_path / "out"} | options)
