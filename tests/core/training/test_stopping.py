"""A signal to a rank, which the test sends to its own process from within the work that it is to interrupt."""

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
WATCHED = {"validation_steps": 2, "validation_sampling_steps": "2"}


@pytest.fixture(scope="module")
def straight(data, tmp_path_factory):
    trained(data / "t2v", run := tmp_path_factory.mktemp("straight"), **RUN)
    return run


@pytest.fixture
def interrupted(data, tmp_path):
    """Run until `owner.name` is called and `when` holds. Returns the message."""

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
def test_the_step_under_way_is_saved_and_the_same_request_resumes_bit_for_bit(
    data, tmp_path, straight, interrupted, how
):
    steps = itertools.count(1)
    message = interrupted(Trainer, "step", lambda: next(steps) == 3, how)
    assert message == "Interrupted with a checkpoint at step 3. The same command goes on from there."
    assert column(metrics(tmp_path), "step") == [1, 2, 3]
    assert not {"export", "summary.json"} & {path.name for path in tmp_path.iterdir()}
    trained(data / "t2v", tmp_path, **RUN)
    assert_identical(straight, tmp_path)


@pytest.mark.parametrize(
    ("owner", "name", "options", "result"),
    [
        slow(sampling, "guided_velocity", WATCHED, "validation/step_2.json"),
        slow(WanDecoder3d, "forward", WATCHED, "validation/step_2.json"),
        slow(export, "gather_tensor", {"weight_only_checkpointing_steps": 2}, "export-2"),
        (export, "save_file", {"weight_only_checkpointing_steps": 2}, "export-2"),
    ],
    ids=["sampling", "decoding", "gathering", "writing"],
)
def test_a_validation_or_an_export_is_given_up_for_the_checkpoint_and_made_on_resuming(
    data, tmp_path, straight, interrupted, owner, name, options, result
):
    assert "checkpoint at step 2." in interrupted(owner, name, lambda: len(metrics(tmp_path)) == 2, **options)
    assert not (tmp_path / result).exists()
    trained(data / "t2v", tmp_path, **RUN, **options)
    assert (tmp_path / result).exists()
    assert_identical(straight, tmp_path)


def test_a_signal_before_the_first_step_claims_no_checkpoint(tmp_path, interrupted):
    assert "before any checkpoint" in interrupted(sampling, "guided_velocity", lambda: True, **WATCHED)
    assert not list(tmp_path.glob("checkpoints/*"))
