"""Tests of how a run measures and chooses the share of rows in attention's backward pass."""

import shutil
import statistics

import pytest
import torch

from benchmarks.published import write_configs
from benchmarks.tracing import traced_flops
from fastvideo_core import write_rows
from fastvideo_core.files.cache import Cache
from fastvideo_core.keys import seed_of
from fastvideo_core.models import sampled_attention
from fastvideo_core.models.devices import raise_compile_errors
from fastvideo_core.models.families import open_model
from fastvideo_core.models.sampled_attention import RowSampling
from fastvideo_core.training.backward_share import SampledBackward, best_share
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.saving.history import VarianceMeasurement, read_checkpoint
from fastvideo_core.training.summaries import TrainSummary
from fastvideo_core.training.trainer import Trainer
from tests.support import reference
from tests.support.trainers import trainer_of
from tests.support.training import (
    CPU,
    assert_identical,
    assert_same_update,
    column,
    interrupted_in_step,
    metrics,
    on_ranks,
    settings_for,
    slow,
    steps_of,
    summary,
    trained,
    weights,
)

LONG = (5, 32, 32)  # latent frames, rows and columns, which make 1,280 tokens
LONGER = (5, 32, 40)
SHORT = (1, 8, 8)


def write_dataset(path, sizes):
    random = torch.Generator().manual_seed(0)
    rows = (
        {"id": str(number), "vae_latent": torch.randn(16, *size, generator=random), "text_embedding": torch.ones(4, 32)}
        for number, size in enumerate(sizes)
    )
    write_rows(path / "rows.parquet", "t2v", rows, latents_normalized=True)
    return path / "rows.parquet"


@pytest.fixture(scope="module")
def long_clips(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("long"), [LONG] * 4)


@pytest.fixture(scope="module")
def sampled_run(long_clips, tmp_path_factory):
    trained(long_clips, run := tmp_path_factory.mktemp("sampled"))
    return run


@pytest.fixture(scope="module")
def exact_run(long_clips, tmp_path_factory):
    trained(long_clips, run := tmp_path_factory.mktemp("exact"), exact_backward=True)
    return run


def shares(run):
    return [line.get("backward_share") for line in metrics(run)]


def assert_samples_after_step_one(run):
    assert shares(run)[0] == 1
    assert max(shares(run)[1:]) < 1


def test_long_sequences_are_sampled_after_a_measured_step(sampled_run):
    assert_samples_after_step_one(sampled_run)


def test_measured_step_updates_with_the_exact_gradient(sampled_run, exact_run):
    assert metrics(sampled_run)[0]["grad_norm"] == metrics(exact_run)[0]["grad_norm"]
    assert metrics(sampled_run)[1]["train_loss"] == metrics(exact_run)[1]["train_loss"]


def test_sampled_step_has_another_gradient_of_about_the_same_size(sampled_run, exact_run):
    sampled, exact = (metrics(run)[1]["grad_norm"] for run in (sampled_run, exact_run))
    assert sampled != exact
    assert sampled == pytest.approx(exact, rel=0.2)


def test_summary_tells_the_share(sampled_run):
    line = f"visited 1 row in {round(1 / shares(sampled_run)[-1])},"
    assert any(line in block for block in TrainSummary.model_validate(summary(sampled_run)).describe())


def test_exact_backward_turns_it_off(exact_run):
    assert shares(exact_run) == [None] * 3


def test_short_sequences_are_exact_without_a_measurement(plain):
    assert shares(plain) == [None] * 3


def test_stills_between_long_clips_are_exact(tmp_path):
    lines = trained(write_dataset(tmp_path, [LONG, SHORT] * 2), tmp_path / "run", max_train_steps=4)
    tokens = [round(line["tokens_per_second"] * line["step_time"]) for line in lines]
    assert [share is None for share in shares(tmp_path / "run")] == [count == 16 for count in tokens]


def test_measured_variance_matches_that_of_the_whole_gradients(long_clips, sampled_run):
    trainer = trainer_of()
    seed = seed_of(trainer.settings.seed, "1", "attention rows 0")  # so that the same rows are drawn
    batch = Batch(steps_of(settings_for(long_clips, "unused"))[0], torch.ones(1))

    def gradient(share):
        trainer.denoiser.zero_grad()
        with RowSampling("CPU", 600, share, torch.Generator().manual_seed(seed)).applied():
            trainer.accumulate(1, batch)
        return [weight.grad for weight in trainer.denoiser.parameters()]

    exact = gradient(1)
    pairs = zip(gradient(1 / 8), exact, strict=True)
    ratios = [float((sampled - true).square().sum() / true.square().sum()) for sampled, true in pairs]
    variance = statistics.fmean(ratios, [true.numel() for true in exact])
    (record,) = read_checkpoint(str(sampled_run / "checkpoints/checkpoint-3")).variance_records.values()
    (measured,) = record.measurements
    assert measured.squared_norm == pytest.approx(min(1, metrics(sampled_run)[0]["grad_norm"] ** 2), rel=0.2)
    assert measured.added_variance[1 / 8] == pytest.approx(variance, rel=0.1)


@pytest.mark.parametrize("damage", [30.0, torch.nan], ids=["noisy", "not finite"])
def test_planted_bad_sampler_is_measured_and_not_used(long_clips, exact_run, tmp_path, monkeypatch, damage):
    draw_rows = sampled_attention.draw_rows

    def with_wrong_probabilities(norms, count, random):
        rows, probabilities = draw_rows(norms, count, random)
        return rows, torch.where(probabilities < 1, probabilities / damage, 1)  # which the kernel's check cannot see

    monkeypatch.setattr(sampled_attention, "draw_rows", with_wrong_probabilities)
    monkeypatch.setattr("fastvideo_core.training.backward_share.checked_kernel", lambda *_: "CPU")
    trained(long_clips, tmp_path)
    assert shares(tmp_path) == [1, 1, 1]
    assert_identical(tmp_path, exact_run)


@pytest.mark.parametrize(
    ("variances", "expected"),
    [((0.01, 0.02, 0.03), 1 / 8), ((0.013, 0.12, 1), 1 / 4), ((0.13, 1.6, 11), 1 / 2), ((0.34, 3.5, 84), 1)],
)
def test_share_with_the_least_arithmetic_to_a_given_loss_is_chosen(variances, expected):
    flops = {1: 100, 1 / 2: 75, 1 / 4: 62, 1 / 8: 56}
    added = dict(zip(flops, (0, *variances), strict=True))
    assert best_share([VarianceMeasurement(squared_norm=0.7, added_variance=added, flops=flops)]) == expected


def test_stop_during_a_measurement_saves_the_previous_step_and_resumes_exactly(long_clips, tmp_path):
    with interrupted_in_step(4):
        trained(long_clips, tmp_path / "stopped", max_train_steps=5)
    assert (tmp_path / "stopped/checkpoints/checkpoint-3/checkpoint.json").exists()
    trained(long_clips, tmp_path / "stopped", max_train_steps=5)
    trained(long_clips, tmp_path / "whole", max_train_steps=5)
    assert_identical(tmp_path / "stopped", tmp_path / "whole")


def test_losses_of_a_subclass_are_computed_once_a_step(long_clips):
    calls = []

    class Counting(Trainer):
        def losses(self, examples):
            calls.append(examples)
            return super().losses(examples)

    plain = trainer_of()
    batch = Batch(steps_of(settings_for(long_clips, "unused"))[0], torch.ones(1))
    Counting(plain.settings, plain.denoiser, plain.objective, CPU).step(1, [batch])
    assert len(calls) == 1


def test_flag_may_change_on_resuming(long_clips, sampled_run, tmp_path):
    trained(long_clips, shutil.copytree(sampled_run, tmp_path / "run"), max_train_steps=4, exact_backward=True)
    assert shares(tmp_path / "run")[3] is None


def test_other_data_is_measured_again(sampled_run, tmp_path):
    run = shutil.copytree(sampled_run, tmp_path / "run")
    trained(write_dataset(tmp_path, [LONGER]), run, max_train_steps=5, on_change="continue")
    assert read_checkpoint(str(run / "checkpoints/checkpoint-5")).variance_records[2048].steps == 2


@pytest.mark.parametrize("kind", ["attention", slow("full"), slow("ops")])
def test_recomputation_changes_nothing(long_clips, sampled_run, tmp_path, kind):
    trained(long_clips, tmp_path, enable_gradient_checkpointing_type=kind)
    assert_same_update(tmp_path, sampled_run, reference.T2V)


@pytest.mark.slow
def test_compiled_blocks_draw_the_same_rows(long_clips, sampled_run, tmp_path):
    torch._dynamo.utils.counters.clear()
    torch.compiler.reset()
    with raise_compile_errors():
        trained(long_clips, tmp_path, variants="training=compiled", enable_gradient_checkpointing_type="attention")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1  # for all shares, and without a break
    assert shares(tmp_path) == shares(sampled_run)
    assert_same_update(tmp_path, sampled_run, reference.T2V, tolerance=0.01)


def assert_near_update(run, exact, base=reference.T2V):
    """Assert that a sampled run has the losses of an exact one, and moved the weights in about its direction."""
    assert_samples_after_step_one(run)
    for name in ("train_loss", "grad_norm"):
        assert column(metrics(run), name) == pytest.approx(column(metrics(exact), name), rel=0.1)
    moved, exactly_moved, start = (
        torch.cat([each[name].flatten() for name in sorted(each)])
        for each in (weights(run / "export"), weights(exact / "export"), weights(base))
    )
    assert torch.cosine_similarity(moved - start, exactly_moved - start, dim=0) > 0.9


@pytest.mark.parametrize("options", [{"pack_tokens": 3000}, slow({"lora_rank": 4, "mixed_precision": "bf16"})])
def test_packs_and_loras_learn_as_with_the_exact_pass(tmp_path, options):
    data = write_dataset(tmp_path, [LONG, LONGER, SHORT] if "pack_tokens" in options else [LONG])
    trained(data, tmp_path / "sampled", **options)
    trained(data, tmp_path / "exact", exact_backward=True, **options)
    assert_near_update(tmp_path / "sampled", tmp_path / "exact")


@pytest.mark.slow
def test_sharded_and_sequence_parallel_ranks_learn_and_resume(long_clips, exact_run, tmp_path):
    on_ranks(
        2,
        settings_for(long_clips, tmp_path / "sequence", sp_size=2, enable_gradient_checkpointing_type="attention"),
        settings_for(long_clips, tmp_path / "sharded"),
        settings_for(long_clips, tmp_path / "resumed", max_train_steps=2),
        settings_for(long_clips, tmp_path / "resumed"),
    )
    trained(long_clips, tmp_path / "exact", train_batch_size=2, exact_backward=True)
    assert_near_update(tmp_path / "sequence", exact_run)
    assert_near_update(tmp_path / "sharded", tmp_path / "exact")
    assert_identical(tmp_path / "resumed", tmp_path / "sharded")


@pytest.mark.parametrize("share", [1 / 4, slow(1)])
def test_cost_of_a_full_size_step_matches_torchs_count(tmp_path, share):
    model = open_model(str(write_configs("Wan2.1-T2V-1.3B", tmp_path / "model", num_layers=2)), Cache())
    settings = settings_for("a", "b", model_path=model.name)
    counted = sum(traced_flops(settings, model, MemoryPlan("attention"), (16, 21, 60, 104), share))
    assert SampledBackward(settings, model, [], CPU).flops(32760, share) == pytest.approx(counted, rel=0.02)
