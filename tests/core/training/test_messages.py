"""Tests that a rank's messages reach the launcher as structured data, independent of their wording."""

import pytest

from fastvideo_core.errors import RequestError, TrainingMemoryError, WorkError
from fastvideo_core.training.messages import SUPERVISED, RankMessage, print_error, print_message


@pytest.fixture
def received(capsys, monkeypatch):
    """Return a function that parses the captured output as the launcher would."""
    monkeypatch.setenv(SUPERVISED, "1")
    return lambda: RankMessage.parse("[rank0]: " + capsys.readouterr().out.removesuffix("\n"))


def test_out_of_memory_error_carries_the_smaller_gpu_memory(received):
    print_error(TrainingMemoryError("Any words.", 12.5))
    error = received().error()
    assert isinstance(error, TrainingMemoryError)
    assert error.smaller_gpu_memory == 12.5
    assert str(error) == "Any words."


@pytest.mark.parametrize("kind", [RequestError, WorkError])
def test_error_keeps_its_type_and_its_text_is_not_parsed_as_data(received, kind):
    print_error(kind('Give --gpu-memory 1 for a smaller one.\t{"smaller_gpu_memory": 1}'))
    assert type(received().error()) is kind


def test_unsupervised_rank_prints_only_the_text(capsys, monkeypatch):
    monkeypatch.delenv(SUPERVISED, raising=False)
    print_message("step", "1/3", step=1, last_step=3)
    assert capsys.readouterr().out == "[fvflow] step: 1/3\n"
