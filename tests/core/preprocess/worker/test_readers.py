"""Tests the threads that decode clips ahead of the models."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from fastvideo_core.preprocess.worker import clips
from tests.support.datasets import screened
from tests.support.media import sidecar_folder


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(("has_gpu", "expected"), [(False, 1), (True, 3)])
def test_reader_threads_use_one_torch_thread_unless_the_models_run_on_a_gpu(tmp_path, monkeypatch, has_gpu, expected):
    screening = screened(sidecar_folder(tmp_path, 3), tmp_path / "out")
    samples = screening.screened.samples
    in_readers = []
    measure = clips.measure
    monkeypatch.setattr(clips, "measure", lambda frames: in_readers.append(torch.get_num_threads()) or measure(frames))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    with closing(clips.ClipReader(screening.settings.cache, decode_timeout=60, ahead=2)) as reader:
        in_worker = [torch.get_num_threads() for _ in reader.read(samples)]
    assert in_readers == [expected] * len(samples)
    assert in_worker == [3] * len(samples)
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 3
