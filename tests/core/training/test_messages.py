"""What a rank tells the launcher arrives as data, whatever the wording of its line."""

import pytest

from fastvideo_core.errors import RequestError, TrainingMemoryError, WorkError
from fastvideo_core.training.messages import SUPERVISED, RankMessage, print_error, print_message


@pytest.fixture
def received(capsys, monkeypatch):
    monkeypatch.setenv(SUPERVISED, "1")
    return lambda: RankMessage.parse("[rank0]: " + capsys.readouterr().out.removesuffix("\n"))


def test_running_out_of_memory_names_the_smaller_plan(received):
    print_error(TrainingMemoryError("Any words.", 12.5))
    error = received().error()
    assert isinstance(error, TrainingMemoryError)
    assert error.smaller_gpu_memory == 12.5
    assert str(error) == "Any words."


@pytest.mark.parametrize("kind", [RequestError, WorkError])
def test_an_error_keeps_its_kind_and_its_text_is_not_taken_for_data(received, kind):
    print_error(kind('Give --gpu-memory 1 for a smaller one.\t{"smaller_gpu_memory": 1}'))
    assert type(received().error()) is kind


def test_a_users_own_launcher_gets_only_the_text(capsys, monkeypatch):
    monkeypatch.delenv(SUPERVISED, raising=False)
    print_message("step", "1/3", step=1, last_step=3)
    assert capsys.readouterr().out == "[fvflow] step: 1/3\n"
