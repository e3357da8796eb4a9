"""`fvflow train` on real Prefect, Ray and torchrun."""

import signal

import pytest

from tests.support import reference
from tests.support.datasets import build
from tests.support.media import sidecar_folder, write_sample
from tests.support.processes import Run, as_flags, fvflow, ray_node
from tests.support.training import (
    ENDLESS,
    QUICK,
    assert_identical,
    assert_same_update,
    metrics,
    passed_in_own_network,
    ranks_of,
    trained,
)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A dataset with two clip lengths, so that ranks get batches of different shapes."""
    root = tmp_path_factory.mktemp("train")
    write_sample(sidecar_folder(root / "in", 2), "short.mp4", "short", count=5)
    (root / "prompts.json").write_text('[{"caption": "short", "video_path": "in/short.mp4"}]')
    build(root / "in", root / "data", frame_buckets="5", validation_dataset_file=root / "prompts.json")
    return root / "data"


def flags(dataset, output, **options):
    return as_flags(QUICK | {"data_path": dataset, "output_dir": output} | options)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"PREFECT_API_URL": None}], ids=["served", "no server"])
def test_training_retried_after_a_sigkill_matches_an_uninterrupted_run(tmp_path, dataset, services, changes):
    options = {
        "max_train_steps": 6,
        "checkpointing_steps": 3,
        "train_batch_size": 2,
        "ema_decay": 0.5,
        "lr_scheduler": "cosine",
    }
    trained(dataset, tmp_path / "straight", **options)
    # Validation follows the checkpoint, and takes long enough for the kill to land before step 6.
    validation_options = {"validation_steps": 3, "validation_sampling_steps": 20, "wandb_mode": "offline"}
    env = services | changes | {"WANDB_SERVICE": f"3-1-unix-{tmp_path}/callers"}  # which the ranks must not use
    run = Run("train", *flags(dataset, tmp_path / "run", **options, **validation_options), "--json", env=env)
    run.wait_for((tmp_path / "run/checkpoints/checkpoint-3/checkpoint.json").exists)
    ranks_of(run.mark)[0].kill()
    result = run.finish()
    assert result.status == 0, result.stderr
    assert result.json["resumed_from"] == 3, result.stderr
    assert_identical(tmp_path / "straight", tmp_path / "run")
    assert {path.name for path in (tmp_path / "run/validation").glob("*.json")} == {
        f"step_{step}.json" for step in (0, 3, 6)
    }
    run.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "cause"), [(2, "made no progress for 8 s"), (1, "A rank was killed")])
def test_stalled_rank_stops_all_ranks_and_the_retry_resumes_from_the_checkpoint(
    tmp_path, dataset, services, ranks, cause
):
    options = {"max_train_steps": 40, "checkpointing_steps": 20, "nproc_per_node": ranks, "stall_seconds": 8}
    run = Run("train", *flags(dataset, tmp_path, **options), "--json", env=services)
    run.wait_for(
        lambda: (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").read_text().count("\n") > 20
    )
    ranks_of(run.mark)[ranks - 1].suspend()
    result = run.finish()
    assert result.status == 0, result.stderr
    assert result.json["resumed_from"] == 20, result.stderr
    assert len(metrics(tmp_path)) == 40, result.stderr
    assert cause in result.stderr
    run.assert_nothing_is_left()


@pytest.mark.slow
def test_long_validation_is_not_mistaken_for_a_stall(tmp_path, dataset, services):
    options = {
        "nproc_per_node": 2,
        "stall_seconds": 8,
        "retries": 0,
        "validation_steps": 9,
        "validation_sampling_steps": 300,
    }
    assert fvflow("train", *flags(dataset, tmp_path, **options), "--json", env=services).json["steps"] == 3
    first, last = ((tmp_path / f"validation/step_{step}.json").stat().st_mtime for step in (0, 3))
    if last - first < 16:
        pytest.skip("validation was too quick on this machine to show anything")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_stopping_training_ends_torchrun_and_its_ranks(tmp_path, dataset, services, how):
    run = Run("train", *flags(dataset, tmp_path, nproc_per_node=2, **ENDLESS), env=services)
    run.wait_for((tmp_path / "metrics.jsonl").exists)
    run.process.send_signal(how)
    assert "Traceback" not in run.finish().stderr
    run.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"pack_tokens": 1}, 2, "are over --pack-tokens 1"),
        ({"learning_rate": 1e18, "nproc_per_node": 2}, 1, "not finite at step 2"),
    ],
)
def test_permanent_training_error_is_reported_once_and_not_retried(
    tmp_path, dataset, services, options, status, message
):
    assert fvflow("train", *flags(dataset, tmp_path, **options), env=services, status=status).stderr.count(message) == 1
    assert (tmp_path / "train.log").read_text().count("Root Cause") == 1


@pytest.mark.slow
def test_training_in_s3_writes_an_export_that_validates(dataset, bucket, services):
    build(dataset.parent / "in", f"{bucket}/data")
    summary = fvflow(
        "train", *flags(f"{bucket}/data", f"{bucket}/run", loader="streaming", lora_rank=2), "--json", env=services
    ).json
    validation = ["--model-path", summary["export"], "--output-dir", f"{bucket}/videos", "--num-inference-steps", 1]
    assert len(fvflow("validate", *validation, "--json", env=services).json["videos"]) == 2


@pytest.mark.slow
def test_training_on_two_ray_nodes_matches_a_single_process(request, tmp_path, report_sink):
    if passed_in_own_network(request, tmp_path):
        return
    dataset = request.getfixturevalue("dataset")
    with ray_node("--num-cpus=1", env=report_sink) as head, ray_node(head=head, env=report_sink):
        summary = fvflow("train", *flags(dataset, tmp_path / "two", nnodes=2, ray_address=head.address), "--json").json
    trained(dataset, tmp_path / "one", train_batch_size=2)
    assert summary["ranks"] == 2
    assert_same_update(tmp_path / "one", tmp_path / "two", reference.T2V)


@pytest.mark.slow
def test_more_nodes_than_the_cluster_has_are_refused(tmp_path, dataset, services):
    assert "cluster has 1 nodes" in fvflow("train", *flags(dataset, tmp_path, nnodes=2), env=services, status=2).stderr
