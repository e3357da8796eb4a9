"""Tests of stopping training with a signal, which each test raises from inside the work to be interrupted."""

import itertools
import signal

import pytest
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d

from fastvideo_core.errors import FvflowError
from fastvideo_core.sampling import loop as sampling
from fastvideo_core.training.saving import export
from fastvideo_core.training.trainer import Trainer
from tests.support.training import assert_identical, column, metrics, slow, trained

RUN = {"max_train_steps": 4, "ema_decay": 0.5, "lr_scheduler": "cosine", "train_batch_size": 2}
WITH_VALIDATION = {"validation_steps": 2, "validation_sampling_steps": "2"}


@pytest.fixture(scope="module")
def uninterrupted(data, tmp_path_factory):
    trained(data / "t2v", run := tmp_path_factory.mktemp("straight"), **RUN)
    return run


@pytest.fixture
def run_until_signal(data, tmp_path):
    """Return a function that trains, signals when `owner.name` is called and `when()` holds, and returns the error."""

    def run(owner, name, when, how=signal.SIGTERM, **options):
        original = getattr(owner, name)

        def signalling(*arguments, **named):
            if when():
                signal.raise_signal(how)
            return original(*arguments, **named)

        def unhandled(*_):
            pytest.fail("the signal would have ended the rank")

        before = signal.signal(how, unhandled)
        try:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(FvflowError) as stopped:  # noqa: PT012
                patch.setattr(owner, name, signalling)
                trained(data / "t2v", tmp_path, **RUN, **options)
        finally:
            assert signal.signal(how, before) is unhandled
        assert stopped.value.exit_status == 130
        return str(stopped.value)

    return run


@pytest.mark.parametrize("how", [signal.SIGTERM, slow(signal.SIGINT)], ids=lambda how: how.name)
def test_signal_saves_the_current_step_and_the_run_resumes_bit_for_bit(
    data, tmp_path, uninterrupted, run_until_signal, how
):
    steps = itertools.count(1)
    message = run_until_signal(Trainer, "step", lambda: next(steps) == 3, how)
    assert message == "Interrupted with a checkpoint at step 3. The same command goes on from there."
    assert column(metrics(tmp_path), "step") == [1, 2, 3]
    assert not {"export", "summary.json"} & {path.name for path in tmp_path.iterdir()}
    trained(data / "t2v", tmp_path, **RUN)
    assert_identical(uninterrupted, tmp_path)


@pytest.mark.parametrize(
    ("owner", "name", "options", "result"),
    [
        slow(sampling, "guided_velocity", WITH_VALIDATION, "validation/step_2.json"),
        slow(WanDecoder3d, "forward", WITH_VALIDATION, "validation/step_2.json"),
        slow(export, "gather_tensor", {"weight_only_checkpointing_steps": 2}, "export-2"),
        (export, "save_file", {"weight_only_checkpointing_steps": 2}, "export-2"),
    ],
    ids=["sampling", "decoding", "gathering", "writing"],
)
def test_signal_abandons_validation_or_export_which_is_redone_on_resume(
    data, tmp_path, uninterrupted, run_until_signal, owner, name, options, result
):
    assert "checkpoint at step 2." in run_until_signal(owner, name, lambda: len(metrics(tmp_path)) == 2, **options)
    assert not (tmp_path / result).exists()
    trained(data / "t2v", tmp_path, **RUN, **options)
    assert (tmp_path / result).exists()
    assert_identical(uninterrupted, tmp_path)


def test_signal_before_the_first_step_reports_no_checkpoint(tmp_path, run_until_signal):
    assert "before any checkpoint" in run_until_signal(sampling, "guided_velocity", lambda: True, **WITH_VALIDATION)
    assert not list(tmp_path.glob("checkpoints/*"))
